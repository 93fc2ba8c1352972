"""A whole run: choose the settings, set up the loop, train, and write what came of it."""

import json
import logging
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset, Kind, Sample
from fewbox.data.duplicates import content_key
from fewbox.evaluation.scores import score
from fewbox.evaluation.threshold import operating_threshold
from fewbox.hardware import Hardware, denormals_flushed, keep_more_kernels
from fewbox.inference.model import Model
from fewbox.outputs import write_text
from fewbox.settings.layers import Layer
from fewbox.stored import to_settings
from fewbox.training import ranks
from fewbox.training.assembly import assemble, plan
from fewbox.training.choices import DEFAULT_TIME
from fewbox.training.config import write_config
from fewbox.training.contest import predict_on, with_weights
from fewbox.training.fingerprint import refuse_changed_data, remember_data
from fewbox.training.folder import RunFolder
from fewbox.training.inputs import Inputs, spread
from fewbox.training.loop import Trainer
from fewbox.training.metrics import image_counts, run_metrics, top_k_accuracy
from fewbox.training.progress import showing_progress
from fewbox.training.signals import StopRequest
from fewbox.training.start import first_detector
from fewbox.training.trial import choose_by_trial

log = logging.getLogger(__name__)

REPORT_SECONDS = 4  # kept back from a budget in time, with what scoring is measured to take
PSEUDO_SAMPLES = 8


@dataclass(frozen=True)
class Outcome:
    """What the report is made from."""

    metrics: dict[str, Any]
    truth: Dataset
    found: list[Detections]
    pseudo: list[tuple[str, Detections]]


@denormals_flushed()
@torch.inference_mode(False)
def set_up(
    given: Layer, inputs: Inputs, folder: RunFolder, started: float, resumes: bool, stop: StopRequest
) -> Trainer | None:
    """None if it is stopped during its trial."""
    asked = to_settings(given, "Settings")
    hardware = Hardware.choose(asked.device, asked.precision)
    if len(set(asked.augment.scale)) > 1:
        keep_more_kernels()
    if resumes:
        refuse_changed_data(folder, inputs)
        # The checkpoint has all of the weights.
        settings, start = asked, replace(asked, network=replace(asked.network, weights="random"), init=None)
    else:
        if not asked.time and not asked.steps:
            log.info(
                "No budget was given, so this run takes %s. --time or --steps sets another.", DEFAULT_TIME
            )
        if not (chosen := choose_by_trial(given, inputs, hardware, stop)):
            return None
        settings = start = chosen

    stages = plan(settings, inputs)
    trainer = assemble(settings, stages, inputs, first_detector(start, inputs), hardware, started, folder)
    if resumes:
        trainer.state.load(folder.checkpoint)
        trainer.state.record.failures = 0
        trainer.budget.started = time.monotonic() - trainer.state.record.seconds
    seen = inputs.to_train_on(stages[-1].refit)
    trainer.model.trained_on = sorted(
        {*inputs.origin.trained_on, *(content_key(sample.path) for sample in seen)}
    )
    if trainer.budget.seconds:
        trainer.budget.reserve = REPORT_SECONDS + scoring_seconds(trainer.model, inputs.val)
    return trainer


def scoring_seconds(model: Model, val: list[Sample]) -> float:
    few = val[: PSEUDO_SAMPLES * ranks.count()]
    predict_on(model, few[:1], 1)  # the first pass is slow
    started = time.monotonic()
    predict_on(model, few, 1)
    return ranks.largest((time.monotonic() - started) * (len(val) + PSEUDO_SAMPLES) / max(1, len(few)))


def write_start(trainer: Trainer, folder: RunFolder) -> None:
    """The checkpoint comes last, since it says that the choices are made."""
    folder.clear()  # only now, so that a mistake does not cost the run that was there
    write_config(folder.config, asdict(trainer.settings))
    remember_data(folder, trainer.supply.inputs)
    trainer.state.record.seconds = time.monotonic() - trainer.budget.started
    trainer.state.save(folder.checkpoint)


@denormals_flushed()
@torch.inference_mode(False)
def train(trainer: Trainer, folder: RunFolder, stop: StopRequest) -> Outcome:
    settings, inputs, state, model = trainer.settings, trainer.supply.inputs, trainer.state, trainer.model
    counts = (f"{count} {kind.replace('_', ' ')}" for kind, count in image_counts(inputs).items() if count)
    network = f"{settings.backbone} at {settings.image_size} px, batch {settings.batch}"
    log.info("Images: %s.", ", ".join(counts))
    log.info("Training %s by %s: %s, on %s.", settings.detector, settings.method, network, model.hardware)
    with showing_progress(
        trainer.budget.seconds, folder.tensorboard if settings.tensorboard else None
    ) as progress:
        stopped = trainer.run(progress, stop)
    ranks.on_writer(lambda: state.save(folder.checkpoint))

    # A model that has trained on the held-out images is represented by the one from just before.
    refit = inputs.held_out and any(stage.refit for stage in trainer.stages[: len(state.record.stages)])
    with with_weights(state.teacher, state.best) if refit else nullcontext():
        truth, found = predict_on(model, inputs.val)
    if truth.samples:
        model.threshold = operating_threshold(truth, found)
    ranks.on_writer(lambda: model.save(folder.model))

    others = inputs.unlabeled or [sample.path for sample in inputs.tagged]
    shown = [Sample(path, Kind.UNLABELED) for path in spread(others, PSEUDO_SAMPLES)]
    shown_set, pseudo = predict_on(model, shown, model.threshold)
    metrics: dict[str, Any] = {
        "val": score(truth, found).to_json() if truth.samples else None,
        "refit": refit,
        "stopped": stopped,
    }
    if settings.detector == "classifier" and truth.samples:
        metrics |= {f"top{k}": top_k_accuracy(truth, found, k) for k in (1, 5)}
    metrics = run_metrics(trainer, metrics)
    ranks.on_writer(lambda: write_text(folder.metrics, json.dumps(metrics, indent=1)))
    return Outcome(
        metrics, truth, found, [(s.path, p) for s, p in zip(shown_set.samples, pseudo, strict=True)]
    )
