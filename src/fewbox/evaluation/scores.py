"""How good a set of detections is."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import hotcoco
import numpy as np

from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.coco import IOUS, MAX_DETECTIONS, evaluator
from fewbox.evaluation.table import Table, tabulate
from fewbox.evaluation.voc import voc_scores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    """Figures from 0 to 1. As in pycocotools, one that has no object to measure is -1."""

    AP: float  # mAP over IoU 0.50 to 0.95
    AP50: float
    AP75: float
    APs: float
    APm: float
    APl: float
    AR1: float
    AR10: float
    AR100: float
    per_class: dict[str, float]  # AP of each class that has an object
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
            f"{scores.crowded_images} of the images hold over {MAX_DETECTIONS} objects of one class. COCO's "
            f"figures count only the best {MAX_DETECTIONS} detections there, and so understate the model: "
            f"mAP is {100 * scores.AP:.1f}, and {100 * scores.AP_uncapped:.1f} with them all (AP_uncapped)."
        )
    return scores


def score_table(table: Table) -> Scores:
    labels = np.unique(table.objects.labels).tolist()
    run, precision = _accumulate(table, labels, [1, 10, MAX_DETECTIONS])
    run.summary_lines()  # computes the results without printing them
    _, first, counts = np.unique(table.objects.cells, return_index=True, return_counts=True)
    crowded = len(np.unique(table.objects.images[first[counts > MAX_DETECTIONS]]))
    return Scores(
        **{name: value for name, value in run.get_results().items() if name in Scores.__annotations__},
        **voc_scores(table),
        per_class={table.classes[label]: _mean(precision[..., k]) for k, label in enumerate(labels)},
        per_iou={f"{iou:.2f}": _mean(precision[t]) for t, iou in enumerate(IOUS)},
        crowded_images=crowded,
        AP_uncapped=_mean(_accumulate(table, labels, [len(table.found)])[1]) if crowded else None,
    )


def _accumulate(table: Table, labels: list[int], limits: list[int]) -> tuple[hotcoco.COCOeval, np.ndarray]:
    """The evaluator, and its precision by (IoU, recall, class) for objects of any size at the last limit."""
    run = evaluator(table)
    run.params.cat_ids, run.params.max_dets = labels, limits
    run.evaluate()
    run.accumulate()
    assert run.eval is not None
    return run, run.eval["precision"][..., 0, -1]


def _mean(values: np.ndarray) -> float:
    return float(values[values >= 0].mean()) if (values >= 0).any() else -1.0
