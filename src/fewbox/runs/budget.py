"""A run's budget, in steps or in seconds."""

import time
from collections.abc import Iterator

from fewbox.config import Settings
from fewbox.core import ranks
from fewbox.runs.record import Record, Stage
from fewbox.training.trainer import Position


class Budget:
    """Shares of the budget become places on one scale, whose unit is a step or a second."""

    def __init__(self, settings: Settings, record: Record, started: float) -> None:
        """`started` is the moment, by `time.monotonic`, at which the run's clock was 0."""
        self.record, self.started, self.in_steps = record, started, bool(settings.steps)
        self.length = settings.steps or settings.seconds or 0
        self.first, self.last = 0.0, self.length  # the places of the shares 0 and 1

    def seconds(self) -> float:
        """Into the run, the same on all ranks."""
        return ranks.largest(time.monotonic() - self.started)

    def place(self) -> float:
        return self.record.steps if self.in_steps else self.seconds()

    def deadline(self, share: float, began: float) -> float:
        """Each phase gets a step, as long as one is left for the last."""
        end = self.first + share * (self.last - self.first)
        return min(max(round(end), began + 1), self.last - (share < 1)) if self.in_steps else end

    def has_passed(self, share: float) -> bool:
        """For work that takes no steps."""
        return not self.in_steps and self.seconds() > self.deadline(share, 0)

    def positions(self, stage: Stage, until: float, fit_began: float, fit_until: float) -> Iterator[Position]:
        """One for each step that a phase has room for. It is part of a fit, which has one schedule."""
        end = self.deadline(until, stage.began)
        fit_length = max(self.deadline(fit_until, stage.began) - fit_began, 1e-3)
        while True:
            place, recent = self.place(), self.record.step_seconds[-10:] or [0.1]
            step = 1 if self.in_steps else sum(recent) / len(recent)
            if place + step / 2 > end and (stage.steps or self.in_steps):
                return
            shares = (place - stage.began) / max(end - stage.began, 1e-3), (place - fit_began) / fit_length
            yield Position(*(min(1, share) for share in (*shares, step / fit_length)))
