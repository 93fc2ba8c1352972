import numpy as np
import pytest
from evaluation.scenes import CLASSES, detections, oracle, random_found, random_truth, sample

from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.table import tabulate
from fewbox.evaluation.threshold import sweep
from fewbox.report.charts import Chart
from fewbox.report.errors import Errors


def box(place, height=40):
    return [100 * place, 0, 100 * place + 40, height]


@pytest.fixture
def errors():
    """Four ants and a difficult one, and one error of each type."""
    truth = Dataset(CLASSES, [sample([], id=2), sample([box(k) for k in range(5)], difficult=[4], id=1)])
    rows = [
        (box(0), 0.9, 0),  # right
        (box(0), 0.8, 0),  # duplicate
        (box(1, height=12), 0.8, 0),  # loose
        (box(2), 0.8, 2),  # wrong class
        (box(0, height=12), 0.8, 2),  # loose and wrong
        (box(4), 0.8, 0),  # not counted
        (box(3), 0.1, 0),  # under the threshold, so that ant is missed
    ]
    return Errors(tabulate(truth, [detections([box(7)], [0.5]), detections(*zip(*rows, strict=True))]), 0.5)


def test_each_type_is_counted_once(errors):
    assert errors.types() == {
        "Classification": (1, 1),
        "Duplicate": (1, 0),
        "Localization": (1, 1),
        "Both": (1, 0),
        "Background": (1, 0),
        "Missed": (0, 1),
    }


def test_counts(errors):
    assert errors.counts("images", 2).tolist() == [[1, 4, 3], [0, 1, 0]]  # by image id
    assert errors.counts("labels", 3).tolist() == [[1, 3, 3], [0, 0, 0], [0, 2, 0]]
    curves = sweep(errors.table, errors.matches, np.array([0.1, 0.5, 0.9]))
    assert curves["Precision"] == pytest.approx([2 / 7, 1 / 6, 1])
    assert curves["Recall"] == pytest.approx([0.5, 0.25, 0.25])


def test_confusions(errors):
    names, matrix = errors.confusion_matrix()
    assert names == ["ant", "cat"]
    assert matrix.tolist() == [[1, 1, 2], [0, 0, 0], [3, 1, 0]]


def test_a_misnamed_box_that_outscores_the_right_one_is_a_duplicate():
    found = [detections([box(0), box(0)], [0.9, 0.8], [1, 0])]
    errors = Errors(tabulate(Dataset(CLASSES, [sample([box(0)])]), found), 0.5)
    assert {name for name, counts in errors.types().items() if any(counts)} == {"Duplicate"}
    assert errors.confusion_matrix()[1].tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("seed", range(6))
def test_types_and_confusions_add_up_to_the_counts_of_pycocotools(seed):
    truth = random_truth(seed, images=30, crowd=0.1, difficult=0.1)
    found = [seen[seen.scores >= 0.2] for seen in random_found(seed, truth, error=0.2, decimals=1)]
    objects, tp, fp = np.zeros((3, 3), int)
    for cell in oracle(truth, found).evalImgs:
        if cell and cell["aRng"] == [0, 1e10]:
            matched = cell["dtMatches"][0][~cell["dtIgnore"][0].astype(bool)] > 0
            objects[cell["category_id"]] += (cell["gtIgnore"] == 0).sum()
            tp[cell["category_id"]] += matched.sum()
            fp[cell["category_id"]] += (~matched).sum()

    errors = Errors(tabulate(truth, random_found(seed, truth, error=0.2, decimals=1)), 0.2)
    types, (_, matrix) = errors.types(), errors.confusion_matrix()
    assert np.sum(list(types.values()), 0).tolist() == [fp.sum(), (objects - tp).sum()]
    assert matrix.diagonal().tolist() == [*tp, 0]
    assert matrix[:-1].sum(1).tolist() == objects.tolist()
    assert matrix[:, :-1].sum(0).tolist() == (tp + fp).tolist()
    assert matrix[:-1, :-1].sum() - tp.sum() == types["Classification"][0] > 0


def test_many_classes_are_cut_to_the_worst():
    classes, boxes = tuple(map(str, range(30))), [box(k) for k in range(30)]
    found = detections(boxes[:10], [0.9] * 10, range(10), classes)
    names, matrix = Errors(
        tabulate(Dataset(classes, [sample(boxes, range(30))]), [found]), 0.5
    ).confusion_matrix()
    assert (tuple(names), matrix[:, -1].tolist()) == (classes[10:], [1] * 20 + [0, 0])
    assert (matrix[20, 20], matrix.sum()) == (10, 30)  # the other classes, as one


def test_a_chart_has_round_ticks_and_passes_over_gaps():
    chart = Chart("", "", {"a": np.array([[0, 0], [9, np.nan], [30_000, 0.0037]])}, span=[(0, 0)])
    assert [text for _, text in chart.x_ticks] == ["0", "10k", "20k", "30k"]
    assert [text for _, text in chart.y_ticks] == ["0", "0.001", "0.002", "0.003", "0.004"]
    assert np.array(chart.lines["a"]) == pytest.approx(np.array([[46, 160], [326, 21.25]]), abs=0.06)
