"""The score above which a model's boxes are worth showing."""

from collections.abc import Sequence

import numpy as np

from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.coco import FALSE_POSITIVE, IOUS, match
from fewbox.evaluation.curves import THRESHOLDS, Curve, Curves
from fewbox.evaluation.table import Table, tabulate

DEFAULT_THRESHOLD = 0.5  # with no true positive, the data has nothing to say


def operating_threshold(truth: Dataset, found: Sequence[Detections]) -> float:
    """The threshold with the best F1 at IoU 0.5, over all classes together.

    On a few images the very peak of F1 is luck, and lies just under some detection's score. This takes the
    middle of the thresholds that come near the peak, where "near" narrows as the objects grow in number.
    """
    table = tabulate(truth, found)
    (matches,) = match(table, IOUS[:1], len(table.found))
    if not (matches >= 0).any():
        return DEFAULT_THRESHOLD
    thresholds = np.linspace(0, table.found.scores[matches >= 0].max(), 1000)
    f1 = sweep(table, matches, thresholds)["F1"]
    weights = np.exp((f1 / f1.max() - 1) * 5 * np.sqrt(len(table.objects)))
    return float(np.quantile(thresholds, 0.5, weights=weights, method="inverted_cdf"))


def measure_curves(truth: Dataset, found: Sequence[Detections]) -> Curves:
    """At IoU 0.5, for each class that has an object or a detection."""
    table, curves = tabulate(truth, found), {}
    (matches,) = match(table, IOUS[:1], len(table.found))
    for label in np.union1d(table.objects.labels, table.found.labels):
        own = table.found.labels == label
        tp, fp = positives(table.found.scores[own], matches[own], THRESHOLDS)
        objects = int((table.objects.labels == label).sum())
        curves[table.classes[label]] = Curve(objects=objects, tp=tp.tolist(), fp=fp.tolist())
    return curves


def positives(scores: np.ndarray, matches: np.ndarray, thresholds: np.ndarray) -> list[np.ndarray]:
    """The true and the false positives at each threshold, from (D,) scores and their matches at one IoU."""
    kinds = (np.sort(scores[rows]) for rows in (matches >= 0, matches == FALSE_POSITIVE))
    return [len(own) - np.searchsorted(own, thresholds) for own in kinds]


def sweep(table: Table, matches: np.ndarray, thresholds: np.ndarray) -> dict[str, np.ndarray]:
    """Precision, recall and F1 at each threshold, from the (D,) matches at one IoU."""
    tp, fp = positives(table.found.scores, matches, thresholds)
    return rates(tp, fp, len(table.objects) - tp)


@np.errstate(invalid="ignore")  # 0 / 0 is NaN, and shown as a dash
def rates(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray) -> dict[str, np.ndarray]:
    return {"Precision": tp / (tp + fp), "Recall": tp / (tp + fn), "F1": 2 * tp / (2 * tp + fp + fn)}
