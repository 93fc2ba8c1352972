"""Predicting on many images: shared among the ranks, and noted on disk so that a stop loses nothing.

The journal is a hidden file beside the output. Its first line describes the command, and each other line
holds what was detected in one image. The same command takes those from it, and removes it at the end.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from fewbox.core import ranks
from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.video import split_frame
from fewbox.predictors.base import Predictor, Result, as_sample

SHARED_IMAGES = 64  # for each rank, between two exchanges of results


def stamp(path: str | Path) -> list[int]:
    """What changes when a file does. A frame has that of its video."""
    try:
        status = os.stat(frame[0] if (frame := split_frame(str(path))) else path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def detect_shared(
    predictor: Predictor, paths: Sequence[str], threshold: float, stops: Callable[[], bool]
) -> Iterator[Result]:
    """Every rank gets the result of each path in order, until all agree that it `stops`."""

    def detect(own: Sequence[str]) -> Iterator[Result]:
        return predictor.detect(map(as_sample, own), threshold)

    step = SHARED_IMAGES * ranks.count()
    chunks = (paths[start : start + step] for start in range(0, len(paths), step))
    shared = (ranks.map_shared(lambda own: list(detect(own)), chunk) for chunk in chunks)
    for results in shared if ranks.count() > 1 else ([each] for each in detect(paths)):
        yield from results
        if stops():
            return


class Journal:
    file: BinaryIO  # while it is open

    def __init__(self, out: Path, command: dict[str, Any]) -> None:
        """`command` holds all that decides the outputs."""
        self.out, self.path = out, out.absolute().with_name(f".{out.resolve().name}.journal")
        self.header = json.dumps(command, default=str).encode() + b"\n"
        self.places: dict[str, int] = {}  # of the lines of the images that were done earlier

    def is_begun(self) -> bool:
        """Whether the same command was stopped."""
        with suppress(OSError), self.path.open("rb") as file:
            return file.readline() == self.header
        return False

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = self.path.with_suffix(".lock")
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"Another command is writing {self.out}. Wait, or choose another --out."
            ) from error
        try:
            with held:
                if not self.is_begun():
                    self.path.write_bytes(self.header)
                with self.path.open("r+b") as self.file:
                    self.find_places()
                    yield
        finally:
            with suppress(OSError):
                lock.unlink()

    def find_places(self) -> None:
        """An image that has changed is done again. So is the one whose line a kill cut short."""
        end = len(self.file.readline())
        with suppress(ValueError):
            while (line := self.file.readline()).endswith(b"\n"):
                path, earlier, *_ = json.loads(line)
                if earlier == stamp(path):
                    self.places[path] = end
                end += len(line)
        self.file.truncate(end)

    def complete(
        self, paths: Sequence[str], classes: tuple[str, ...], fresh: Iterator[Result]
    ) -> Iterator[tuple[str, Result]]:
        """Each path with its earlier result, or else with the next `fresh` one while those last."""
        for path in paths:
            if path in self.places:
                self.file.seek(self.places[path])
                _, _, size, boxes, scores, labels = json.loads(self.file.readline())
                columns = np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int)
                yield path, Detections(*columns, classes, tuple(size))
            elif (result := next(fresh, None)) is not None:
                if isinstance(result, Detections):
                    self.add(path, result)
                yield path, result
        next(fresh, None)  # so that it ends, with this rank's last word to the others

    def add(self, path: str, found: Detections) -> None:
        columns = (each.tolist() for each in (found.boxes, found.scores, found.labels))
        self.file.seek(0, os.SEEK_END)
        self.file.write(
            json.dumps([path, stamp(path), list(map(int, found.size)), *columns]).encode() + b"\n"
        )
        self.file.flush()
