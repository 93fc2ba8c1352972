"""The run folder, and who may write to it. Needs no torch."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fewbox.errors import InputError
from fewbox.outputs import refuse_existing, write_text
from fewbox.settings.layers import Layer
from fewbox.training.config import write_config


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.model = self.path / "model.safetensors"
        self.metrics = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.images = self.path / "images.json"
        self.tensorboard = self.path / "tensorboard"
        self.launchers = self.path / ".launchers"
        self.lock = self.path / ".lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system lets go of the lock when the process ends, however it ends."""
        try:
            lock = FileLock(self.lock).acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"Another run is writing to {self.path}. Wait, or choose another --out."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        with lock:
            yield

    @contextmanager
    def claimed(self, given: Layer, overwrite: bool) -> Iterator[None]:
        """Hold the folder for a new run, which can be resumed from this moment on.

        A run that is already there stays until `clear`, and a new one that is refused leaves nothing.
        """
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and a run needs a folder. Choose another --out.")
        if self.config.exists() and not overwrite:
            raise InputError(
                f"{self.path} already exists, with a run. Pass --overwrite, or go on with --resume."
            )
        if not self.path.is_dir() or set(self.path.iterdir()) != {self.lock}:
            refuse_existing(self.path, overwrite)
        is_new, made = not self.config.exists() and not self.checkpoint.exists(), not self.path.exists()
        with self.locked():
            try:
                if is_new:
                    write_config(self.config, given)
                yield
            except InputError:
                if is_new and not self.checkpoint.exists():
                    with suppress(OSError):
                        for file in (self.config, self.images, self.launchers, self.lock):
                            file.unlink(missing_ok=True)
                        if made:
                            self.path.rmdir()
                raise

    def clear(self) -> None:
        """Remove what an earlier run wrote, and nothing else. Its config is left to be replaced."""
        files = [self.checkpoint, self.model, self.metrics, self.report, self.images, self.launchers]
        for file in [*files, *self.tensorboard.glob("events.out.tfevents.*")]:
            file.unlink(missing_ok=True)

    def was_started_by(self, launchers: list[str]) -> bool:
        """torchrun restarts its workers with the same command, which must then go on instead of refusing."""
        noted = self.launchers.read_text("utf-8").splitlines() if self.launchers.is_file() else []
        return any(launcher in noted for launcher in launchers if launcher)

    def note_launchers(self, launchers: list[str]) -> None:
        if any(launchers):
            write_text(self.launchers, "\n".join(launchers))


def launcher() -> str:
    """What identifies the torchrun agent that started this process, if one did."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    return f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"
