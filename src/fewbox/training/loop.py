"""The one training loop. A run is a list of stages, and every stage is trained here."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from fewbox.data.dataset import Sample
from fewbox.data.streams import ImageStore, Stream
from fewbox.inference.model import Model
from fewbox.methods.base import Source, Stage
from fewbox.settings import Settings
from fewbox.training import passes, ranks
from fewbox.training.budget import Budget
from fewbox.training.contest import judge
from fewbox.training.folder import RunFolder
from fewbox.training.inputs import Inputs
from fewbox.training.loading import prefetched
from fewbox.training.progress import Progress
from fewbox.training.signals import StopRequest
from fewbox.training.start import first_detector
from fewbox.training.state import StageRecord, State
from fewbox.training.step import Stepper

CHECKPOINT_SECONDS = 60
MOST_FAILURES = 25  # non-finite steps in a row; fp16 needs a few to find its loss scale
LABELLING_SHARE = 0.3  # the most that a labelling pass takes of its stage's time
DIVERGED = f"{MOST_FAILURES} steps in a row had a non-finite loss or gradient"


@dataclass
class Trainer:
    settings: Settings
    stages: list[Stage]
    inputs: Inputs
    store: ImageStore
    state: State
    stepper: Stepper
    model: Model  # the teacher
    budget: Budget
    folder: RunFolder

    def run(self, progress: Progress, stop: StopRequest) -> str | None:
        """Train from wherever the state is. Gives the cause, if it stopped before the end."""
        record = self.state.record
        for index, stage in enumerate(self.stages):
            if index == len(record.stages) and not self.begin(index, progress, stop):
                return stop.cause
            if not record.stages[index].finished:
                if cause := self.train(index, progress, stop):
                    return cause
                if stage.contender:
                    judge(stage.contender, self.model, self.inputs.val, self.state)
                record.stages[index].finished = True
        return None

    def begin(self, index: int, progress: Progress, stop: StopRequest) -> bool:
        """Label and set the weights as the stage asks. If it is stopped, nothing has changed."""
        stage, state, now = self.stages[index], self.state, self.budget.now()
        ends = self.budget.end_of(index, now)
        if stage.label_above is not None:
            progress.announce("labelling")
            deadline = now + LABELLING_SHARE * (ends - now) if self.budget.seconds else np.inf
            paths, enough = self.images_to_label(index), lambda: stop.agreed() or self.budget.now() > deadline
            pseudo = passes.label(self.model, paths, stage.label_above, enough)
            if stop.agreed():
                return False
            state.pseudo = pseudo
        match stage.start:
            case "copy student to teacher":
                state.average.update(1)
            case "start again":
                state.start_from(first_detector(self.settings, self.inputs).state_dict())
            case "take the best":
                state.start_from(state.best)
        state.record.stages.append(StageRecord(stage.name, self.budget.now(), ends))
        return True

    def train(self, index: int, progress: Progress, stop: StopRequest) -> str | None:
        stage, record, budget = self.stages[index], self.state.record, self.budget
        own, saved = record.stages[index], budget.now()
        batches = prefetched(self.streams(index), own.steps, self.settings.parts or 1, self.model.hardware)
        with closing(batches):
            while not budget.is_spent(index, own):
                started = time.monotonic()
                torch.manual_seed(hash((self.settings.seed, index, own.steps, ranks.index())))
                done, _ = budget.stage_progress(index, own)
                values = self.stepper(stage, next(batches), done, budget.schedule_progress(index, own))

                record.failures = 0 if values else record.failures + 1
                record.count_step(budget.now(), *ranks.largest(time.monotonic() - started))
                progress.step(record, values or {}, budget.within(index, own, 0, len(self.stages))[0])
                if record.failures >= MOST_FAILURES:
                    return DIVERGED
                if stop.agreed():
                    return stop.cause
                every = self.settings.checkpoint_every
                if record.steps % every == 0 if every else record.seconds - saved > CHECKPOINT_SECONDS:
                    self.save()
                    saved = record.seconds
        progress.flush(record)
        return None

    def save(self) -> None:
        ranks.on_writer(lambda: self.state.save(self.folder.checkpoint))
        ranks.on_writer(lambda: self.model.save(self.folder.model))

    def streams(self, index: int, labelled: bool = True) -> dict[Source, Stream]:
        stage, inputs, settings = self.stages[index], self.inputs, self.settings
        unlabeled: Sequence[Sample | str] = inputs.unlabeled
        if labelled and stage.label_above is not None:
            unlabeled = passes.labelled_samples(self.images_to_label(index), self.state.pseudo)
        sources: dict[Source, tuple[Sequence[Sample | str], int]] = {
            "labeled": (
                inputs.labeled + inputs.val if stage.refit and inputs.held_out else inputs.labeled,
                settings.batch,
            ),
            "unlabeled": (unlabeled, settings.unlabeled_batch),
            "tagged": (inputs.tagged, settings.tagged_batch),
        }
        return {
            source: Stream(samples, batch, (index, number), len(inputs.classes), settings, self.store)
            for number, (source, (samples, batch)) in enumerate(sources.items())
            if source in stage.sources
        }

    def images_to_label(self, index: int) -> list[str]:
        """A random order of the unlabeled images, cut to as many as the stage can use."""
        order = np.random.default_rng([self.settings.seed, index]).permutation(len(self.inputs.unlabeled))
        most = self.budget.steps[index] * self.settings.unlabeled_batch if self.budget.steps else None
        return [self.inputs.unlabeled[place] for place in order[:most]]
