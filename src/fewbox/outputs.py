"""Writing outputs whole or not at all, and never over the user's files unasked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fewbox.errors import InputError


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Stop unless `path` is new, an empty folder, or meant to be replaced."""
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not overwrite:
        raise InputError(f"{path} already exists. Choose another path, or pass --overwrite.")


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Give a scratch path to write to, which becomes `path` only if the block finishes."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot write {path}: {cause}. Free some space or choose another path.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
