"""COCO's matching of detections to true boxes, run by hotcoco."""

from dataclasses import replace

import hotcoco
import numpy as np

from fewbox.evaluation.table import Table, nearest

IOUS = np.linspace(0.5, 0.95, 10)
MOST_DETECTIONS = 100  # COCO scores this many per image and class


def evaluator(table: Table) -> hotcoco.COCOeval:
    """An evaluator that has not run yet. Detection ids are row numbers from 1; class ids are labels."""
    # COCO has no difficult flag, but it ignores a box whose area is in no size range, and the one detection
    # that matches it. So a difficult box is entered with such an area, once for each detection on it.
    found, difficult = table.found, np.flatnonzero(table.true.difficult)
    copies = nearest(found, table.true[difficult])
    true = table.true[np.r_[np.flatnonzero(~table.true.difficult), difficult[copies[copies >= 0]]]]
    image_ids = np.argsort(table.image_order)
    truth = hotcoco.COCO.from_arrays(
        [{"id": index} for index in range(len(image_ids))],
        [{"id": label, "name": name} for label, name in enumerate(table.classes)],
        image_ids[true.images],
        true.labels,
        _corner_and_size(true.boxes),
        area=np.where(true.difficult, -1, true.areas),
        iscrowd=true.crowd & ~true.difficult,
    )
    results = np.c_[image_ids[found.images], _corner_and_size(found.boxes), found.scores, found.labels]
    return hotcoco.COCOeval(truth, truth.load_res(results), "bbox")


def _corner_and_size(boxes: np.ndarray) -> np.ndarray:
    # Rounding undoes the float error of (x + w) - x, which would tip an IoU that lies on a threshold.
    return np.c_[boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).round(9)]


def verdicts(table: Table, ious: np.ndarray, most: int = MOST_DETECTIONS) -> tuple[np.ndarray, np.ndarray]:
    """Which detections are right and which are wrong at each IoU, both (T, D). Some are neither."""
    # Reading hotcoco's answer is the slow part, so it is not asked about detections with nothing to match.
    _, cell_of, cell_sizes = np.unique(table.found.cells, return_inverse=True, return_counts=True)
    asked = np.isin(table.found.cells, table.true.cells) | (cell_sizes[cell_of] > most)
    run = evaluator(replace(table, found=table.found[asked]))
    run.params.iou_thrs, run.params.max_dets = ious.tolist(), [most]
    run.params.area_rng, run.params.area_rng_lbl = run.params.area_rng[:1], ["all"]
    run.evaluate()
    cells = [cell for cell in run.eval_imgs if cell]
    rows = np.flatnonzero(asked)[[number - 1 for cell in cells for number in cell["dtIds"]]]
    matched, ignored = (
        np.array([[flag for cell in cells for flag in cell[key][t]] for t in range(len(ious))], bool)
        for key in ("dtMatched", "dtIgnore")
    )
    right, wrong = np.zeros((len(ious), len(asked)), bool), np.tile(~asked, (len(ious), 1))
    right[:, rows], wrong[:, rows] = matched & ~ignored, ~matched & ~ignored
    return right, wrong
