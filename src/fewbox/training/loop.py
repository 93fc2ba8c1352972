"""The one training loop. A run is a list of stages, and every stage is trained here."""

import time
from contextlib import closing
from dataclasses import dataclass

import torch

from fewbox.inference.model import Model
from fewbox.methods.base import Stage
from fewbox.settings import Settings
from fewbox.training import ranks
from fewbox.training.budget import Budget
from fewbox.training.contest import blend, judge
from fewbox.training.folder import RunFolder
from fewbox.training.loading import batches_from
from fewbox.training.progress import Progress
from fewbox.training.signals import StopRequest
from fewbox.training.start import first_detector
from fewbox.training.state import StageRecord, State
from fewbox.training.step import Stepper
from fewbox.training.supply import Supply

CHECKPOINT_SECONDS = 60
MOST_FAILURES = 25  # non-finite steps in a row; fp16 needs a few to find its loss scale
DIVERGED = f"{MOST_FAILURES} steps in a row had a non-finite loss or gradient"


@dataclass
class Trainer:
    settings: Settings
    stages: list[Stage]
    supply: Supply
    state: State
    stepper: Stepper
    model: Model  # the teacher
    budget: Budget
    folder: RunFolder | None  # None leaves nothing on disk

    def run(self, progress: Progress, stop: StopRequest) -> str | None:
        """Train from wherever the state is. Gives the cause, if it stopped before the end."""
        record = self.state.record
        for index in range(len(self.stages)):
            stage = self.stages[index] = self.stages[index].given_winner(record.verdict.get("kept"))
            if index == len(record.stages) and not self.begin(index, progress, stop):
                return stop.cause
            if not record.stages[index].finished:
                if cause := self.train(index, progress, stop):
                    return cause
                if stage.blend:
                    blend(stage.blend, self.settings.batch, self.supply.inputs, self.state)
                if stage.contender:
                    judge(stage.contender, self.model, self.supply.inputs, self.state)
                record.stages[index].finished = True
            self.budget.settle(index, record.stages[index].steps)
        return None

    def begin(self, index: int, progress: Progress, stop: StopRequest) -> bool:
        """Label and set the weights as the stage asks. If it is stopped, nothing has changed."""
        stage, state, budget, now = self.stages[index], self.state, self.budget, self.budget.now()
        ends = budget.end_of(index, now)
        allowed = self.supply.store.labelling_share * (ends - now) if budget.seconds else float("inf")
        if stage.labelling:
            progress.announce("labelling")
            pseudo = self.supply.label(
                stage, self.model, lambda share: stop.agreed() or budget.now() > now + share * allowed
            )
            if stop.agreed():
                return False
            state.pseudo = pseudo
        match stage.start:
            case "copy student to teacher":
                state.average.update(1)
            case "start again":
                state.start_from(first_detector(self.settings, self.supply.inputs).state_dict())
            case "take the teacher":
                state.start_from(state.teacher.state_dict())
            case "take the best":
                state.start_from(state.best)
        state.record.stages.append(StageRecord(stage.name, budget.now(), ends))
        return True

    def train(self, index: int, progress: Progress, stop: StopRequest) -> str | None:
        stage, record, budget = self.stages[index], self.state.record, self.budget
        own, saved = record.stages[index], budget.now()
        streams = self.supply.streams(index, stage, self.state.pseudo)
        with closing(
            batches_from(streams, own.steps, self.settings.parts or 1, self.model.hardware)
        ) as batches:
            while not budget.is_spent(index, own):
                started = time.monotonic()
                torch.manual_seed(hash((self.settings.seed, index, own.steps, ranks.index())))
                done, _ = budget.stage_progress(index, own)
                values = self.stepper(stage, next(batches), done, budget.schedule_progress(index, own))

                record.failures = 0 if values else record.failures + 1
                record.count_step(budget.now(), ranks.largest(time.monotonic() - started))
                progress.step(record, values or {}, budget.run_progress(index, own))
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
        if folder := self.folder:
            ranks.on_writer(lambda: self.state.save(folder.checkpoint))
            ranks.on_writer(lambda: self.model.save(folder.model))
