"""What a run shows and records while it trains."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import rich.progress

from fewbox.errors import needs_extra
from fewbox.terminal import console
from fewbox.training import ranks
from fewbox.training.state import Record
from fewbox.training.step import Sums

log = logging.getLogger(__name__)

HISTORY_POINTS = 200  # in a run
LOG_SECONDS = 30  # between lines, where there is no terminal to draw a bar on
RECORDED_ONLY = ("loss/", "lr", "student_images", "teacher_images")


class Progress:
    def __init__(self, bar: rich.progress.Progress, board: Any, seconds: float | None) -> None:
        self.bar, self.board, self.seconds = bar, board, seconds
        self.task = bar.add_task("starting", total=1)
        self.logged = time.monotonic()
        self.first: tuple[float, float] | None = None  # clock and progress, to tell the time left from
        self.point: int | None = None
        self.values: dict[str, float] = {}

    def announce(self, activity: str) -> None:
        self.bar.update(self.task, description=activity)

    def step(self, record: Record, sums: Sums, done: float) -> None:
        """`done` is the share of the run that is over."""
        for name, (total, count) in sums.items():
            before = record.pending.get(name, (0, 0))
            record.pending[name] = before[0] + total, before[1] + count
        if int(done * HISTORY_POINTS) != self.point:
            self.point = int(done * HISTORY_POINTS)
            self.flush(record)

        self.first = self.first or (record.seconds, done)
        pace = (record.seconds - self.first[0]) / max(done - self.first[1], 1e-9)
        left = max(0, self.seconds - record.seconds) if self.seconds else pace * (1 - done)
        shown = [
            f"{name.replace('_', ' ')} {value:.2f}"
            for name, value in self.values.items()
            if not name.startswith(RECORDED_ONLY)
        ]
        line = ", ".join(
            [
                f"{record.stages[-1].name}: step {record.steps}",
                *shown,
                f"{timedelta(seconds=round(left))} left",
            ]
        )
        self.bar.update(self.task, completed=done, description=line)
        if not console.is_terminal and time.monotonic() - self.logged > LOG_SECONDS:
            self.logged = time.monotonic()
            log.info("%s", line)

    def flush(self, record: Record) -> None:
        """Make the steps since the last point of the history a new point."""
        if record.pending:
            self.values = {
                name: total / count if count else 0 for name, (total, count) in record.pending.items()
            }
            point = {"step": record.steps, "seconds": record.seconds, "stage": record.stages[-1].name}
            record.history.append(point | {"values": self.values})
            record.pending = {}
            for name, value in self.values.items() if self.board else ():
                self.board.add_scalar(name, value, record.steps)


@contextmanager
def showing_progress(seconds: float | None, tensorboard: Path | None) -> Iterator[Progress]:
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
        yield Progress(bar, board, seconds)
