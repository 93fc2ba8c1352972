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

import msgspec
import numpy as np
import yaml

from fewbox.core.errors import InputError
from fewbox.datasets.conventions import is_layout_folder
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.files import MAX_YAML_BYTES, read_bytes, read_json, read_lines, read_text, read_yaml
from fewbox.datasets.folders import list_folder
from fewbox.datasets.formats.listing import BOX, MAX_FRACTION, Entry, Listing
from fewbox.datasets.formats.shapes import enclose
from fewbox.datasets.formats.unread import WAY_OUT, refuse_by_name

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
NAME_FILES = ("classes.txt", "_classes.txt", "labels.txt", "_darknet.labels")
MAX_CLASSES = 100_000
BATCH = 2000  # files parsed in one call
# Beside data.yaml, as Ultralytics takes no sixth column and CVAT no other key: file to row to score.
SCORES = "drawn_by_model.json"


@dataclass(frozen=True)
class Config:
    """What data.yaml, obj.data or a plain list of names says."""

    file: Path
    names: list[str]
    splits: dict[str, list[str]] = field(default_factory=dict)  # to folders of images, or to list files
    base: str = ""  # where those start
    keypoints: bool | None = None  # whether long rows are poses; None if the file does not say
    predicted: bool = False  # all rows with a sixth column are a model's
    scores: dict[str, dict[str, float]] = field(default_factory=dict)  # by the label file's absolute path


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
    keypoints = "kpt_shape" in content or (False if content.get("task") in ("segment", "obb") else None)
    beside = file.with_name(SCORES)
    scores = read_json(beside, dict[str, dict[str, float]], "a table of scores") if beside.exists() else {}
    scores = {str(file.parent / name): rows for name, rows in scores.items()}
    return Config(file, names, splits, base, keypoints, "drawn_by_model" in content, scores)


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


def read(files: Sequence[str], root: Path | None = None, config: Config | None = None) -> Listing:
    """Each folder has its own class names, as two splits may list them in different orders."""
    parts = []
    for folder, group in groupby(files, os.path.dirname):
        parts.append(_read_folder(list(group), config or find_config(Path(folder), root or Path(folder))))
    return Listing.join(parts)


def _read_folder(files: list[str], config: Config | None) -> Listing:
    batches = np.array_split(np.arange(len(files)), math.ceil(len(files) / BATCH))
    boxes = np.concatenate([_read_rows(files, batch, config) for batch in batches])
    drawn = bool(config and config.predicted)
    marked, score = drawn or bool(config and config.scores), boxes["score"]
    is_score = (score >= 0) & (score <= 1) & (marked or (score % 1 > 0).any())  # whole numbers are track ids
    score[~is_score] = math.nan
    entries = [Entry(file, "", normalized=True, predicted=drawn, accepted=not marked) for file in files]
    if config:
        return Listing(entries, config.names.copy(), boxes, {str(config.file): config.names})
    return Listing(entries, [str(at) for at in range(boxes["label"].max(initial=-1) + 1)], boxes)


