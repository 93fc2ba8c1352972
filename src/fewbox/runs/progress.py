"""What a run shows and records while it trains."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import rich.progress

from fewbox.core import ranks
from fewbox.core.errors import needs_extra
from fewbox.core.terminal import console
from fewbox.runs.budget import Budget
from fewbox.runs.record import Callback, Update
from fewbox.training.trainer import Sums

log = logging.getLogger(__name__)

HISTORY_POINTS = 200  # in a run
LOG_SECONDS = 30  # between lines, where there is no terminal to draw a bar on
RECORDED_ONLY = ("loss/", "lr", "student_images", "teacher_images", "held_out_mAP")


class Progress:
    def __init__(
        self, bar: rich.progress.Progress, board: Any, budget: Budget, callback: Callback | None
    ) -> None:
        self.bar, self.board, self.budget, self.record = bar, board, budget, budget.record
        self.callback, self.done = callback if ranks.is_writer() else None, 0.0
        self.task = bar.add_task("starting", total=1)
        self.logged = time.monotonic()
        self.point: int | None = None
        self.values: dict[str, float] = {}

    def announce(self, activity: str) -> None:
        self.bar.update(self.task, description=activity)

    def step(self, sums: Sums) -> None:
        record, budget = self.record, self.budget
        for name, (total, count) in sums.items():
            before = record.pending.get(name, (0, 0))
            record.pending[name] = before[0] + total, before[1] + count
        self.done = done = (record.steps if budget.in_steps else record.seconds) / max(budget.last, 1)
        if int(done * HISTORY_POINTS) != self.point:
            self.point = int(done * HISTORY_POINTS)
            self.flush()

        left = max(0, 1 - done) * budget.last * (fmean(record.step_seconds) if budget.in_steps else 1)
        shown = (
            f"{k.replace('_', ' ')} {v:.2f}"
            for k, v in self.values.items()
            if not k.startswith(RECORDED_ONLY)
        )
        line = ", ".join(
            [
                f"{list(record.stages)[-1]}: step {record.steps}",
                *shown,
                f"{timedelta(seconds=round(left))} left",
            ]
        )
        self.bar.update(self.task, completed=done, description=line)
        if not console.is_terminal and time.monotonic() - self.logged > LOG_SECONDS:
            self.logged = time.monotonic()
            log.info("%s", line)

    def flush(self) -> None:
        """Make the steps since the last point of the history a new point."""
        if (record := self.record).pending:
            self.values = {
                name: total / count if count else 0 for name, (total, count) in record.pending.items()
            }
            point = {"step": record.steps, "seconds": record.seconds, "stage": list(record.stages)[-1]}
            record.history.append(point | {"values": self.values})
            record.pending = {}
            for name, value in self.values.items() if self.board else ():
                self.board.add_scalar(name, value, record.steps)
            self.tell()

    def scored(self, name: str, scores: dict[str, Any]) -> None:
        log.info("On held-out images, %s: %.1f mAP.", name, 100 * scores["AP"])
        self.tell(scores)

    def tell(self, scores: dict[str, Any] | None = None) -> None:
        """Call the user's callback, perhaps with scores on the held-out images."""
        if self.callback:
            record, stage = self.record, next(reversed(self.record.stages), "")
            values = dict(self.values)
            self.callback(Update(stage, record.steps, record.seconds, min(self.done, 1), values, scores))


@contextmanager
def showing_progress(
    budget: Budget, tensorboard: Path | None, callback: Callback | None
) -> Iterator[Progress]:
    columns = rich.progress.BarColumn(20), rich.progress.TextColumn("{task.description}", markup=False)
    silent = not (console.is_terminal and ranks.is_writer())
    with ExitStack() as stack:
        bar = stack.enter_context(
            rich.progress.Progress(*columns, console=console, transient=True, disable=silent)
        )
        board = None
        if tensorboard and ranks.is_writer():
            with needs_extra("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            board = stack.enter_context(SummaryWriter(tensorboard))
        yield Progress(bar, board, budget, callback)
