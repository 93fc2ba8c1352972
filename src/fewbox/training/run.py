"""A whole run: choose the settings, set up the loop, train, and write what came of it."""

import json
import logging
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset, Sample
from fewbox.data.prepare import content_key
from fewbox.data.streams import ImageStore
from fewbox.errors import InputError
from fewbox.evaluation.scores import score
from fewbox.evaluation.threshold import operating_threshold
from fewbox.hardware import Hardware
from fewbox.inference.model import Model
from fewbox.methods import METHODS
from fewbox.methods.base import Source, Stage
from fewbox.outputs import write_text
from fewbox.settings import Settings
from fewbox.settings.layers import Layer
from fewbox.stored import FORMATS, to_settings
from fewbox.training import passes, ranks
from fewbox.training.budget import Budget
from fewbox.training.choices import check_pairing, choose
from fewbox.training.config import write_config
from fewbox.training.contest import with_weights
from fewbox.training.fingerprint import refuse_changed_data, remember_data
from fewbox.training.folder import RunFolder
from fewbox.training.inputs import Inputs
from fewbox.training.loop import Trainer
from fewbox.training.memory import parts_that_fit
from fewbox.training.progress import showing_progress
from fewbox.training.signals import StopRequest
from fewbox.training.start import first_detector
from fewbox.training.state import Record, State
from fewbox.training.step import Stepper

log = logging.getLogger(__name__)

REPORT_SECONDS = 3  # kept back from a budget in time, with what scoring is measured to take
PSEUDO_SAMPLES = 8


@dataclass(frozen=True)
class Outcome:
    """What the report is made from."""

    metrics: dict[str, Any]
    model: Model
    truth: Dataset
    found: list[Detections]
    pseudo: list[tuple[str, Detections]]


def plan(settings: Settings, inputs: Inputs) -> list[Stage]:
    images: dict[Source, list[Any]] = {
        "labeled": inputs.labeled,
        "unlabeled": inputs.unlabeled,
        "tagged": inputs.tagged,
    }
    present = {source for source in images if images[source]}
    stages = METHODS[settings.method].stages(settings, present)
    stages = [stage for stage in stages if inputs.held_out or not stage.refit]
    used = {source for stage in stages for source in stage.sources}
    for source in used - present:
        raise InputError(
            f"{settings.method} needs {source} images. Give --{source}, or use --method supervised."
        )
    for source in present - used:
        log.warning("%s does not use the %d %s images.", settings.method, len(images[source]), source)
    return stages


def set_up(
    given: Layer, inputs: Inputs, trained_on: list[str], folder: RunFolder, started: float, resumes: bool
) -> Trainer:
    asked = to_settings(given, "Settings")
    check_pairing(asked)
    hardware = Hardware.choose(asked.device, asked.precision)
    settings = choose(given, inputs, hardware)
    stages = plan(settings, inputs)
    budget = Budget(settings, stages, started)
    if resumes:
        refuse_changed_data(folder, inputs)
        network = replace(settings.network, weights="random")  # the checkpoint has them all
        detector = first_detector(replace(settings, network=network, init=None), inputs)
    else:
        detector = first_detector(settings, inputs)
    state = State(detector, settings.optimizer, hardware)
    if resumes:
        state.load(folder.checkpoint)
        state.record.failures = 0
        budget.started -= state.record.seconds

    seen = inputs.labeled + inputs.val if any(stage.refit for stage in stages) else inputs.labeled
    trained_on = sorted({*trained_on, *(content_key(sample.path) for sample in seen)})
    model = Model(state.teacher, settings, hardware, white_level=inputs.white_level, trained_on=trained_on)
    stepper = Stepper(state, settings, hardware, torch.from_numpy(inputs.boxes_per_image()).float())
    trainer = Trainer(
        settings,
        stages,
        inputs,
        ImageStore(settings, inputs.white_level),
        state,
        stepper,
        model,
        budget,
        folder,
    )
    if settings.parts is None:
        parts = max(
            parts_that_fit(stepper, stage, trainer.streams(i, labelled=False))
            for i, stage in enumerate(stages)
        )
        trainer.settings = replace(settings, parts=parts)
    if budget.seconds:
        budget.reserve = REPORT_SECONDS + scoring_seconds(model, inputs.val) * (
            1 + 2 * bool(stages[-1].contender)
        )
    return trainer


