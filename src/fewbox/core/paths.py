"""What the standard library's functions for paths and files get wrong on Windows."""

import os
import shlex
import subprocess
import time
from collections.abc import Hashable, Iterable
from pathlib import Path

IN_USE = (5, 32)  # Windows' errors for a file that some program has open
WAITS = (0.05, 0.1, 0.2, 0.5, 1, 2, 4)  # seconds


def shared_prefix(files: Iterable[str]) -> str:
    """The folder that holds them all, with its last separator. Files on two drives have none."""
    folders = {file[: file.rfind(os.sep) + 1] for file in files}
    shared, last = min(folders, default=""), max(folders, default="")
    while not last.startswith(shared):
        shared = shared[: shared.rfind(os.sep, 0, -1) + 1]
    return shared


def relative(path: str, start: str | Path) -> str:
    """The way from `start` to an absolute path, or that path itself if it is on another drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return path


def identity(path: str | Path, follow_links: bool = True) -> Hashable:
    """Equal for all names of one file. Some network and cloud drives give every file the number 0."""
    status = os.stat(path, follow_symlinks=follow_links)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(os.path.abspath(path))


def move(source: Path, target: Path) -> None:
    """Rename in one step, over any file there. On Windows, wait for a virus scanner or a reader to let go."""
    for seconds in WAITS:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in IN_USE:
                raise
            time.sleep(seconds)
    source.replace(target)


def quoted(path: Path) -> str:
    """As one word of a command line."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))
