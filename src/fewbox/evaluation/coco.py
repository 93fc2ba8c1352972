"""COCO's matching of detections to ground truth, run by hotcoco."""

from dataclasses import replace

import hotcoco
import numpy as np

from fewbox.evaluation.table import Table, nearest

IOUS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = 100  # COCO scores this many per image and class
FALSE_POSITIVE, IGNORED = -1, -2


def evaluator(table: Table) -> hotcoco.COCOeval:
    """An evaluator that has not run yet. The ids of objects and detections are their row numbers from 1."""
    # COCO has no difficult flag, but it ignores a box whose area is in no size range, and the one detection
    # that matches it. So a difficult box is entered with such an area, once for each detection on it.
    true, found = table.true, table.found
    copies = nearest(found, true[true.difficult])
    rows = [np.flatnonzero(~true.difficult & (true.crowd == crowd)) for crowd in (False, True)]
    true = true[np.r_[*rows, np.flatnonzero(true.difficult)[copies[copies >= 0]]]]
    truth = hotcoco.COCO.from_arrays(
        [{"id": index} for index in range(len(table.samples))],
        [{"id": label, "name": name} for label, name in enumerate(table.classes)],
        true.images,
        true.labels,
        _xywh(true.boxes),
        area=np.where(true.difficult, -1, true.areas),
        iscrowd=true.crowd & ~true.difficult,
    )
    results = np.c_[found.images, _xywh(found.boxes), found.scores, found.labels]
    return hotcoco.COCOeval(truth, truth.load_res(results), "bbox")


def _xywh(boxes: np.ndarray) -> np.ndarray:
    # Rounding undoes the float error of (x + w) - x, which would tip an IoU that lies on a threshold.
    return np.c_[boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).round(9)]


def match(table: Table, ious: np.ndarray, limit: int) -> np.ndarray:
    """(T, D) the object that each detection matches at each IoU, or FALSE_POSITIVE, or IGNORED."""
    # Reading hotcoco's answer is the slow part, so it is not asked about detections with nothing to match.
    _, cell_of, cell_sizes = np.unique(table.found.cells, return_inverse=True, return_counts=True)
    asked = np.isin(table.found.cells, table.true.cells) | (cell_sizes[cell_of] > limit)
    run = evaluator(replace(table, found=table.found[asked]))
    run.params.iou_thrs, run.params.max_dets = ious.tolist(), [limit]
    run.params.area_rng, run.params.area_rng_lbl = run.params.area_rng[:1], ["all"]
    run.evaluate()
    cells = [cell for cell in run.eval_imgs if cell]
    rows = np.flatnonzero(asked)[[number - 1 for cell in cells for number in cell["dtIds"]]]
    ids = np.array([[number for cell in cells for number in cell["dtMatches"][t]] for t in range(len(ious))])
    matches = np.tile(np.where(asked, IGNORED, FALSE_POSITIVE), (len(ious), 1))
    matches[:, rows] = np.where(ids > len(table.objects), IGNORED, ids - 1)  # id 0 is no match
    return matches
