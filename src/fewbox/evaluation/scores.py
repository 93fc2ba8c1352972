"""How good a set of detections is."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.evaluation.coco import IOUS, MOST_DETECTIONS, evaluator
from fewbox.evaluation.table import Table, tabulate
from fewbox.evaluation.voc import voc_scores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """Figures from 0 to 1. As in pycocotools, one that has no true box to measure is -1."""

    AP: float
    AP50: float
    AP75: float
    APs: float
    APm: float
    APl: float
    AR1: float
    AR10: float
    AR100: float
    per_class: dict[str, float]  # AP of each class that has a true box
    per_iou: dict[str, float]  # AP at "0.50", "0.55", ... "0.95"
    VOC_AP50_11_point: float
    VOC_AP50_all_point: float
    crowded_images: int  # those with more objects of one class than COCO lets a model find
    AP_uncapped: float | None  # with every detection scored; given only where there are crowded images

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def score(truth: Dataset, found: Sequence[Detections]) -> Scores:
    """Score one `Detections` per sample, in the classes of `truth`."""
    scores = score_table(tabulate(truth, found))
    if scores.AP_uncapped is not None:
        log.warning(
            f"{scores.crowded_images} of the images hold over {MOST_DETECTIONS} objects of one class. COCO's "
            f"figures count only the best {MOST_DETECTIONS} detections there, and so understate the model: "
            f"AP is {100 * scores.AP:.1f}, and {100 * scores.AP_uncapped:.1f} with all of them (AP_uncapped)."
        )
    return scores


def score_table(table: Table) -> Scores:
    objects = table.true[table.true.counted]
    labels = np.unique(objects.labels).tolist()
    precision, recall = _curves(table, labels, [1, 10, MOST_DETECTIONS])
    overall = precision[..., 0, -1]
    _, first, counts = np.unique(objects.cells, return_index=True, return_counts=True)
    crowded = len(np.unique(objects.images[first[counts > MOST_DETECTIONS]]))
    eleven_point, all_point = voc_scores(table)
    return Scores(
        AP=_mean(overall),
        AP50=_mean(overall[0]),
        AP75=_mean(overall[5]),
        APs=_mean(precision[..., 1, -1]),
        APm=_mean(precision[..., 2, -1]),
        APl=_mean(precision[..., 3, -1]),
        AR1=_mean(recall[..., 0, 0]),
        AR10=_mean(recall[..., 0, 1]),
        AR100=_mean(recall[..., 0, 2]),
        per_class={table.classes[label]: _mean(overall[..., k]) for k, label in enumerate(labels)},
        per_iou={f"{iou:.2f}": _mean(overall[t]) for t, iou in enumerate(IOUS)},
        VOC_AP50_11_point=eleven_point,
        VOC_AP50_all_point=all_point,
        crowded_images=crowded,
        AP_uncapped=_mean(_curves(table, labels, [len(table.found)])[0][..., 0, 0]) if crowded else None,
    )


def _curves(table: Table, labels: list[int], caps: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Precision (IoU, recall, class, size, cap) and recall (IoU, class, size, cap); size 0 is any size."""
    run = evaluator(table)
    run.params.cat_ids, run.params.max_dets = labels, caps
    run.evaluate()
    run.accumulate()
    curves = run.eval
    assert curves is not None
    return curves["precision"], curves["recall"]


def _mean(values: np.ndarray) -> float:
    measured = values[values >= 0]
    return float(measured.mean()) if measured.size else -1.0
