"""How a budget in steps or in time is shared among the stages."""

import time
from collections.abc import Sequence
from itertools import accumulate, pairwise

from fewbox.errors import InputError
from fewbox.methods.base import Stage
from fewbox.settings import Settings
from fewbox.training import ranks
from fewbox.training.config import parse_duration
from fewbox.training.state import StageRecord


class Budget:
    def __init__(self, settings: Settings, stages: Sequence[Stage], started: float) -> None:
        """`started` is the moment, by `time.monotonic`, at which the run's clock was 0."""
        self.stages, self.started = stages, started
        self.seconds = parse_duration(settings.time) if settings.time else None
        self.reserve = 0.0  # seconds for scoring and the report
        self.steps = (
            share_steps(settings.steps, [stage.share for stage in stages]) if settings.steps else None
        )

    def now(self) -> float:
        """Seconds into the run, the same on all ranks."""
        return ranks.largest(time.monotonic() - self.started)

    def end_of(self, index: int, now: float) -> float:
        """When a stage that begins now is to end. It takes its share of the time that is left."""
        if self.seconds is None:
            return 0
        left = max(0, self.seconds - self.reserve - now)
        return now + left * self.stages[index].share / sum(stage.share for stage in self.stages[index:])

    def settle(self, index: int, steps: int) -> None:
        """A stage is over. If an earlier release gave it another share, the last stage makes up for that."""
        if self.steps:
            self.steps[-1] = max(1, self.steps[-1] + self.steps[index] - steps)
            self.steps[index] = steps

    def stage_progress(self, index: int, record: StageRecord) -> tuple[float, float]:
        """How far a stage has come, from 0 to 1, and how far its next step will take it."""
        if self.steps:
            return record.steps / self.steps[index], 1 / self.steps[index]
        length = max(record.ends - record.began, 1e-3)
        recent = record.step_seconds[-10:] or [0.1]
        return min(1, record.seconds / length), min(1, sum(recent) / len(recent) / length)

    def is_spent(self, index: int, record: StageRecord) -> bool:
        done, advance = self.stage_progress(index, record)
        return record.steps > 0 and done + advance / 2 > 1

    def schedule_progress(self, index: int, record: StageRecord) -> tuple[float, float]:
        """The same for the stages that share one learning rate schedule."""
        starts = (
            [0]
            + [place for place, stage in enumerate(self.stages) if stage.new_schedule]
            + [len(self.stages)]
        )
        first, last = max(s for s in starts if s <= index), min(s for s in starts if s > index)
        return self.within(index, record, first, last)

    def run_progress(self, index: int, record: StageRecord) -> float:
        return self.within(index, record, 0, len(self.stages))[0]

    def within(self, index: int, record: StageRecord, first: int, last: int) -> tuple[float, float]:
        lengths: Sequence[float] = self.steps or [stage.share for stage in self.stages]
        done, advance = self.stage_progress(index, record)
        whole = sum(lengths[first:last])
        return (sum(lengths[first:index]) + done * lengths[index]) / whole, advance * lengths[index] / whole


def share_steps(steps: int, shares: Sequence[float]) -> list[int]:
    """Each stage gets one step, and its share of the rest."""
    if steps < len(shares):
        raise InputError(f"--steps {steps} is too few: this method has {len(shares)} stages.")
    bounds = [round((steps - len(shares)) * total / sum(shares)) for total in accumulate(shares, initial=0.0)]
    return [1 + end - start for start, end in pairwise(bounds)]
