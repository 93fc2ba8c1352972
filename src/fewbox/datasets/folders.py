"""Listing the files in a user's folders, without what operating systems and fewbox itself leave there."""

import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from fewbox.core.errors import InputError
from fewbox.core.outputs import RECORD, Record, digest, read_record
from fewbox.datasets.files import is_image

log = logging.getLogger(__name__)

JUNK = {"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
RUN_WEIGHTS = {"model.safetensors", "checkpoint.safetensors"}
RUN_FILES = {"config.yaml", "metrics.json", "report.html", "images.json", "control", "tensorboard"}
LABEL_SUFFIXES = (".json", ".xml", ".txt", ".csv")
ANNOTATIONS = ("labels", "a split", "predictions")  # the contents of outputs, the most trusted first


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """The names of the files and of the folders in `folder`, but for folders of images that fewbox wrote."""
    files, folders, _ = _scan(folder)
    records = {name: read_record(os.path.join(folder, name, RECORD)) for name in folders}
    return files, [name for name, each in records.items() if not (each and any(map(is_image, each.files)))]


def _scan(folder: str) -> tuple[list[str], list[str], list[str]]:
    """The names of the files, of the folders, and of the records of outputs."""
    files: list[str] = []
    folders: list[str] = []
    records: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if not name.startswith(".") and name not in JUNK:
                    # Following a million links to images, to learn that they are files, would take long.
                    is_file = (entry.is_symlink() and is_image(name)) or not entry.is_dir()
                    (files if is_file else folders).append(name)
                elif name.endswith(RECORD):
                    records.append(name)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or folder}: {error.strerror}. Repair or remove it."
        ) from error
    if "config.yaml" in files and not RUN_WEIGHTS.isdisjoint(files):
        files, folders = ([name for name in names if name not in RUN_FILES] for names in (files, folders))
    return sorted(files), sorted(folders), sorted(records)


def walk(root: str | Path) -> Iterator[str]:
    """The absolute path of every file below `root`, in a stable order.

    Images that fewbox wrote are left out, unless `root` is their own folder. Annotations that it wrote come
    last, and only where there are none that are more trusted, such as a person's. Predictions among a
    person's images are not their labels.
    """
    root = os.path.abspath(root)
    outputs: dict[str, Record] = {}  # by the path of the file or folder
    owners: dict[str, str] = {}  # each of their files, to that path
    others: list[str] = []  # the files that are no images
    has_images = False
    for folder, files, records in _descend(root):
        prefix = os.path.join(folder, "")
        for name in records:
            if record := read_record(prefix + name):
                output = folder if name == RECORD else prefix + name[1:].removesuffix(RECORD)
                if name == RECORD or _is_unchanged(Path(output), record):
                    outputs[output] = record
                    owners |= {os.path.normpath(prefix + file): output for file in record.files}
        for name in files:
            if not is_image(name):
                others.append(prefix + name)
            elif not owners or owners.get(prefix + name, root) == root:
                has_images = True
                yield prefix + name
    passed = _less_trusted(others, outputs, owners)
    if has_images:
        passed |= {path for path, each in outputs.items() if each.content == "predictions" and path != root}
    for path in sorted(passed):
        _log_skipped(path)
    yield from (file for file in others if owners.get(file) not in passed)


def _descend(root: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each folder once, with the names of its files and of its records."""
    seen = set()
    pending: list[tuple[str, tuple[str, ...]]] = [(root, ())]
    while pending:
        folder, above = pending.pop()
        real = os.path.realpath(folder)
        if any(Path(ancestor).is_relative_to(real) for ancestor in above):
            raise InputError(f"{folder} makes a loop of symbolic links: it leads to {real}. Remove the link.")
        if real not in seen:
            seen.add(real)
            files, folders, records = _scan(folder)
            yield folder, files, records
            pending += [(os.path.join(folder, name), (*above, real)) for name in reversed(folders)]


def _is_unchanged(file: Path, record: Record) -> bool:
    """Annotations that a person has edited, or saved in their place, are theirs."""
    return record.content in ANNOTATIONS and file.is_file() and digest(file) == record.files.get(file.name)


def _less_trusted(files: list[str], outputs: dict[str, Record], owners: dict[str, str]) -> set[str]:
    """The outputs that better annotations outrank. Label files added to an output's folder join `owners`."""
    from fewbox.datasets.layout import format_of  # which lists folders itself

    ranks = {path: ANNOTATIONS.index(each.content) for path, each in outputs.items() if each.annotations}
    best = min(ranks.values(), default=0)
    labels = False  # whether a person's were seen
    for file in files if ranks else ():
        folder = next((path for path in ranks if file.startswith(os.path.join(path, ""))), None)
        if file not in owners and file.lower().endswith(LABEL_SUFFIXES) and (folder or not labels):
            format = format_of(file)
            if folder and format in (outputs[folder].annotations, None):
                owners[file] = folder
            elif format:
                labels = True
    return {path for path, rank in ranks.items() if labels or rank > best}


@cache
def _log_skipped(output: str) -> None:
    log.info("Passing over %s, which fewbox wrote. To read it, give its own path.", output)
