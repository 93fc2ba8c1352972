"""Running a recipe to its end or until it is stopped, and what came of it."""

import logging
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec
import torch

from fewbox.config.layers import Layer, Request
from fewbox.core import ranks
from fewbox.core.boxes import Detections
from fewbox.core.hardware import more_kernels, threads_within_quota
from fewbox.core.stored import FORMATS, read_facts
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.training_data import TrainingData
from fewbox.evaluation.scores import score
from fewbox.evaluation.threshold import measure_curves, operating_threshold
from fewbox.predictors.model import Model
from fewbox.predictors.overlaps import find_overlaps, one_class_each
from fewbox.runs.budget import Budget
from fewbox.runs.config_file import PATH_SETTINGS
from fewbox.runs.job import REQUEST, Job
from fewbox.runs.migration import upgrade
from fewbox.runs.progress import showing_progress
from fewbox.runs.record import Record
from fewbox.runs.run import TIMED_IMAGES, Run
from fewbox.runs.signals import Stopped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What the report is made from."""

    metrics: dict[str, Any]
    truth: Dataset  # the held-out images
    found: list[Detections]
    pseudo: list[tuple[Sample, Detections]]  # a few of the other images
    asked: Layer  # the settings that the run began with, before it chose the others


@torch.inference_mode(False)
@threads_within_quota()
def execute(recipe: Callable[[Run], Model], job: Job) -> Outcome:
    """A run that is stopped ends with its best model so far."""
    folder, data, settings, record = job.folder, job.data, job.request.settings, Record()
    if job.checkpoint.get("format") == 1:
        job = replace(job, request=Request(asdict(settings)))  # nothing is left to choose
        ranks.on_writer(lambda: upgrade(folder, job.checkpoint["record"], settings, data))
    if job.checkpoint:
        record = msgspec.convert(read_facts(folder.checkpoint, "checkpoint")["record"], Record)
    budget = Budget(settings, record, time.monotonic() - record.seconds if job.checkpoint else job.started)
    counts = (f"{count} {kind.replace('_', ' ')}" for kind, count in image_counts(data).items() if count)
    log.info("Images: %s.", ", ".join(counts))

    with ExitStack() as stack:
        progress = stack.enter_context(
            showing_progress(budget, folder.tensorboard if settings.tensorboard else None, job.callback)
        )
        run = Run(job, budget, progress)
        run.step(REQUEST, lambda: {k: v for k, v in job.request.given.items() if k not in PATH_SETTINGS})
        stack.enter_context(run.hardware.own_generators())
        if len(set(settings.augment.scale)) > 1:
            stack.enter_context(more_kernels())
        try:
            return conclude(run, run.keep(recipe(run)), None)
        except Stopped as stopped:
            assert run.best  # a fit begins by keeping its model, if there is none
            return conclude(run, run.best, str(stopped))


def conclude(run: Run, model: Model, stopped: str | None) -> Outcome:
    """Score the model and save it. One that trained on the held-out images is judged by the one before it."""
    data, record, settings = run.data, run.record, model.settings
    started = time.monotonic()
    truth, found = run.predict(replace(run.scorable or model, reader=None), data.val)
    seconds_per_image = (time.monotonic() - started) * ranks.count() / len(found) if found else None
    saved = replace(model, reader=None, overlaps=find_overlaps([*data.labeled, *data.val], model.classes))
    if truth.samples:
        reported = [one_class_each(each, saved.overlaps) for each in found]
        saved.threshold, saved.curves = operating_threshold(truth, reported), measure_curves(truth, reported)
    ranks.on_writer(lambda: saved.save(run.folder.model))

    others = run.pool("unlabeled" if data.unlabeled else "tagged", model)[:TIMED_IMAGES]
    shown, pseudo = run.predict(saved, others, saved.threshold)
    metrics = {
        "format": FORMATS["metrics"],
        "method": settings.method,
        "detector": settings.detector,
        "backbone": settings.backbone,
        "images": image_counts(run.given_data),
        "tiles": data.tiling and data.tiling._asdict() | {"held_out": len(data.val)},
        "unreadable": sorted(run.unreadable),
        "val": score(truth, found).to_json() if truth.samples else None,
        "refit": run.scorable is not model,
        "stopped": stopped,
        **run.metrics,
        "threshold": saved.threshold,
        "steps": record.steps,
        "seconds": run.budget.seconds(),
        "seconds_per_step": statistics.median(record.step_seconds) if record.step_seconds else None,
        "seconds_per_image": seconds_per_image,
        "hardware": str(run.hardware),
        "student_images_per_step": last_phase_mean(record, "student_images"),
        "teacher_images_per_step": last_phase_mean(record, "teacher_images"),
        "pseudo_boxes_per_image": last_phase_mean(record, "pseudo_boxes", 0.1),
        "stages": [
            {"name": name, "steps": own.steps, "seconds": own.seconds} for name, own in record.stages.items()
        ],
        "history": record.history,
    }
    run.progress.tell(metrics["val"])
    paths = {name: value for name, value in run.request.given.items() if name in PATH_SETTINGS}
    examples = list(zip(shown.samples, pseudo, strict=True))
    return Outcome(metrics, truth, found, examples, record.results[REQUEST] | paths)


def image_counts(data: TrainingData) -> dict[str, int]:
    counts = len(data.labeled), len(data.val), len(data.unlabeled), len(data.tagged)
    return dict(zip(("labeled", "held_out", "unlabeled", "tagged"), counts, strict=True))


def last_phase_mean(record: Record, name: str, last_share: float = 1) -> float:
    """The mean of a logged value over the end of the last phase; 0 if that phase has no such value."""
    steps = next((stage.steps for stage in reversed(record.stages.values()) if stage.steps), 0)
    points = [point for point in record.history if point["step"] > record.steps - last_share * steps]
    return statistics.fmean([point["values"].get(name, 0) for point in points] or [0])
