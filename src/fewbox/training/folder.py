"""The run folder, and who may write to it. Needs no torch."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fewbox.errors import InputError
from fewbox.outputs import refuse_existing, write_text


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
        self.launch = self.path / ".launch"
        self.lock = self.path / ".lock"

    def refuse_existing(self, overwrite: bool) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and a run needs a folder. Choose another --out.")
        if self.checkpoint.exists() and not overwrite:
            raise InputError(
                f"{self.path} already holds a run. Go on with --resume, or replace it with --overwrite."
            )
        if not self.path.is_dir() or set(self.path.iterdir()) != {self.lock}:
            refuse_existing(self.path, overwrite)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system lets go of the lock when the process ends, however it ends."""
        try:
            lock = FileLock(self.lock).acquire(blocking=False)
        except Timeout as error:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --out."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        with lock:
            yield

    def clear(self) -> None:
        """Remove what fewbox wrote, and nothing else. The checkpoint goes first: it marks a run as begun."""
        files = [
            self.checkpoint,
            self.model,
            self.metrics,
            self.report,
            self.images,
            self.config,
            self.launch,
        ]
        for file in [*files, *self.tensorboard.glob("events.out.tfevents.*")]:
            file.unlink(missing_ok=True)
        with suppress(OSError):
            self.tensorboard.rmdir()

    def was_started_by(self, launchers: list[str]) -> bool:
        """torchrun restarts its workers with the same command, which must then go on instead of refusing."""
        return self.launch.is_file() and bool(
            set(launchers) & set(self.launch.read_text("utf-8").split("\n")) - {""}
        )

    def note_launchers(self, launchers: list[str]) -> None:
        if any(launchers):
            write_text(self.launch, "\n".join(launchers))


def launcher() -> str:
    """What identifies the torchrun agent that started this process, if one did."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    import psutil

    return f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"
