"""The content of metrics.json."""

import statistics
from typing import Any

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.stored import FORMATS
from fewbox.training.inputs import Inputs
from fewbox.training.loop import Trainer
from fewbox.training.state import Record


def image_counts(inputs: Inputs) -> dict[str, int]:
    sets = {
        "labeled": inputs.labeled,
        "held_out": inputs.val,
        "unlabeled": inputs.unlabeled,
        "tagged": inputs.tagged,
    }
    return {kind: len(images) for kind, images in sets.items()}  # type: ignore[arg-type]


def top_k_accuracy(truth: Dataset, found: list[Detections], k: int) -> float:
    """The share of images whose class is among a classifier's k best."""
    pairs = zip(truth.samples, found, strict=True)
    return statistics.fmean(bool({*sample.labels} & {*own.labels[:k]}) for sample, own in pairs)


def last_stage_mean(record: Record, name: str, last_share: float = 1) -> float:
    """The mean of a recorded value over the end of the last stage; 0 if that stage has no such value."""
    since = record.steps - last_share * record.stages[-1].steps if record.stages else 0
    return statistics.fmean(
        [point["values"].get(name, 0) for point in record.history if point["step"] > since] or [0]
    )


def run_metrics(trainer: Trainer, results: dict[str, Any]) -> dict[str, Any]:
    settings, record = trainer.settings, trainer.state.record
    step_seconds = record.stages[-1].step_seconds if record.stages else []
    return {
        "format": FORMATS["metrics"],
        "method": settings.method,
        "detector": settings.detector,
        "backbone": settings.backbone,
        "images": image_counts(trainer.supply.inputs),
        "unreadable": sorted(trainer.supply.store.unreadable),
        **results,
        **record.verdict,
        "threshold": trainer.model.threshold,
        "steps": record.steps,
        "seconds": trainer.budget.now(),
        "seconds_per_step": statistics.median(step_seconds) if step_seconds else None,
        "student_images_per_step": last_stage_mean(record, "student_images"),
        "teacher_images_per_step": last_stage_mean(record, "teacher_images"),
        "pseudo_boxes_per_image": last_stage_mean(record, "pseudo_boxes", 0.1),
        "stages": [{"name": own.name, "steps": own.steps, "seconds": own.seconds} for own in record.stages],
        "history": record.history,
    }
