"""How far mAP would move on other images of the same kind: 95% intervals from a bootstrap over images.

Boxes are matched once, and a resample is a weight for each image. hotcoco's own bootstrap is no substitute:
its standard errors are a fifth smaller. docs/report.md has the coverage that the constants below give.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.coco import FALSE_POSITIVE, IOUS, MAX_DETECTIONS, match
from fewbox.evaluation.table import Table, tabulate

RECALLS = np.linspace(0, 1, 101)
STANDARD_ERRORS = 2.4  # AP has heavy tails: the normal distribution's 1.96 covers only 91%
MIN_IMAGES = 20  # that hold an object
MIN_IMAGES_PER_CLASS = 10  # for nine classes in ten


@dataclass(frozen=True)
class Gain:
    """A difference in mAP, and its interval. The bounds are None where there are too few images to tell."""

    AP: float
    low: float | None
    high: float | None


def interval(truth: Dataset, found: Sequence[Detections]) -> tuple[float, float] | None:
    """None where there are too few images to tell. A rare class biases mAP, and resampling cannot see it."""
    table = tabulate(truth, found)
    _, first = np.unique(table.objects.cells, return_index=True)
    _, per_class = np.unique(table.objects.labels[first], return_counts=True)
    if not _enough_images(truth) or np.quantile(per_class, 0.1, method="lower") < MIN_IMAGES_PER_CLASS:
        return None
    low, high = _bounds(weighted_ap(table, _resamples(truth)))
    return (max(low, 0.0), min(high, 1.0)) if high - low > 1e-6 else None  # all wrong or all right: no spread


def compare(truth: Dataset, baseline: Sequence[Detections], found: Sequence[Detections]) -> Gain:
    """What `found` gains over `baseline`. Both are scored on the same resamples, so their biases cancel."""
    weights = _resamples(truth)
    gains = weighted_ap(tabulate(truth, found), weights) - weighted_ap(tabulate(truth, baseline), weights)
    low, high = _bounds(gains) if _enough_images(truth) else (None, None)
    return Gain(float(np.nan_to_num(gains[0])), low, high)


def _enough_images(truth: Dataset) -> bool:
    return sum(not sample.ignored.all() for sample in truth.samples) >= MIN_IMAGES


def _resamples(truth: Dataset) -> np.ndarray:
    """(B, images) how often each image is drawn. The first row is the data set itself."""
    images, boxes = len(truth.samples), sum(len(sample.boxes) for sample in truth.samples)
    count = int(np.clip(200_000 / max(boxes, 1), 50, 1000))  # many boxes: dear draws, and a narrow interval
    draws = np.random.default_rng(0).integers(images, size=(count, images))
    return np.array([np.ones(images), *(np.bincount(row, minlength=images) for row in draws)], np.float32)


def _bounds(values: np.ndarray) -> tuple[float, float]:
    """The margin is moved by the bootstrap's estimate of how high AP runs on few images."""
    measured, resampled = values[0], values[1:]
    bias, margin = np.nanmean(resampled) - measured, STANDARD_ERRORS * np.nanstd(resampled, ddof=1)
    low, high = measured - bias - margin, measured - bias + margin
    return float(min(low, measured)), float(max(high, measured))


def weighted_ap(table: Table, weights: np.ndarray) -> np.ndarray:
    """(B,) COCO's mAP when each image counts as often as its weight says. NaN where no object is drawn."""
    matches = match(table, IOUS, MAX_DETECTIONS)
    objects, by_image = table.objects, np.ascontiguousarray(weights.T)
    ranked = np.argsort(-table.found.scores, kind="stable")
    total, classes = np.zeros((2, len(weights)))
    for label in np.unique(objects.labels):
        counts = by_image[objects.images[objects.labels == label]].sum(0, dtype=float)  # (B,)
        rows = ranked[table.found.labels[ranked] == label]
        total += _class_ap(by_image[table.found.images[rows]], matches[:, rows], counts)
        classes += counts > 0
    return total / np.where(classes > 0, classes, np.nan)


def _class_ap(weights: np.ndarray, matches: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """(B,) AP, from the (D, B) weights and (T, D) matches of a class's detections, best first."""
    seen, total = weights.cumsum(0), np.zeros(len(objects))
    for at_iou in matches:
        rows = np.flatnonzero(at_iou != FALSE_POSITIVE)  # few, and precision peaks only among them
        tp = (weights[rows] * (at_iou[rows, None] >= 0)).cumsum(0)
        fp = seen[rows] - weights[rows].cumsum(0)
        precision = tp / np.maximum(tp + fp, 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        reached = np.searchsorted(RECALLS, tp / np.maximum(objects, 1), side="right")
        total += (envelope * np.diff(reached, axis=0, prepend=0)).sum(0)
    return total / (len(matches) * len(RECALLS))
