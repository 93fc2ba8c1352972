"""The score above which a model's boxes are worth showing."""

from collections.abc import Sequence

import numpy as np

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.evaluation.coco import IOUS, verdicts
from fewbox.evaluation.table import tabulate

UNINFORMED_THRESHOLD = 0.5  # when no detection is right, the data has nothing to say


def operating_threshold(truth: Dataset, found: Sequence[Detections]) -> float:
    """The threshold with the best F1 at IoU 0.5, over all classes together.

    On a few images the very peak of F1 is luck, and lies just under some detection's score. This takes the
    middle of the thresholds that come near the peak, where "near" narrows as the objects grow in number.
    """
    table = tabulate(truth, found)
    (right,), (wrong,) = verdicts(table, IOUS[:1], most=len(table.found))
    if not right.any():
        return UNINFORMED_THRESHOLD
    scores, objects = table.found.scores, table.true.counted.sum()
    thresholds = np.linspace(0, scores[right].max(), 1000)
    hits, false_alarms = count_reaching(scores[right], thresholds), count_reaching(scores[wrong], thresholds)
    f1 = 2 * hits / (hits + false_alarms + objects)
    weights = np.exp((f1 / f1.max() - 1) * 5 * np.sqrt(objects))
    return float(np.quantile(thresholds, 0.5, weights=weights, method="inverted_cdf"))


def count_reaching(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many of the scores are at or above each threshold."""
    return len(scores) - np.searchsorted(np.sort(scores), thresholds)
