"""The papers' schedules. Each learns from tagged images wherever it learns from boxes."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace

from fewbox.config import Settings
from fewbox.config.layers import Layer
from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Sample
from fewbox.loading.loader import Sources
from fewbox.methods.base import Method
from fewbox.methods.supervised import supervised_losses
from fewbox.methods.teacher import LEAST_SCORE
from fewbox.predictors.model import Model
from fewbox.recipes.choices import choose
from fewbox.runs.run import Run
from fewbox.training.trainer import Phase

log = logging.getLogger(__name__)

HIGH_RESOLUTION_LR = 0.3  # as a share of the learning rate
# The published assignment learns slowly and misses thin boxes. A young head is off by over the published δ.
SHORT_RUNS: Layer = {"fcos": {"assignment": "quality"}, "faster_rcnn": {"uncertainty_unit": 0.4}}


def settings_for(run: Run, method: Method) -> Settings:
    """What the user left open, as suits the method on a short run."""
    request = run.request
    # Only the published assignment has a centerness for these two to choose by.
    published = request.fixes("pseudo.select_by") or request.fixes("pseudo.labels")
    assignment = {"fcos": {"assignment": "standard"}} if published else {}
    return choose(run, method, SHORT_RUNS, assignment, method.by_detector.get(request.settings.detector, {}))


def sources(run: Run, unlabeled: Sequence[Sample | str] | None = None) -> Sources:
    if unlabeled is not None and not unlabeled:
        raise InputError(
            f"{run.request.settings.method} needs unlabeled images. Give --unlabeled, or use --method auto."
        )
    every = {"labeled": run.data.labeled, "unlabeled": unlabeled, "tagged": run.data.tagged}
    return {source: images for source, images in every.items() if images}


def supervised(run: Run, method: Method) -> Model:
    if run.data.unlabeled:
        log.warning("supervised does not use the %d unlabeled images.", len(run.data.unlabeled))
    phase = Phase("supervised", method.losses, sources(run))
    return run.fit(run.start(settings_for(run, method), phase), phase)


def consistency(run: Run, method: Method) -> Model:
    phase = Phase("consistency", method.losses, sources(run, run.data.unlabeled))
    return run.fit(run.start(settings_for(run, method), phase), phase)


def teacher_student(run: Run, method: Method, keep_student: bool = False) -> Model:
    """A burn-in on the labels alone, and then the student's EMA teaches it."""
    mutual = Phase("mutual learning", method.losses, sources(run, run.data.unlabeled))
    model = run.start(settings_for(run, method), mutual)
    burn_in = Phase("burn-in", supervised_losses, sources(run), until=model.settings.pseudo.burn_in)
    return run.fit(model, *([burn_in] if burn_in.until else []), mutual, keep_student=keep_student)


def two_heads(run: Run, method: Method) -> Model:
    settings = run.request.over(method.defaults)
    if settings.faster_rcnn.heads == 1:  # as an ablation
        log.warning("With one head, dirty boxes teach nothing. --faster-rcnn.heads 2 adds the weak head.")
    return teacher_student(run, method, keep_student=settings.strong_weak.keep == "student")


def offline_teacher(run: Run, method: Method) -> Model:
    """STAC: a finished teacher labels the images once, and a new student learns from them."""
    student = Phase("student", method.losses, sources(run, run.data.unlabeled))
    model = run.start(settings_for(run, method), student)
    pseudo = model.settings.pseudo
    teacher = run.fit(model, Phase("teacher", supervised_losses, sources(run), pseudo.burn_in))
    floor = LEAST_SCORE if pseudo.ignore_unsure else pseudo.threshold or LEAST_SCORE
    pool, until = run.pool("unlabeled", teacher), pseudo.burn_in + 0.3 * (1 - pseudo.burn_in)
    teacher = teacher.with_weights({})
    teacher.detector.reports_class_scores = pseudo.select_by == "class-score"
    labelled = run.label("labelling", teacher, pool, floor, until)
    return run.fit(model, replace(student, sources=sources(run, labelled or pool)))


def pretrain(run: Run, method: Method) -> Model:
    """YOLOv2's classifier: most of the run at a low resolution, and its end at twice that."""
    high = Phase("high resolution", method.losses, sources(run))
    model = run.start(settings_for(run, method), high)
    settings = model.settings
    low = replace(high, name="low resolution", until=1 - settings.high_resolution)
    model = run.fit(
        replace(model, settings=replace(settings, image_size=round(settings.image_size / 2))), low
    )
    if settings.high_resolution:
        gentler = replace(settings.optimizer, lr=HIGH_RESOLUTION_LR * settings.optimizer.lr)
        model = run.fit(run.keep(replace(model, settings=replace(settings, optimizer=gentler))), high)

    truth, found = run.predict(model, run.data.val)
    run.metrics |= {f"top{k}": top_k_accuracy(truth.samples, found, k) for k in (1, 5) if found}
    return model


def top_k_accuracy(truth: Sequence[Sample], found: Sequence[Detections], k: int) -> float:
    """The share of images whose class is among a classifier's k best."""
    return statistics.fmean(
        bool({*s.labels} & {*own.labels[:k]}) for s, own in zip(truth, found, strict=True)
    )
