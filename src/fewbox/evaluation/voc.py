"""PASCAL VOC's own AP at IoU 0.5 (Everingham et al., 2010)."""

from dataclasses import replace

import numpy as np

from fewbox.evaluation.table import Rows, Table, coverage, nearest


def voc_scores(table: Table) -> tuple[float, float]:
    """The means over classes of the 11-point AP (VOC 2007) and the all-point AP (2010 on).

    Unlike in COCO, a detection gets no second choice when the box that it overlaps most is taken.
    """
    counts = np.bincount(table.true.labels[table.true.counted])
    if not counts.any():
        return -1.0, -1.0
    true, crowds = table.true[~table.true.crowd | table.true.difficult], table.true[table.true.crowd]
    targets = nearest(_inclusive(table.found), _inclusive(true))
    in_crowd = nearest(table.found, crowds[~crowds.difficult], coverage) >= 0
    on_difficult = np.isin(targets, np.flatnonzero(true.difficult))
    per_class = []
    for label in np.flatnonzero(counts):
        rows = np.flatnonzero((table.found.labels == label) & ~on_difficult)
        rows = rows[np.argsort(-table.found.scores[rows], kind="stable")]
        taken, first = np.unique(targets[rows], return_index=True)
        right = np.zeros(len(rows), bool)
        right[first[taken >= 0]] = True
        per_class.append(average_precisions(right[right | ~in_crowd[rows]], counts[label]))
    eleven_point, all_point = np.mean(per_class, axis=0)
    return float(eleven_point), float(all_point)


def _inclusive(rows: Rows) -> Rows:
    """VOC's kit counts the last row and column of pixels as inside a box."""
    return replace(rows, boxes=rows.boxes + np.array([0, 0, 1, 1]))


def average_precisions(right: np.ndarray, objects: int) -> tuple[float, float]:
    """The 11-point and all-point AP of one class, from which of its detections are right, best first."""
    hits = np.arange(1, right.sum() + 1)
    precision = np.r_[hits / (np.flatnonzero(right) + 1), 0]  # at each hit, then past the last
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    tenths = np.searchsorted(10 * hits, np.arange(11) * objects)  # in integers, so that 3/10 reaches 0.3
    return envelope[tenths].mean(), envelope.sum() / objects
