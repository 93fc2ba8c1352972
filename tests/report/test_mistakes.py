import numpy as np
import pytest
from evaluation.scenes import CLASSES, detections, sample

from fewbox.data.dataset import Dataset
from fewbox.evaluation.table import tabulate
from fewbox.report.charts import line_chart
from fewbox.report.mistakes import Mistakes


def box(place, height=40):
    return [100 * place, 0, 100 * place + 40, height]


@pytest.fixture
def mistakes():
    """Four ants and a difficult one, and one mistake of each kind."""
    truth = Dataset(CLASSES, [sample([], id=2), sample([box(k) for k in range(5)], difficult=[4], id=1)])
    rows = [
        (box(0), 0.9, 0),  # right
        (box(0), 0.8, 0),  # duplicate
        (box(1, height=12), 0.8, 0),  # loose
        (box(2), 0.8, 2),  # wrong class
        (box(0, height=12), 0.8, 2),  # loose and wrong
        (box(4), 0.8, 0),  # not counted
        (box(3), 0.1, 0),  # under the threshold, so that ant is overlooked
    ]
    return Mistakes(tabulate(truth, [detections([box(7)], [0.5]), detections(*zip(*rows, strict=True))]), 0.5)


def test_each_kind_is_counted_once(mistakes):
    assert mistakes.kinds() == dict.fromkeys(["Miss", "Bkg", "Loc", "Cls", "Both", "Dupe"], 1)


def test_tallies(mistakes):
    assert mistakes.per_image().false_alarms.tolist() == [1, 4]
    assert mistakes.per_image().misses.tolist() == [0, 3]
    assert mistakes.per_class().false_alarms.tolist() == [3, 0, 2]
    sweep = mistakes.at(np.array([0.1, 0.5, 0.9]))
    assert sweep.precision == pytest.approx([2 / 7, 1 / 6, 1])
    assert sweep.recall == pytest.approx([0.5, 0.25, 0.25])


def test_confusions(mistakes):
    names, matrix = mistakes.confusions()
    assert names == ["ant", "cat"]
    assert matrix.tolist() == [[1, 1, 2], [0, 0, 0], [3, 1, 0]]


def test_many_classes_are_cut_to_the_most_mistaken():
    classes, boxes = tuple(map(str, range(30))), [box(k) for k in range(30)]
    found = detections(boxes[:10], [0.9] * 10, range(10), classes)
    names, matrix = Mistakes(
        tabulate(Dataset(classes, [sample(boxes, range(30))]), [found]), 0.5
    ).confusions()
    assert (tuple(names), matrix[:, -1].tolist()) == (classes[10:], [1] * 20 + [0])


def test_a_chart_has_round_ticks_and_passes_over_gaps():
    chart = line_chart("", "", {"a": np.array([[0, 0], [9, np.nan], [30_000, 0.0037]])}, span=[(0, 0)])
    assert [text for _, text in chart.x.ticks] == ["0", "10k", "20k", "30k"]
    assert [text for _, text in chart.y.ticks] == ["0", "0.001", "0.002", "0.003", "0.004"]
    assert np.array(chart.lines["a"]) == pytest.approx(np.array([[46, 160], [326, 21.25]]), abs=0.06)