def _read_rows(files: list[str], batch: np.ndarray, config: Config | None) -> np.ndarray:
    """The rows of BOX in the files that `batch` indexes."""
    rows = [read_lines(files[at]) for at in batch]
    image = np.repeat(batch, [len(each) for each in rows])
    lines = [line for each in rows for line in each]

    def refuse(wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            at = int(wrong.argmax())
            line = [each.strip() for each in read_text(files[image[at]]).splitlines()].index(lines[at]) + 1
            refuse_by_name(files[image[at]])
            raise InputError(f"{files[image[at]]}, line {line}: {lines[at][:60]!r} {cause}")

    values, like_poses = _values(lines, config.keypoints if config else None)
    refuse(
        like_poses,
        "seems to be a box with key points, but could be a polygon. "
        "Say which in a data.yaml: give `kpt_shape`, such as [17, 2], or `task: segment`.",
    )
    label, centre, size, score = values[:, 0], values[:, 1:3], values[:, 3:5], values[:, 5]
    is_row = np.isfinite(values[:, :5]).all(1) & (label >= 0) & (label == label.round())
    refuse(~is_row, "is not a row of numbers. Write: class index, centre x, centre y, width, height.")
    in_pixels = abs(values[:, 1:5]).max(1) > MAX_FRACTION
    refuse(
        in_pixels,
        "is not YOLO, which has a class index, then centre x, centre y, width and height from 0 to 1. "
        f"These seem to be pixels. {WAY_OUT}",
    )
    count, source = (len(config.names), config.file) if config else (MAX_CLASSES, "the limit")
    refuse(label >= count, f"has a class index past the {count} classes of {source}. Indices start at 0.")
    table = np.zeros(len(lines), BOX)
    table["image"], table["label"], table["area"] = image, label, math.nan
    table["corners"] = np.hstack([centre - size / 2, centre + size / 2])
    table["score"] = score
    if config and config.scores:  # a row that a person has changed is theirs
        known = (config.scores.get(files[at], {}) for at in image)
        table["score"] = [each.get(line, math.nan) for each, line in zip(known, lines, strict=True)]
    return table


def _values(lines: list[str], keypoints: bool | None) -> tuple[np.ndarray, np.ndarray]:
    """(N, 6) class, centre x, centre y, width, height and score, with NaN for what a row lacks.

    Also (N,), which marks the rows that cannot be told from polygons.
    """
    unclear = np.zeros(len(lines), bool)
    with suppress(ValueError):  # plain rows, the usual case, are parsed all at once
        plain = np.loadtxt(lines, ndmin=2, comments=None) if lines else np.zeros((0, 5))
        if plain.shape == (len(lines), 5):
            return np.pad(plain, ((0, 0), (0, 1)), constant_values=math.nan), unclear
    rows = list(map(_numbers, lines))
    long = np.array([len(row) > 6 for row in rows])
    if keypoints is None and len({len(row) for row in rows if len(row) > 6}) == 1:  # polygons rarely agree
        table = np.array([row for row in rows if len(row) > 6])
        extra = table[:, 5:]
        if extra.shape[1] == 2 and not (extra[:, 1] % 1).any():  # a tracker's score and id
            rows = [row[:6] for row in rows]
        elif extra.shape[1] % 3 < 2 < extra.shape[1] and np.isin(extra[:, 2::3], (0, 1, 2)).all():
            keypoints = True  # every third number is a visibility
        else:
            unclear = long & _resemble_poses(table)
    return np.array([_box(row, bool(keypoints)) for row in rows]), unclear


def _resemble_poses(rows: np.ndarray) -> bool:
    """Whether, in (N, 7 or more) rows, the later points lie in the box that the first four numbers give."""
    points = rows[:, 3 : rows.shape[1] - 1 + rows.shape[1] % 2].reshape(len(rows), -1, 2)
    inside = (abs(points - rows[:, None, 1:3]) <= rows[:, None, 3:5] / 2 + 0.01).all(2) | ~points.any(2)
    # So do those of a small polygon. But its second point is no size, and lies among the others.
    many_alike = len(rows) >= 10 and points.shape[1] > 3  # and are no rotated boxes
    return inside[:, 1:].mean() > 0.9 and (inside[:, 0].mean() < 0.5 or many_alike)


def _numbers(line: str) -> list[float]:
    fields = re.split(r"[\s;]+", line.strip(";"))
    if len(fields) < 5 or "." in line:  # commas part the fields, unless they are the decimal marks
        fields = re.split(r"[\s;,]+", line.strip(";,"))
    with suppress(ValueError):
        numbers = [float(each.rstrip(",").replace(",", ".")) for each in fields]
        if len(numbers) >= 5 and all(map(math.isfinite, numbers)):
            return numbers
    return [math.nan] * 5


def _box(row: list[float], keypoints: bool) -> list[float]:
    label, *numbers = row
    score = numbers[-1] if len(numbers) % 2 and not keypoints else math.nan
    if len(numbers) <= 5 or keypoints:
        return [label, *numbers[:4], score]
    left, top, right, bottom = enclose(list(zip(numbers[::2], numbers[1::2], strict=False)))
    return [label, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, score]


def write(dataset: Dataset, names: Sequence[str], out: Path) -> Iterator[tuple[str, bytes | Path]]:
    """Ultralytics' layout, with links to the images. `names` have no suffix."""
    by_model = any(each.scores is not None for each in dataset.samples)
    # Ultralytics needs a `val` to train, and CVAT imports an image once for each split that has it.
    config = {"train": "images/train", "val": [] if by_model else "images/train", "names": [*dataset.classes]}
    note = "# For Ultralytics, point `val` at images that are not in `train`. For CVAT, it must be [].\n"
    yield "data.yaml", (note + yaml.safe_dump(config, allow_unicode=True, sort_keys=False)).encode()
    scores = {}
    for name, sample in zip(names, dataset.samples, strict=True):
        if os.path.isabs(sample.path) and os.path.isfile(sample.path):
            yield f"images/train/{name}{Path(sample.path).suffix}", Path(sample.path)
        file, rows = f"labels/train/{name}.txt", _rows(sample)
        # An empty file would say that someone looked and found nothing.
        if rows or (sample.is_annotated and sample.scores is None):
            yield file, "".join(f"{row}\n" for row in rows).encode()
        if rows and sample.scores is not None:
            scores[file] = dict(zip(rows, sample.scores.astype(float).round(6).tolist(), strict=True))
    if scores:
        yield SCORES, msgspec.json.encode(scores)


def _rows(sample: Sample) -> list[str]:
    corners = (sample.boxes / ([max(1, sample.width), max(1, sample.height)] * 2)).clip(0, 1)
    rows = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]).tolist()
    return [
        f"{label} {' '.join(f'{value:.6f}' for value in row)}"
        for label, row in zip(sample.labels.tolist(), rows, strict=True)
    ]