def scoring_seconds(model: Model, val: list[Sample]) -> float:
    few = [sample.path for sample in val[: PSEUDO_SAMPLES * ranks.count()]]
    started = time.monotonic()
    passes.predict(model, few, 1)
    return ranks.largest((time.monotonic() - started) * (len(val) + PSEUDO_SAMPLES) / max(1, len(few)))[0]


def write_start(trainer: Trainer) -> None:
    """From here on, the run can be resumed. The checkpoint comes last, since it says so."""
    write_config(trainer.folder.config, trainer.settings)
    remember_data(trainer.folder, trainer.inputs)
    trainer.state.save(trainer.folder.checkpoint)


def train(trainer: Trainer, stop: StopRequest) -> Outcome:
    settings, inputs, folder = trainer.settings, trainer.inputs, trainer.folder
    counts = {"labeled": len(inputs.labeled), "held_out": len(inputs.val)}
    counts |= {"unlabeled": len(inputs.unlabeled), "tagged": len(inputs.tagged)}
    hardware = trainer.model.hardware
    log.info(
        "Images: %s.",
        ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in counts.items() if count),
    )
    log.info(
        "Training %s by %s: %s at %d px, batch %d, on %s in %s.",
        *(settings.detector, settings.method, settings.backbone, settings.image_size, settings.batch),
        *(hardware.device, hardware.precision),
    )
    with showing_progress(
        trainer.budget.seconds, folder.tensorboard if settings.tensorboard else None
    ) as progress:
        stopped = trainer.run(progress, stop)
    trainer.save()

    state, model = trainer.state, trainer.model
    refit = bool(state.record.stages) and trainer.stages[len(state.record.stages) - 1].refit
    if state.best and not refit and not stopped:
        state.teacher.load_state_dict(state.best)
    with with_weights(state.teacher, state.best) if refit else nullcontext():  # scored before it saw them
        truth, found = passes.predict_on(model, inputs.val)
    if truth.samples:
        model.threshold = operating_threshold(truth, found)
    shown = inputs.unlabeled[:: max(1, len(inputs.unlabeled) // PSEUDO_SAMPLES)][:PSEUDO_SAMPLES]
    pseudo = zip(shown, passes.predict(model, shown, model.threshold), strict=True)

    metrics = {"format": FORMATS["metrics"], "method": settings.method, "detector": settings.detector}
    metrics |= {
        "backbone": settings.backbone,
        "images": counts,
        "unreadable": sorted(trainer.store.unreadable),
    }
    metrics |= {"val": score(truth, found).to_json() if truth.samples else None, "threshold": model.threshold}
    metrics |= state.record.verdict | {"refit": refit, "stopped": stopped, "seconds": trainer.budget.now()}
    metrics |= step_metrics(state.record, trainer.stages)
    ranks.on_writer(lambda: model.save(folder.model))
    ranks.on_writer(lambda: write_text(folder.metrics, json.dumps(metrics, indent=1)))
    return Outcome(
        metrics, model, truth, found, [(path, boxes) for path, boxes in pseudo if boxes is not None]
    )


def step_metrics(record: Record, stages: list[Stage]) -> dict[str, Any]:
    """Figures of the whole run, and of its last stage before any refit."""
    begun = [own for own, stage in zip(record.stages, stages, strict=False) if own.steps and not stage.refit]
    points = [point for point in record.history if begun and point["stage"] == begun[-1].name]

    def mean(name: str, last_share: float = 1) -> float:
        since = points[-1]["step"] - last_share * begun[-1].steps if points else 0
        return statistics.fmean(
            [point["values"].get(name, 0) for point in points if point["step"] > since] or [0]
        )

    return {
        "steps": record.steps,
        "seconds_per_step": statistics.median(begun[-1].step_seconds) if begun else None,
        "student_images_per_step": mean("student_images"),
        "teacher_images_per_step": mean("teacher_images"),
        "pseudo_boxes_per_image": mean("pseudo_boxes", 0.1),
        "stages": [{"name": own.name, "steps": own.steps, "seconds": own.seconds} for own in record.stages],
        "history": record.history,
    }
