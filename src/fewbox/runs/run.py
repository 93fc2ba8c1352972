"""A run, as a recipe sees it: named steps, each of which is checkpointed, and skipped on resume.

A step's result never changes, its randomness comes from its name, and its deadline is a share of the budget.
Whatever a recipe branches on must come from a step, so that all ranks and a resumed run take the same way.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fewbox.config import Settings
from fewbox.core import ranks
from fewbox.core.boxes import Detections
from fewbox.core.hardware import Hardware
from fewbox.core.stored import read_tensors, write_tensors
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.duplicates import content_key
from fewbox.datasets.training_data import spread
from fewbox.evaluation.scores import score
from fewbox.loading.feature_cache import FeatureCache
from fewbox.loading.reader import IMAGE_CACHE_BYTES, ImageReader
from fewbox.predictors.base import Predictor, as_sample
from fewbox.predictors.model import Model
from fewbox.pseudo_labels.labelling import pack, predict_all, unpack
from fewbox.runs.budget import Budget
from fewbox.runs.config_file import PATH_SETTINGS, write_config
from fewbox.runs.fingerprint import remember_data
from fewbox.runs.first_weights import first_detector
from fewbox.runs.job import Job
from fewbox.runs.progress import Progress
from fewbox.runs.record import FIRST_WEIGHTS, REPORT_SECONDS, STORED, Stage
from fewbox.runs.signals import Stopped
from fewbox.training.memory import parts_that_fit
from fewbox.training.trainer import Phase, Trainer

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 60
MOST_FAILURES = 25  # non-finite steps in a row; fp16 needs a few to find its loss scale
TIMED_IMAGES = 8  # to tell how long the last scoring will take
VANISHING_PIXELS = 6
WATCHES, WATCH_SHARE = 8, 0.002  # scores in a run, and the share of the budget for each
LEAST_WATCHED = 100  # steps or seconds
MOST_LABELLED = 200_000  # images of one source in a labelling pass, whose boxes are held in memory
Value = TypeVar("Value")
Tensors = dict[str, Tensor]


class Run:
    def __init__(self, job: Job, budget: Budget, progress: Progress) -> None:
        self.request, self.data, self.folder, self.stop = job.request, job.data, job.folder, job.stop
        self.budget, self.record, self.progress = budget, budget.record, progress
        self.hardware = Hardware.choose(job.request.settings.device, job.request.settings.precision)
        self.given_data = job.data  # a recipe may cut `data` into tiles
        self.content_key = cache(content_key)
        self.metrics: dict[str, Any] = {}  # the recipe's own, for metrics.json
        self.unreadable: set[str] = set()
        self.best: Model | None = None  # so far, which is the one on disk
        self.scorable: Model | None = None  # the last best one that had not trained on the held-out images
        self.trainer: Trainer | None = None

    @property
    def boxes_per_image(self) -> Tensor:
        return torch.from_numpy(self.data.boxes_per_image()).float()

    def step(self, name: str, compute: Callable[[], Value]) -> Value:
        """A measurement or a decision, which must be JSON. All ranks compute it, and take the first one's."""
        if name not in self.record.results:
            self.record.results[name] = ranks.gather(compute())[0]
        return self.record.results[name]

    def tensor_step(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """A step whose result has a file of its own."""
        if name in self.record.results:
            return read_tensors(self.folder.step_file(name))
        tensors = compute()
        ranks.on_writer(lambda: write_tensors(self.folder.step_file(name), "step", tensors, {}))
        if STORED not in self.record.results.values():  # only now, so that a mistake costs no earlier run
            ranks.on_writer(lambda: self.folder.take_over(self.folder.step_file(name)))
            ranks.on_writer(lambda: remember_data(self.folder, self.given_data))
        self.record.results[name] = STORED
        self.record.seconds = self.budget.seconds()
        self.save()
        return tensors

    def create(self, name: str, settings: Settings, heaviest: Phase) -> Model:
        """A new model, whose batches are split as far as the heaviest phase of its training needs."""
        stored = name in self.record.results  # then nothing is downloaded, and --init may be gone
        blank = replace(settings, network=replace(settings.network, weights="random"), init=None)
        detector = first_detector(blank if stored else settings, self.data, self.hardware)
        if stored:
            detector.load_state_dict(read_tensors(self.folder.step_file(name)))
        model = self.described(Model(self.hardware.place(detector).eval(), settings, self.hardware))
        model.reader = self.reader_for(model)
        parts = settings.parts or self.step(
            f"{name}: parts", lambda: parts_that_fit(Trainer(model, self.boxes_per_image), heaviest)
        )
        if not stored:
            self.tensor_step(name, detector.state_dict)
        return replace(model, settings=replace(settings, parts=parts))

    def described(self, model: Model) -> Model:
        """With what the data says of it."""
        data, origin = self.data, self.data.origin
        model.value_range, model.source_size = data.value_range, data.source_size()
        model.tile_overlap = data.tiling.overlap if data.tiling else None
        model.trained_on, model.threshold = origin.trained_on, origin.threshold or model.threshold
        return model

    def reader_for(self, model: Model) -> ImageReader:
        settings, augment = model.settings, model.settings.augment
        longest = math.ceil(settings.image_size * max(augment.scale) * max(augment.zoom))
        room = 0 if augment.cached_poses else IMAGE_CACHE_BYTES
        reader = ImageReader(self.hardware, self.data.value_range, longest, room)
        reader = FeatureCache(reader, model.detector.backbone, settings) if augment.cached_poses else reader
        reader.unreadable = self.unreadable
        return reader

    def start(self, settings: Settings, heaviest: Phase) -> Model:
        """A new model, with which the run settles."""
        return self.settle(self.create(FIRST_WEIGHTS, settings, heaviest))

    def settle(self, model: Model) -> Model:
        """The choices are made: write them down, and count the shares of the budget from here."""
        self.budget.first, self.budget.last = self.step("budget", lambda: self.rest_of_budget(model))
        settings = model.settings
        paths = {name: getattr(self.request.settings, name) for name in PATH_SETTINGS}  # they may have moved
        ranks.on_writer(lambda: write_config(self.folder.config, asdict(settings) | paths))
        network = f"{settings.backbone} at {settings.image_size} px, batch {settings.batch}"
        log.info("Training %s by %s: %s, on %s.", settings.detector, settings.method, network, self.hardware)
        if (small := settings.image_size * self.data.small_box_share()) < VANISHING_PIXELS:
            log.warning("Small objects shrink to %.1f px, and may be missed. Raise --image-size.", small)
        return model

    def rest_of_budget(self, model: Model) -> tuple[float, float]:
        """Some seconds are kept for the end."""
        if self.budget.in_steps:
            return self.record.steps, self.budget.length
        scoring = self.seconds_per_image(model) * (len(self.data.val) + TIMED_IMAGES)
        return self.budget.seconds(), self.budget.length - REPORT_SECONDS - scoring

    def seconds_per_image(self, model: Model) -> float:
        def measure() -> float:
            plain, few = (
                replace(model, reader=None),
                (self.data.val or self.data.labeled)[: TIMED_IMAGES * ranks.count()],
            )
            predict_all(plain, few[:1], 1)  # the first pass is slow
            started = time.monotonic()
            predict_all(plain, few, 1)
            return (time.monotonic() - started) / max(1, len(few))

        return self.step(f"seconds to predict an image: {model.settings.backbone}", measure)

    def to_score_on(self, model: Model, share: float = 0.02, least: int = 32) -> list[Sample]:
        """As many of the held-out images as a share of the budget pays for, where a step pays for ten."""
        cost = 0.1 if self.budget.in_steps else max(self.seconds_per_image(model), 1e-6)
        return spread(self.data.val, max(least, int(share * self.budget.length / cost)))

    def fit(self, model: Model, *phases: Phase, keep_student: bool = False) -> Model:
        """Train on from a model under one schedule, and give the EMA. Each later phase starts it afresh."""
        goes_on = self.best is None or self.best is model
        labeled = {
            each.path for phase in phases for each in phase.sources["labeled"] if isinstance(each, Sample)
        }
        model = replace(model, trained_on=sorted({*model.trained_on, *map(self.content_key, labeled)}))
        if model.reader and self.data.tiling:
            model.reader.prepare(
                map(as_sample, chain(*(own for each in phases for own in each.sources.values())))
            )

        def train() -> Tensors:
            self.trainer = trainer = Trainer(model, self.boxes_per_image)
            if phases[0].name in self.record.stages:
                trainer.load_state_dict(read_tensors(self.folder.checkpoint))
            if goes_on:
                self.keep(replace(model, detector=trainer.teacher))
            for phase in phases:
                if phase is not phases[0] and phase.name not in self.record.stages:
                    trainer.ema.update(1)
                self.train(trainer, phase, phases)
            return model.weights(trainer.student if keep_student else trainer.teacher)

        result = model.with_weights(self.tensor_step(phases[-1].name, train))
        return self.keep(result) if goes_on else result

    def train(self, trainer: Trainer, phase: Phase, fit: Sequence[Phase]) -> None:
        record, every, failures = self.record, trainer.settings.checkpoint_every, 0
        if phase.name not in record.stages:
            record.stages[phase.name], record.step_seconds = Stage(self.budget.place()), []
        elif phase.name != list(record.stages)[-1]:
            return
        stage, record.seconds = record.stages[phase.name], self.budget.seconds()
        positions = self.budget.positions(stage, phase.until, record.stages[fit[0].name].began, fit[-1].until)
        saved = record.seconds
        with closing(trainer.train(phase, stage.steps, positions)) as steps:
            for values in steps:
                seconds = self.count_time(stage)
                record.steps, stage.steps = record.steps + 1, stage.steps + 1
                record.step_seconds = [*record.step_seconds[-499:], seconds]
                self.watch(trainer)
                self.progress.step(values or {})
                failures, stops = 0 if values else failures + 1, self.stop.agreed()
                is_due = record.steps % every == 0 if every else record.seconds - saved > CHECKPOINT_SECONDS
                if is_due or stops or failures >= MOST_FAILURES:
                    self.save()
                    self.count_time(stage)
                    saved = record.seconds
                if failures >= MOST_FAILURES:
                    raise Stopped(f"{MOST_FAILURES} steps in a row had a non-finite loss or gradient")
                if stops:
                    raise Stopped(self.stop.cause)
        self.progress.flush()

    def watch(self, trainer: Trainer) -> None:
        """Score the EMA on a few held-out images now and then, until they are trained on."""
        budget, record = self.budget, self.record
        number = int(WATCHES * (record.steps if budget.in_steps else record.seconds) / budget.length)
        if number <= record.watched or budget.length < LEAST_WATCHED or not self.data.val:
            return
        record.watched, model = number, replace(trainer.model, detector=trainer.teacher)
        if self.is_scorable(model):
            scores = score(*self.predict(model, self.to_score_on(model, WATCH_SHARE, least=4))).to_json()
            record.pending["held_out_mAP"] = 100 * scores["AP"], 1
            self.progress.scored(f"step {record.steps}", scores)
            record.seconds = budget.seconds()  # which no step took

    def count_time(self, stage: Stage) -> float:
        """Add the seconds since the clock was last read to a stage."""
        seconds = self.budget.seconds() - self.record.seconds
        self.record.seconds, stage.seconds = self.record.seconds + seconds, stage.seconds + seconds
        return seconds

    def pool(self, source: str, model: Model) -> list[Sample]:
        """The unlabeled or the tagged images in a seeded order, as many as the model's training can use."""
        data, settings, images = self.data, model.settings, getattr(self.data, source)
        count = min(MOST_LABELLED, (settings.steps or math.inf) * settings.batch_of(source) / 2)
        if images and model.reader:
            share = len(images) / (len(data.unlabeled) + len(data.tagged))
            count = min(count, share * model.reader.capacity(data.labeled + data.val))
        random, most = np.random.default_rng(settings.seed), max(1, int(count))
        chosen = [images[at] for at in random.permutation(len(images))[:most]]
        return data.tiling.pool(chosen, random)[:most] if data.tiling else list(map(as_sample, chosen))

    def label(
        self, name: str, teacher: Predictor, samples: Sequence[Sample], threshold: float, until: float
    ) -> list[Sample]:
        """The samples with the teacher's boxes: all of them, or as many as a budget in time allows."""

        def label() -> Tensors:
            self.progress.announce(name)
            stage, self.record.seconds = Stage(self.budget.place()), self.budget.seconds()
            results = predict_all(
                teacher, samples, threshold, lambda: self.stop.agreed() or self.budget.has_passed(until)
            )
            if self.stop.agreed():
                raise Stopped(self.stop.cause)
            for sample, result in zip(samples, results, strict=False):
                if not isinstance(result, Detections):
                    log.warning("Skipped: %s", result)
                    self.unreadable.add(sample.path)
            self.record.stages[name] = stage
            self.count_time(stage)
            return pack(results)

        return unpack(samples, teacher.classes, self.tensor_step(name, label))

    def score(self, name: str, model: Model) -> dict[str, Any]:
        """On the held-out images, as a step."""

        def measure() -> dict[str, Any]:
            scores = score(*self.predict(model, self.to_score_on(model))).to_json()
            self.progress.scored(name, scores)
            return scores

        return self.step(f"scores: {name}", measure)

    def predict(
        self, predictor: Predictor, samples: Sequence[Sample], threshold: float = 0
    ) -> tuple[Dataset, list[Detections]]:
        """The readable samples, and what is found in them."""
        results = predict_all(predictor, samples, threshold)
        readable = [
            sample for sample, own in zip(samples, results, strict=True) if isinstance(own, Detections)
        ]
        return Dataset(predictor.classes, readable), [own for own in results if isinstance(own, Detections)]

    def keep(self, model: Model) -> Model:
        """Make it the best so far."""
        if self.is_scorable(model):
            self.scorable = model
        self.best = model
        return model

    def is_scorable(self, model: Model) -> bool:
        held_out = {self.content_key(sample.path) for sample in self.data.val if self.data.held_out}
        return held_out.isdisjoint(model.trained_on)

    def save(self) -> None:
        state, facts = self.trainer.state_dict() if self.trainer else {}, {"record": self.record}
        ranks.on_writer(lambda: write_tensors(self.folder.checkpoint, "checkpoint", state, facts))
        if best := self.best:
            ranks.on_writer(lambda: best.save(self.folder.model))
