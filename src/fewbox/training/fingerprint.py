"""Whether a run that goes on still has the data that it began with."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from fewbox.data.dataset import Sample
from fewbox.data.files import read_json
from fewbox.errors import InputError
from fewbox.outputs import write_text
from fewbox.stored import FORMATS, check_format
from fewbox.training.folder import RunFolder
from fewbox.training.inputs import Inputs, Origin

MOST_NAMED = 50_000  # past this many unlabeled images, a change is noticed but the image is not named
Fingerprint = dict[str, dict[str, str]]  # kind of image, to path, to digest


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


def file_size(path: str) -> int | None:
    with suppress(OSError):
        return os.path.getsize(path)
    return None


def fingerprint(inputs: Inputs) -> Fingerprint:
    def of_samples(samples: Sequence[Sample]) -> dict[str, str]:
        return {
            s.path: digest(file_size(s.path), s.boxes.tolist(), s.labels.tolist(), s.ignored.tolist(), s.tags)
            for s in samples
        }

    many = len(inputs.unlabeled) > MOST_NAMED
    return {
        "classes": {name: str(index) for index, name in enumerate(inputs.classes)},
        "labeled images": of_samples(inputs.to_train_on(refit=True)),
        "validation images": of_samples([] if inputs.held_out else inputs.val),
        "tagged images": of_samples(inputs.tagged),
        "unlabeled images": {} if many else {path: digest(file_size(path)) for path in inputs.unlabeled},
        "unlabeled lists": {f"{len(inputs.unlabeled)} images": digest(inputs.unlabeled)} if many else {},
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
    format: int = FORMATS["images"]


def remember_data(folder: RunFolder, inputs: Inputs) -> None:
    write_text(folder.images, json.dumps(asdict(Remembered(inputs.origin, fingerprint(inputs)))))


def remembered(folder: RunFolder) -> Remembered:
    stored = read_json(folder.images, Remembered, "a run's list of images")
    check_format(stored.format, "images", folder.images)
    return stored


def refuse_changed_data(folder: RunFolder, inputs: Inputs) -> None:
    if lines := changes(remembered(folder).fingerprint, fingerprint(inputs)):
        fix = f"Put it back, or start a new run from this one's model with --init {folder.path}."
        raise InputError("\n".join([f"The data has changed since {folder.path} began:", *lines, fix]))
