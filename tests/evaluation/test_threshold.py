import pytest
from evaluation.scenes import CLASSES, detections, sample

from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.threshold import operating_threshold

BOX, FAR = [0, 0, 40, 40], [200, 200, 240, 240]


@pytest.mark.parametrize("scale", [1, 0.05])
def test_threshold_lies_midway_between_wrong_and_right(scale):
    truth = Dataset(CLASSES, [sample([BOX])] * 10)
    found = [detections([BOX, FAR], [0.8 * scale, 0.2 * scale])] * 10
    assert operating_threshold(truth, found) == pytest.approx(0.5 * scale, rel=0.02)


def test_a_narrow_lucky_peak_is_passed_over():
    # F1 is 20/21 from 0.1 to 0.7, and 1 only between 0.1 and 0.101.
    truth = Dataset(CLASSES, [sample([BOX])] * 11)
    found = [detections([BOX, FAR], [0.7, 0.1])] * 10 + [detections([BOX], [0.101])]
    assert operating_threshold(truth, found) == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("found", [detections([], []), detections([FAR], [0.9])])
def test_a_model_that_finds_nothing_gets_one_half(found):
    assert operating_threshold(Dataset(CLASSES, [sample([BOX])]), [found]) == 0.5
