"""YOLO text: one file per image, and a row per box in fractions of the image. Ultralytics' and darknet's."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fewbox.data.conventions import is_layout_folder
from fewbox.data.dataset import Dataset, Sample
from fewbox.data.files import MAX_YAML_BYTES, list_folder, read_bytes, read_lines, read_text, read_yaml
from fewbox.data.formats.listing import BOX, Entry, Listing, enclose
from fewbox.errors import InputError

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
NAME_FILES = ("classes.txt", "_classes.txt", "labels.txt", "_darknet.labels")
MAX_CLASSES = 100_000
MAX_FRACTION = 1.5  # beyond this a coordinate is not "slightly outside", but in pixels
BATCH = 2000  # files parsed in one call


@dataclass(frozen=True)
class Config:
    """What data.yaml, obj.data or a plain list of names says."""

    file: Path
    names: list[str]
    splits: dict[str, list[str]] = field(default_factory=dict)  # to folders of images, or to list files
    base: str = ""  # where those start
    keypoints: bool = False
    drawn: bool = False


def read_config(file: Path) -> Config | None:
    """None if the file names no classes."""
    if file.suffix.lower() not in CONFIG_SUFFIXES:
        return Config(file, read_lines(file))
    if file.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_lines(file))
        content: Any = {key.strip(): value.strip() for key, _, value in pairs}
        listed = file.with_name(content.get("names", "").replace("\\", "/").rpartition("/")[2] or file.name)
        names = read_lines(listed) if listed != file and os.path.isfile(listed) else None
    else:
        content = read_yaml(file)
        names = _names(content.get("names"), file) if isinstance(content, dict) else None
    if names is None:
        return None
    splits = {}
    for key in ("train", "val", "valid", "validation", "test"):
        places = content.get(key) if isinstance(content.get(key), list) else [content.get(key)]
        splits[key] = [each for each in places if isinstance(each, str) and each not in ("", "null", "~")]
    base = content.get("path") if isinstance(content.get("path"), str) else ""
    return Config(file, names, splits, base, "kpt_shape" in content, "drawn_by_model" in content)


def _names(names: object, file: Path) -> list[str] | None:
    if isinstance(names, dict) and all(re.fullmatch(r"[0-9]{1,5}", key) for key in names):
        by_index = {int(key): name for key, name in names.items()}
        names = [by_index.get(at, str(at)) for at in range(max(by_index, default=-1) + 1)]
    if names is None or (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        return names
    raise InputError(f"{file}: `names` must be a list of class names, or map the indices 0, 1, ... to them.")


def find_config(folder: Path, root: Path, plain: bool = True) -> Config | None:
    """The nearest data.yaml or obj.data above `folder`; else, if `plain`, the nearest list of names."""
    files = []
    for above in (folder, *folder.parents):
        files += [above / name for name in list_folder(str(above))[0] if _may_name_classes(above / name)]
        if not (above.parent.is_relative_to(root) or is_layout_folder(above.name)):
            break
    files.sort(key=lambda file: (file.suffix not in CONFIG_SUFFIXES, -len(file.parts), file.stem != "data"))
    configs = (read_config(file) for file in files if plain or file.suffix in CONFIG_SUFFIXES)
    return next(filter(None, configs), None)


def _may_name_classes(file: Path) -> bool:
    if file.suffix in CONFIG_SUFFIXES:  # the settings of other programs are not parsed
        return b"names" in read_bytes(file, MAX_YAML_BYTES, head=True)
    return file.suffix == ".names" or file.name.lower() in NAME_FILES


def read(files: Sequence[str], root: Path, config: Config | None = None) -> Listing:
    """Each folder has its own class names, as two splits may list them in different orders."""
    parts = []
    for folder, group in groupby(files, os.path.dirname):
        parts.append(_read_folder(list(group), config or find_config(Path(folder), root)))
    return Listing.join(parts)


def _read_folder(files: list[str], config: Config | None) -> Listing:
    tables = []
    for start in range(0, len(files), BATCH):
        tables.append(_read_rows(files[start : start + BATCH], config))
        tables[-1]["image"] += start
    boxes, drawn = np.concatenate(tables), bool(config and config.drawn)
    entries = [Entry(file, "", relative=True, drawn=drawn, accepted=not drawn) for file in files]
    if config:
        return Listing(entries, config.names.copy(), boxes, {str(config.file): config.names})
    return Listing(entries, [str(at) for at in range(boxes["label"].max(initial=-1) + 1)], boxes)


def _read_rows(files: list[str], config: Config | None) -> np.ndarray:
    rows = [read_lines(file) for file in files]
    image = np.repeat(np.arange(len(files)), [len(each) for each in rows])
    lines = [line for each in rows for line in each]

    def refuse(wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            at = int(wrong.argmax())
            line = [each.strip() for each in read_text(files[image[at]]).splitlines()].index(lines[at]) + 1
            raise InputError(f"{files[image[at]]}, line {line}: {lines[at][:60]!r} {cause}")

    values = _values(lines, bool(config and config.keypoints))
    label, centre, size, score = values[:, 0], values[:, 1:3], values[:, 3:5], values[:, 5]
    is_row = np.isfinite(values[:, :5]).all(1) & (label >= 0) & (label == label.round())
    refuse(~is_row, "is not a row of numbers. Write: class index, centre x, centre y, width, height.")
    in_pixels = abs(values[:, 1:5]).max(1) > MAX_FRACTION
    refuse(in_pixels, "seems to be in pixels. Divide by the image's width and height, to get 0 to 1.")
    count, source = (len(config.names), config.file) if config else (MAX_CLASSES, "the limit")
    refuse(label >= count, f"has a class index past the {count} classes of {source}. Indices start at 0.")
    table = np.zeros(len(lines), BOX)
    table["image"], table["label"], table["area"] = image, label, math.nan
    table["corners"] = np.hstack([centre - size / 2, centre + size / 2])
    table["score"] = np.where((score >= 0) & (score <= 1), score, math.nan)  # else it is a track's id
    return table


def _values(lines: list[str], keypoints: bool) -> np.ndarray:
    """(N, 6) class, centre x, centre y, width, height and score. NaN for what a row lacks."""
    with suppress(ValueError):  # plain rows, the usual case, are parsed all at once
        plain = np.loadtxt(lines, ndmin=2, comments=None) if lines else np.zeros((0, 5))
        if plain.shape == (len(lines), 5):
            return np.pad(plain, ((0, 0), (0, 1)), constant_values=math.nan)
    return np.array([_row(line, keypoints) for line in lines])


def _row(line: str, keypoints: bool) -> list[float]:
    fields = re.split(r"[\s;]+", line.strip(";"))
    if len(fields) < 5 or "." in line:  # commas part the fields, unless they are the decimal marks
        fields = re.split(r"[\s;,]+", line.strip(";,"))
    try:
        label, *numbers = (float(each.rstrip(",").replace(",", ".")) for each in fields)
    except ValueError:
        return [math.nan] * 6
    if len(numbers) < 4 or not all(map(math.isfinite, numbers)):
        return [math.nan] * 6
    score = numbers[-1] if len(numbers) % 2 and not keypoints else math.nan
    if len(numbers) <= 5 or keypoints:
        return [label, *numbers[:4], score]
    left, top, right, bottom = enclose(list(zip(numbers[::2], numbers[1::2], strict=False)))
    return [label, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, score]


def write(dataset: Dataset, names: Sequence[str], out: Path) -> Iterator[tuple[str, bytes | Path]]:
    """Ultralytics' layout, with links to the images. `names` have no suffix."""
    config = {"train": "images", "val": "images", "names": list(dataset.classes)}
    drawn = {"drawn_by_model": True} if any(each.scores is not None for each in dataset.samples) else {}
    note = "# Before training with Ultralytics, point `val` at images that are not in `train`.\n"
    yield "data.yaml", (note + yaml.safe_dump(config | drawn, allow_unicode=True, sort_keys=False)).encode()
    for name, sample in zip(names, dataset.samples, strict=True):
        if os.path.isabs(sample.path) and os.path.isfile(sample.path):
            yield f"images/{name}{Path(sample.path).suffix}", Path(sample.path)
        # An empty file would say that someone looked and found nothing.
        if len(sample.boxes) or (sample.is_annotated and sample.scores is None):
            yield f"labels/{name}.txt", _text(sample).encode()


def _text(sample: Sample) -> str:
    corners = (sample.boxes / ([max(1, sample.width), max(1, sample.height)] * 2)).clip(0, 1)
    columns = [(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
    rows = np.column_stack(columns if sample.scores is None else [*columns, sample.scores]).tolist()
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in row)}\n"
        for label, row in zip(sample.labels.tolist(), rows, strict=True)
    )
