"""How far AP would move on other images of the same kind: 95% intervals from a bootstrap over images.

Boxes are matched once, and a resample is a weight for each image. hotcoco's own bootstrap accumulates anew
for every resample, which is too slow for a run to wait on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.evaluation.coco import IOUS, verdicts
from fewbox.evaluation.table import Table, tabulate

RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Gain:
    """A difference in AP, and its interval."""

    AP: float
    low: float
    high: float


def interval(truth: Dataset, found: Sequence[Detections]) -> tuple[float, float]:
    """The interval of AP; 0 to 1 when fewer than two images hold a box."""
    if not _can_resample(truth):
        return 0.0, 1.0
    low, high = _bounds(weighted_ap(tabulate(truth, found), _resamples(truth)))
    return max(low, 0.0), min(high, 1.0)


def compare(truth: Dataset, baseline: Sequence[Detections], found: Sequence[Detections]) -> Gain:
    """What `found` gains over `baseline`. Both are scored on the same resamples."""
    weights = _resamples(truth)
    gains = weighted_ap(tabulate(truth, found), weights) - weighted_ap(tabulate(truth, baseline), weights)
    low, high = _bounds(gains) if _can_resample(truth) else (-1.0, 1.0)
    return Gain(float(np.nan_to_num(gains[0])), low, high)


def _can_resample(truth: Dataset) -> bool:
    return sum(not sample.ignored.all() for sample in truth.samples) > 1


def _resamples(truth: Dataset) -> np.ndarray:
    """(B, images) how often each image is drawn. The first row is the data set itself."""
    images, boxes = len(truth.samples), sum(len(sample.boxes) for sample in truth.samples)
    count = int(np.clip(200_000 / max(boxes, 1), 50, 1000))  # many boxes: dear draws, and a narrow interval
    draws = np.random.default_rng(0).integers(images, size=(count, images))
    return np.array([np.ones(images), *(np.bincount(row, minlength=images) for row in draws)], np.float32)


def _bounds(values: np.ndarray) -> tuple[float, float]:
    """The normal interval, moved by the bootstrap's estimate of how high AP runs on few images."""
    measured, resampled = values[0], values[1:]
    bias, margin = np.nanmean(resampled) - measured, 1.96 * np.nanstd(resampled, ddof=1)
    low, high = measured - bias - margin, measured - bias + margin
    return float(min(low, measured)), float(max(high, measured))


def weighted_ap(table: Table, weights: np.ndarray) -> np.ndarray:
    """(B,) COCO's AP when each image counts as often as its weight says. NaN where no object is drawn."""
    right, wrong = verdicts(table, IOUS)
    objects, by_image = table.true[table.true.counted], np.ascontiguousarray(weights.T)
    ranked = np.argsort(-table.found.scores, kind="stable")
    total, classes = np.zeros((2, len(weights)))
    for label in np.unique(objects.labels):
        counts = by_image[objects.images[objects.labels == label]].sum(0, dtype=float)  # (B,)
        rows = ranked[table.found.labels[ranked] == label]
        total += _class_ap(by_image[table.found.images[rows]], right[:, rows], wrong[:, rows], counts)
        classes += counts > 0
    return total / np.where(classes > 0, classes, np.nan)


def _class_ap(weights: np.ndarray, right: np.ndarray, wrong: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """(B,) AP, from the (D, B) weights and (T, D) verdicts of a class's detections, best first."""
    seen, total = weights.cumsum(0), np.zeros(len(objects))
    for is_right, is_wrong in zip(right, wrong, strict=True):
        rows = np.flatnonzero(~is_wrong)  # few, and precision peaks only among them
        hits = (weights[rows] * is_right[rows, None]).cumsum(0)
        false_alarms = seen[rows] - weights[rows].cumsum(0)
        precision = hits / np.maximum(hits + false_alarms, 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        reached = np.searchsorted(RECALLS, hits / np.maximum(objects, 1), side="right")
        total += (envelope * np.diff(reached, axis=0, prepend=0)).sum(0)
    return total / (len(right) * len(RECALLS))
