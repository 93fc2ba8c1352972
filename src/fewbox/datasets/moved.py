"""Following the absolute paths in fewbox's own files, when a project was moved or renamed as a whole."""

import os
from collections.abc import Callable
from pathlib import Path

from fewbox.core.outputs import RECORD, read_record
from fewbox.datasets.video import FRAME_MARK


def followed(path: str, then: str, now: str | Path) -> str:
    """Where a path leads now that the folder `then` is `now`, if the two were moved together."""
    if Path(path).anchor != Path(then).anchor or os.path.lexists(path.partition(FRAME_MARK)[0]):
        return path
    moved = os.path.abspath(os.path.join(now, os.path.relpath(path, then)))
    return moved if os.path.lexists(moved.partition(FRAME_MARK)[0]) else path


def follower(folder: str) -> Callable[[str], str]:
    """The same for the paths in a folder's files. Only an output folder is known to have moved."""
    record = read_record(os.path.join(folder, RECORD))
    if not record or record.written_in in ("", folder):
        return str
    return lambda path: followed(path, record.written_in, folder)
