"""Writing outputs whole or not at all, and never over a person's work.

Each output has a hidden record of its files' digests: `.fewbox` in a folder, `.NAME.fewbox` beside a file.
It shows what --overwrite may replace, and what is not data when the output lies in a data folder.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec

from fewbox.core.errors import InputError
from fewbox.core.paths import identity, move

RECORD = ".fewbox"
Content = Literal["labels", "a split", "predictions", "images", "a video", "a report", "a model", "a tree"]


@dataclass(frozen=True)
class Record:
    content: Content
    files: dict[str, str]  # each name, from the record's folder, to its digest
    annotations: str = ""  # their format
    written_in: str = ""  # the folder, so that the paths in its files can follow a move
    format: Literal[1] = 1
    before: str = ""  # the digest that a file which is appended to has until its latest part is in


def read_record(path: str | Path) -> Record | None:
    """None where it is missing, damaged or of a later format: then nothing is known to be fewbox's."""
    try:
        # msgspec's own decoder refuses file names that are not Unicode.
        return msgspec.convert(json.loads(Path(path).read_bytes()), Record)
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, msgspec.ValidationError):
        return None


def digest(path: Path) -> str:
    if path.is_symlink():
        return f"link to {path.readlink()}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Output:
    """A file or a folder that a command writes: `check` it before the work, then fill it in `writing`."""

    path: Path
    content: Content  # only an output of the same content is replaced, so predictions never replace labels
    overwrite: bool = False
    suffixes: tuple[str, ...] = ()  # of a folder's files, which never mix with a person's; none for a file
    annotations: str = ""  # their format
    grows: bool = False  # whether a folder keeps its earlier files
    beside: tuple[str, ...] = ()  # the names of files that are written with a file

    @property
    def folder(self) -> Path:
        return self.path if self.suffixes else self.path.parent

    @property
    def record(self) -> Path:
        return self.folder / (RECORD if self.suffixes else f".{self.path.name}{RECORD}")

    def check(self, inputs: Iterable[str | Path] = ()) -> None:
        """Stop unless it can be written, with no loss of a person's work or of one of `inputs`."""
        if self.path.is_dir() and not self.suffixes:
            raise InputError(f"{self.path} is a folder, and this output is a file. Choose another path.")
        start = self.folder.absolute()
        home = next(each for each in (start, *start.parents) if os.path.lexists(each))
        if not (home.is_dir() and os.access(home, os.W_OK)):
            raise InputError(
                f"Cannot write {self.path}: {home} is not a folder open to writing. Choose another path."
            )
        files = self._in_the_way()
        replaced = {identity(file, follow_links=False) for file in files.values()}
        for path in filter(os.path.exists, inputs if replaced else ()):
            if replaced & {identity(path), identity(path, follow_links=False)}:
                raise InputError(f"{path} is an input, which is never rewritten. Choose another output.")
        self._refuse_loss(files)
        refuse_existing(self.path, self.overwrite)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Give a scratch file or folder, which takes the output's place only if the block finishes."""
        home = self.path if self.path.is_dir() else self.path.parent
        with _write_errors(self.path):
            home.mkdir(parents=True, exist_ok=True)
            with _scratch_folder(home) as scratch:
                yield scratch if self.suffixes else scratch / self.path.name
                files = {name: digest(scratch / name) for name in _names_in(scratch)}
                self._refuse_loss(earlier := self._in_the_way(files))  # a person may have been at work since
                kept = {name: digest(file) for name, file in earlier.items() if self.grows}
                record = Record(self.content, kept | files, self.annotations, os.path.abspath(self.folder))
                (scratch / self.record.name).write_text(json.dumps(asdict(record)), encoding="ascii")
                if not self.folder.exists():
                    move(scratch, self.folder)
                    return
                for name in earlier.keys() - record.files.keys():
                    earlier[name].unlink()
                for name in (self.record.name, *files):
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    move(scratch / name, self.folder / name)

    @contextmanager
    def appending(self) -> Iterator[Callable[[bytes], None]]:
        """Give a function that adds to the file itself. Its record holds wherever the process is killed."""
        with self.writing() as scratch:
            scratch.touch()
        record, content = self._recorded(), hashlib.sha256()
        with _write_errors(self.path), self.path.open("ab") as file, self.record.open("r+b") as note:

            def append(part: bytes) -> None:
                before = content.hexdigest()
                content.update(part)
                latest = replace(record, files={self.path.name: content.hexdigest()}, before=before)
                note.seek(0)  # it never gets shorter
                for each, text in ((note, json.dumps(asdict(latest)).encode()), (file, part)):
                    each.write(text)
                    each.flush()

            yield append

    def _recorded(self) -> Record:
        return read_record(self.record) or Record(self.content, {})

    def _in_the_way(self, new: Iterable[str] = ()) -> dict[str, Path]:
        names, ours = [self.path.name, *self.beside], self._recorded().files
        if self.suffixes:
            names = [
                name for name in _names_in(self.path) if name in ours or name.lower().endswith(self.suffixes)
            ]
        return {name: file for name in (*names, *new) if os.path.lexists(file := self.folder / name)}

    def _refuse_loss(self, files: dict[str, Path]) -> None:
        record = self._recorded()
        for name, file in files.items():
            if name not in record.files:
                cause = "fewbox did not write it, or has no record of that"
            elif not (file.is_symlink() or file.is_file()) or digest(file) not in (
                record.files[name],
                record.before,
            ):
                cause = "it was changed after fewbox wrote it"
            elif record.content != self.content:
                cause = f"it was written as {record.content}, not as {self.content}"
            else:
                continue
            raise InputError(
                f"{file} already exists, and {cause}, so even --overwrite leaves it alone. "
                "Choose another path for the output, or move away what is there."
            )


def _names_in(folder: Path) -> list[str]:
    """The files below `folder`, without those in hidden folders."""
    found: list[str] = []
    for place, folders, names in os.walk(folder):
        folders[:] = (name for name in folders if not name.startswith("."))
        within = Path(place).relative_to(folder)
        found += ((within / name).as_posix() for name in names if not name.startswith("._"))  # macOS's notes
    return sorted(found)


@contextmanager
def _scratch_folder(home: Path) -> Iterator[Path]:
    """Not one of `tempfile`'s: on Windows, files made in those stay private when they are moved out."""
    (folder := home / f".partial-{uuid.uuid4().hex[:8]}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Raise `ulimit -n`" if error.errno == errno.EMFILE else "Free some space or choose another path"
        raise InputError(f"Cannot write {path}: {error.strerror or error}. {fix}.") from error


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
        with _write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            move(scratch, path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
