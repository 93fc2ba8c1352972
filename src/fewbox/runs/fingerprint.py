"""Whether a run that goes on still has the data that it began with."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

import msgspec

from fewbox.core.errors import InputError
from fewbox.core.outputs import write_text
from fewbox.core.stored import FORMATS, check_format
from fewbox.datasets.dataset import Sample
from fewbox.datasets.files import read_text
from fewbox.datasets.moved import followed
from fewbox.datasets.training_data import Origin, TrainingData
from fewbox.runs.folder import RunFolder

MOST_NAMED = 50_000  # past this many unlabeled images, a change is noticed but the image is not named
Fingerprint = dict[str, dict[str, str]]  # kind of image, to path, to digest


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


def file_size(path: str) -> int | None:
    with suppress(OSError):
        return os.path.getsize(path)
    return None


def fingerprint(data: TrainingData) -> Fingerprint:
    def of_samples(samples: Sequence[Sample]) -> dict[str, str]:
        return {
            s.path: digest(file_size(s.path), s.boxes.tolist(), s.labels.tolist(), s.ignored.tolist(), s.tags)
            for s in samples
        }

    many = len(data.unlabeled) > MOST_NAMED
    return {
        "classes": {name: str(index) for index, name in enumerate(data.classes)},
        "labeled images": of_samples(data.to_train_on(refit=True)),
        "validation images": of_samples([] if data.held_out else data.val),
        "tagged images": of_samples(data.tagged),
        "unlabeled images": {} if many else {path: digest(file_size(path)) for path in data.unlabeled},
        "unlabeled lists": {f"{len(data.unlabeled)} images": digest(*map(os.path.basename, data.unlabeled))}
        if many
        else {},
    }


def changes(before: Fingerprint, now: Fingerprint) -> list[str]:
    lines = []
    for kind, new in now.items():
        old = before.get(kind, {})
        edited = {name for name in old.keys() & new.keys() if old[name] != new[name]}
        for verb, names in (("added", new.keys() - old), ("removed", old.keys() - new), ("changed", edited)):
            if names:
                lines.append(f"  {kind}: {len(names)} {verb}, such as {min(names)}")
    return lines


@dataclass(frozen=True)
class Remembered:
    """The content of images.json."""

    origin: Origin  # the model of --init may be gone by the time of a resume
    fingerprint: Fingerprint
    written_in: str = ""  # the run folder, which may have been moved together with the data
    format: int = FORMATS["images"]


def remember_data(folder: RunFolder, data: TrainingData) -> None:
    write_text(
        folder.images,
        json.dumps(asdict(Remembered(data.origin, fingerprint(data), os.path.abspath(folder.path)))),
    )


def remembered(folder: RunFolder) -> Remembered:
    try:  # msgspec's own decoder refuses file names that are not Unicode
        stored = msgspec.convert(json.loads(read_text(folder.images)), Remembered)
    except ValueError as error:
        raise InputError(f"{folder.images} is damaged. Start a new run with --init {folder.path}.") from error
    check_format(stored.format, "images", folder.images)
    return stored


def refuse_changed_data(folder: RunFolder, data: TrainingData) -> None:
    stored, now = remembered(folder), fingerprint(data)
    before = {
        kind: {followed(name, stored.written_in, folder.path): value for name, value in own.items()}
        for kind, own in stored.fingerprint.items()
    }
    if stored.format == 1:  # it left out other images as leaks, so only those on both sides can be compared
        for kind in now.keys() - {"classes"}:
            shared = before[kind].keys() & now[kind].keys() if kind != "unlabeled lists" else ()
            before[kind], now[kind] = ({name: side[kind][name] for name in shared} for side in (before, now))
    if lines := changes(before, now):
        fix = f"Put it back, or start a new run from this one's model with --init {folder.path}."
        raise InputError("\n".join([f"The data has changed since {folder.path} began:", *lines, fix]))
