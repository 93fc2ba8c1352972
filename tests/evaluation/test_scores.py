import json

import numpy as np
import pytest
from evaluation.scenes import CLASSES, NINE, detections, oracle, random_found, random_truth, sample
from pycocotools.mask import iou

from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.scores import score

BOX, OTHER, FAR = [0, 0, 40, 40], [100, 0, 140, 40], [200, 200, 240, 240]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("crowd", "difficult", "decimals"), [(0, 0, 12), (0.2, 0, 1), (0.15, 0.3, 1)])
def test_figures_equal_pycocotools(seed, crowd, difficult, decimals):
    truth = random_truth(seed, crowd=crowd, difficult=difficult)
    found = random_found(seed, truth, decimals=decimals)
    scores, expected = score(truth, found), oracle(truth, found)
    assert [getattr(scores, name) for name in NINE] == pytest.approx(expected.stats[:9], abs=1e-9)
    precision = expected.eval["precision"][..., 0, -1]
    assert list(scores.per_class.values()) == pytest.approx(precision.mean((0, 1)))
    assert list(scores.per_iou.values()) == pytest.approx(precision.mean((1, 2)))


def test_absent_sizes_and_classes_have_no_figure():
    scores = score(Dataset(CLASSES, [sample([BOX], [1])]), [detections([BOX, FAR], [0.5, 0.9], [1, 2])])
    assert (scores.APs, scores.APm, scores.APl) == pytest.approx((-1, 1, -1))
    assert json.loads(json.dumps(scores.to_json()))["per_class"] == pytest.approx({"bee": 1})
    assert list(scores.per_iou)[::9] == ["0.50", "0.95"]


def test_no_detections_score_zero():
    scores = score(Dataset(CLASSES, [sample([BOX])]), [detections([], [])])
    assert (scores.AP, scores.AR100, scores.VOC_AP50_11_point, scores.VOC_AP50_all_point) == (0, 0, 0, 0)


@pytest.mark.parametrize("samples", [[], [sample([])], [sample([BOX], difficult=[0])]])
def test_nothing_to_find_has_no_figure(samples):
    scores = score(Dataset(CLASSES, samples), [detections([BOX], [0.9])] * len(samples))
    assert (scores.AP, scores.AR1, scores.VOC_AP50_all_point, scores.per_class) == (-1, -1, -1, {})


@pytest.mark.parametrize(("flag", "expected"), [("crowd", 1), ("difficult", 0.5)])
def test_a_small_box_inside_is_excused_by_a_crowd_but_not_by_a_difficult_box(flag, expected):
    truth = Dataset(CLASSES, [sample([BOX, OTHER], **{flag: [1]})])
    found = [detections([OTHER, OTHER, [100, 0, 110, 10], BOX], [0.9, 0.8, 0.7, 0.6])]
    scores = score(truth, found)
    assert (scores.AP, scores.VOC_AP50_all_point) == pytest.approx((expected, expected))


@pytest.mark.parametrize(("declared", "expected"), [(None, 0.5), (frozenset({1}), 1)])
def test_an_undeclared_class_gives_no_false_positive(declared, expected):
    truth = Dataset(CLASSES, [sample([BOX]), sample([], declared=declared)])
    scores = score(truth, [detections([BOX], [0.5]), detections([FAR], [0.9])])
    assert (scores.AP, scores.VOC_AP50_11_point) == pytest.approx((expected, expected))


def test_a_crowded_image_keeps_cocos_figure_and_says_so(caplog):
    boxes = np.array(BOX) + 50 * np.arange(200)[:, None]
    truth, found = Dataset(CLASSES, [sample(boxes, id=1)]), [detections(boxes, np.linspace(1, 0.5, 200))]
    scores = score(truth, found)
    assert (scores.AP, scores.AP_uncapped) == pytest.approx((oracle(truth, found).stats[0], 1))
    assert scores.crowded_images == 1
    assert "mAP is 50.5, and 100.0" in caplog.text
    assert score(truth, [detections([], [])]).AP_uncapped == 0


def test_voc_ap_worked_out_on_paper():
    # Right, wrong, right of three objects: precision 1 up to recall 1/3, then 2/3 up to recall 2/3.
    truth = Dataset(CLASSES, [sample([BOX, OTHER, FAR])])
    scores = score(truth, [detections([BOX, BOX, OTHER], [0.9, 0.8, 0.7])])
    assert scores.VOC_AP50_11_point == pytest.approx((4 * 1 + 3 * 2 / 3) / 11)
    assert scores.VOC_AP50_all_point == pytest.approx((1 + 2 / 3) / 3)


def test_voc_gives_no_second_choice_where_coco_does():
    scores = score(Dataset(CLASSES, [sample([BOX, [0, 0, 40, 50]])]), [detections([BOX, BOX], [0.9, 0.8])])
    assert (scores.AP50, scores.VOC_AP50_all_point) == pytest.approx((1, 0.5))


def plain_voc_ap(truth, found, label):
    """The all-point AP of one class, one detection at a time."""
    ranked = [
        (-seen.scores[k], image, seen.boxes[k])
        for image, seen in enumerate(found)
        for k in np.flatnonzero(seen.labels == label)
    ]
    taken, judged, precisions = set(), 0, []
    for _, image, box in sorted(ranked, key=lambda row: row[0]):
        true = truth.samples[image]
        sized = [[*b[:2], *(b[2:] - b[:2] + 1)] for b in [box, *true.boxes]]
        overlaps = iou(sized[:1], sized[1:], [0] * len(true.boxes))[0] * (true.labels == label)
        best = overlaps.argmax()
        if overlaps[best] >= 0.5 and true.difficult[best]:
            continue
        judged += 1
        if overlaps[best] >= 0.5 and (image, best) not in taken:
            taken.add((image, best))
            precisions.append(len(taken) / judged)
    objects = sum(((s.labels == label) & ~s.difficult).sum() for s in truth.samples)
    return sum(max(precisions[k:]) for k in range(len(precisions))) / objects


@pytest.mark.parametrize("seed", range(5))
def test_voc_ap_equals_a_plain_loop(seed):
    truth = random_truth(seed, images=30, difficult=0.3)
    found = random_found(seed, truth, error=0.15)
    expected = np.mean([plain_voc_ap(truth, found, label) for label in range(3)])
    assert score(truth, found).VOC_AP50_all_point == pytest.approx(expected)
