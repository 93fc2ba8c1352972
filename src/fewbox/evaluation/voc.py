"""PASCAL VOC's own AP at IoU 0.5 (Everingham et al., 2010)."""

import numpy as np
from hotcoco.metrics import average_precision

from fewbox.core.boxes import area, intersection, iou
from fewbox.evaluation.table import Table, nearest

ONE_PIXEL = np.array([0, 0, 1, 1])


def voc_scores(table: Table) -> dict[str, float]:
    """The means over classes of the 11-point AP (VOC 2007) and the all-point AP (2010 on).

    Unlike in COCO, a detection gets no second choice when the box that it overlaps most is taken.
    """
    found = table.found[np.argsort(-table.found.scores, kind="stable")]
    is_crowd = table.true.crowd & ~table.true.difficult
    true = table.true[~is_crowd]
    # VOC's kit counts the last row and column of pixels as inside a box.
    targets = nearest(found, true, lambda a, b: iou(a + ONE_PIXEL, b + ONE_PIXEL))
    taken, first = np.unique(targets, return_index=True)
    tp = np.isin(np.arange(len(found)), first[taken >= 0])
    in_crowd = nearest(found, table.true[is_crowd], lambda a, b: intersection(a, b) / area(a).clip(1e-9)) >= 0
    counted = ~np.isin(targets, np.flatnonzero(true.difficult)) & (tp | ~in_crowd)
    per_class = []
    for label, objects in zip(*np.unique(table.objects.labels, return_counts=True), strict=True):
        rows = counted & (found.labels == label)
        grids = np.arange(11) / 10, np.arange(1, objects + 1) / objects  # of recall
        per_class.append([average_precision(found.scores[rows], tp[rows], objects, None, g) for g in grids])
    means = np.mean(per_class or [[-1, -1]], axis=0).tolist()
    return {"VOC_AP50_11_point": means[0], "VOC_AP50_all_point": means[1]}
