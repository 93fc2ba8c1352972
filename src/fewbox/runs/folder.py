"""The run folder, and who may write to it. Needs no torch."""

import os
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fewbox.config.layers import Layer
from fewbox.core.errors import InputError
from fewbox.core.outputs import write_text
from fewbox.core.paths import identity, move
from fewbox.datasets.files import MAX_YAML_BYTES, read_bytes
from fewbox.runs.config_file import write_config

# How each file of a run begins. One that does not is somebody's own.
SIGNATURES = {
    "model.safetensors": rb'.{8}\{"__metadata__":\{"fewbox\.model"',
    "checkpoint.safetensors": rb'.{8}\{"__metadata__":\{"fewbox\.checkpoint"',
    "images.json": rb'\{"origin": \{"trained_on"',
    "metrics.json": rb'\{\s*"format": \d+,\s*"method"',
    "report.html": rb"\s*<!doctype html>.*\xc2\xb7 fewbox</title>",
    "config.yaml": rb"format: \d+\r?\n",
}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model, self.checkpoint, self.images, self.metrics, self.report, self.config = (
            self.path / name for name in SIGNATURES
        )
        self.tensorboard = self.path / "tensorboard"
        self.steps = self.path / ".steps"  # the results of a recipe's finished steps, until the run ends
        self.request = self.path / ".request.yaml"  # of a new run, until it takes the folder over
        self.launchers = self.path / ".launchers"
        self.lock = self.path / ".lock"

    @property
    def control(self) -> "RunFolder":
        return RunFolder(self.path / "control")

    def files(self) -> list[Path]:
        return [self.path / name for name in SIGNATURES if os.path.lexists(self.path / name)]

    def step_file(self, name: str) -> Path:
        return self.steps / (re.sub(r"[^\w.]+", "-", name) + ".safetensors")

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

    def refuse(self, inputs: Iterable[str | Path], overwrite: bool) -> None:
        """Stop unless a new run here would replace nothing but an earlier run, and that on request."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, and a run needs a folder. Choose another --out.")
        for file in (files := self.files()):
            # Without the others, a config may be a person's copy, and a report that of `eval`.
            if not is_ours(file) or {*files} <= {self.config, self.report}:
                raise InputError(f"{file} is not part of a run, and would be replaced. Choose another --out.")
            if any(os.path.exists(each) and identity(file) == identity(each) for each in inputs):
                raise InputError(
                    f"{file} is an input of this run, and would be replaced. Choose another --out."
                )
        if not overwrite and self.path.is_dir() and set(self.path.iterdir()) - {self.lock}:
            way_on = ", or go on with --resume" if files or self.request.exists() else ""
            raise InputError(f"{self.path} already exists. Pass --overwrite, choose another --out{way_on}.")

    @contextmanager
    def claimed(self, given: Layer) -> Iterator[None]:
        """Hold the folder for a new run, which `--resume` means from this moment on.

        A run that is already there stays until `take_over`, and a new one that is refused leaves nothing.
        """
        made = not self.path.exists()
        with ExitStack() as once_unlocked, self.locked():  # Windows will not delete a lock that is held
            try:
                write_config(self.request, given)
                yield
            except InputError:
                if self.request.exists() or not self.config.exists():
                    for file in (self.request, self.launchers):
                        file.unlink(missing_ok=True)
                    once_unlocked.callback(self.give_up, made)
                raise

    def give_up(self, made: bool) -> None:
        """Remove the lock and, if they were made for this run and are empty, the folders."""
        for remove in (self.lock.unlink, self.steps.rmdir, self.path.rmdir) if made else (self.lock.unlink,):
            with suppress(OSError):
                remove()

    def take_over(self, first_step: Path) -> None:
        """Remove what an earlier run wrote. Its model stays until a new one replaces it."""
        if self.request.exists():
            old = {self.checkpoint, self.metrics, self.report, *self.step_files()}
            old |= {*self.tensorboard.glob("events.out.tfevents.*")}
            configs = (
                read_bytes(each, MAX_YAML_BYTES) for each in (self.config, self.request) if each.exists()
            )
            if any(re.search(rb"(?m)^control: true", text) for text in configs):  # or it is a run of its own
                old |= {
                    self.control.request,
                    *self.control.step_files(),
                    *filter(is_ours, self.control.files()),
                }
            for file in old - {first_step}:
                with suppress(FileNotFoundError, NotADirectoryError):
                    file.unlink()
            move(self.request, self.config)

    def step_files(self) -> list[Path]:
        return list(self.steps.glob("*.safetensors"))

    def forget_steps(self) -> None:
        for file in self.step_files():
            file.unlink()
        with suppress(OSError):
            self.steps.rmdir()

    def was_started_by(self, launchers: list[str]) -> bool:
        """torchrun restarts its workers with the same command, which must then go on instead of refusing."""
        noted = self.launchers.read_text("utf-8").splitlines() if self.launchers.is_file() else []
        return any(launcher in noted for launcher in launchers if launcher)

    def note_launchers(self, launchers: list[str]) -> None:
        if any(launchers):
            write_text(self.launchers, "\n".join(launchers))


def is_ours(file: Path) -> bool:
    return file.is_file() and bool(
        re.match(SIGNATURES[file.name], read_bytes(file, 2000, head=True), re.DOTALL)
    )


def launcher() -> str:
    """What identifies the torchrun agent that started this process, if one did."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    return f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"
