"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import math
import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Dataset, Problem
from fewbox.datasets.files import is_image, read_json
from fewbox.datasets.formats.listing import Box, Entry, Listing, boxes_of
from fewbox.datasets.formats.shapes import NOT_A_BOX, Corners, enclose, enclose_ellipse, enclose_rotated

LOCAL_FILES = "/data/local-files/?d="


class Value(msgspec.Struct):
    x: float | None = None
    y: float = 0
    width: float = 0
    height: float | None = None  # a key point has none
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float = msgspec.field(default=0, name="radiusY")
    rotation: float = 0  # clockwise degrees, about a rectangle's top left corner
    points: list[tuple[float, float]] = []
    sequence: Any = None  # of a track in a video
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    keypointlabels: list[str] = []
    brushlabels: list[str] = []
    labels: list[str] = []
    choices: list[str] = []

    def has_area(self) -> bool:
        return bool(self.points) or (self.x is not None and (self.height, self.radius_x) != (None, None))

    def names(self) -> list[str]:
        drawn = self.rectanglelabels or self.polygonlabels or self.ellipselabels
        return drawn or self.keypointlabels or self.brushlabels or self.labels


class Region(msgspec.Struct):
    id: str | int | None = None
    value: Value = msgspec.field(default_factory=Value)
    original_width: float | None = None
    original_height: float | None = None
    score: float | None = None
    origin: str | None = None


class Annotation(msgspec.Struct):
    result: list[Region] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    score: float | None = None


class Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[Annotation] = []
    predictions: list[Annotation | int] = []  # an export gives only their ids


def read(files: Sequence[str]) -> Listing:
    images, problems = [], list[Problem]()
    for file in files:
        content = read_json(file, list[dict[str, Any]] | dict[str, Any], "a Label Studio export")
        for at, each in enumerate(content if isinstance(content, list) else [content], 1):
            try:
                task = msgspec.convert(_as_task(each), Task, strict=False)
            except msgspec.ValidationError as error:
                raise InputError(f"{file}: task {at} cannot be read: {error}. Export it again.") from error
            images.append(_read_task(task, f"task {at}", file, problems))
    return Listing.of(images, problems=problems)


def _as_task(item: dict[str, Any]) -> dict[str, Any]:
    """A task in the full form, also from a file in cloud storage or from a row of JSON-MIN."""
    if isinstance(item.get("task"), dict):
        return item["task"] | {"annotations": [item]}
    if "data" in item:
        return {"annotations": item.get("completions", [])} | item
    values = [each for field in item.values() if isinstance(field, list) for each in field]
    regions = [each | {"value": each} for each in values if isinstance(each, dict)]
    # JSON-MIN does not tell a cancelled task from an empty one.
    return {"data": item, "annotations": [{"result": regions}] if regions else []}


def _read_task(task: Task, place: str, file: str, problems: list[Problem]) -> tuple[Entry, list[Box]]:
    texts = [each for each in (task.data.get("image"), *task.data.values()) if isinstance(each, str)]
    names = [_image_name(each) for each in texts]
    if not names:
        raise InputError(f"{file}: {place} names no image. Export a project that labels single images.")
    entry = Entry(file, next(filter(is_image, names), names[0]), normalized=True, percent=True)

    done = [each for each in task.annotations if not each.was_cancelled]
    if len(done) > 1:
        message = f"{entry.name} has {len(done)} annotations. Its ground truth, or else the last, was taken."
        problems.append(Problem(file, message))
    drawn = [each for each in task.predictions if isinstance(each, Annotation)]
    chosen = ([each for each in done if each.ground_truth] or done or drawn or [Annotation()])[-1]
    entry.labeled, entry.predicted = bool(done), bool(drawn) and not done

    if any(each.value.sequence for each in chosen.result):
        raise InputError(
            f"{file}: {place} has tracks in a video, which are not read. Label its frames as images."
        )

    # A <Rectangle>, its <Labels> and its text are results with one id; in JSON-MIN, with one place.
    regions: dict[object, list[Region]] = {}
    for each in chosen.result:
        place_in_image = _corners(each.value, 1, 1) if each.value.has_area() else id(each)
        regions.setdefault(each.id or place_in_image, []).append(each)
    boxes, shapes = [], list[Region]()
    for parts in regions.values():
        classes = list(dict.fromkeys(name for part in parts for name in part.value.names()))
        shape = next((part for part in parts if part.value.has_area()), None)
        if shape is None:
            entry.tags += (choices := tuple(name for part in parts for name in part.value.choices))
            boxes += [] if choices else [Box(name, NOT_A_BOX) for name in classes or [""]]
            continue
        if not shapes and shape.original_width and shape.original_height:
            entry.width, entry.height, entry.normalized = shape.original_width, shape.original_height, False
        shapes.append(shape)
        score = (
            math.nan if done else next(each for each in (shape.score, chosen.score, 1) if each is not None)
        )
        corners = _corners(shape.value, entry.width or 1, entry.height or 1)
        boxes += [Box(name, corners, score) for name in classes]
        if entry.labeled and not classes:
            entry.labeled = False
            message = f"{entry.name} has a box without a class, so it counts as unlabeled. Give it one."
            problems.append(Problem(file, message))
    if entry.labeled and shapes and all(each.origin == "prediction" for each in shapes):
        problems.append(Problem(file, f"{entry.name} was submitted with a model's boxes unchanged."))
    return entry, boxes


def _image_name(url: str) -> str:
    if LOCAL_FILES in url:
        path = unquote(url.partition(LOCAL_FILES)[2]).lstrip("/")
        return path if os.path.isabs(path) else f"/{path}"  # on Windows, it may start with a drive
    return unquote(url.partition("?")[0]) if "://" in url or url.startswith("/data/upload/") else url


def _corners(value: Value, width: float, height: float) -> Corners:
    across, down = width / 100, height / 100
    if value.points:
        return enclose([(x * across, y * down) for x, y in value.points])
    left, top = (value.x or 0) * across, value.y * down
    if value.radius_x is not None:
        return enclose_ellipse(left, top, value.radius_x * across, value.radius_y * down, value.rotation)
    corners = left, top, left + value.width * across, top + (value.height or 0) * down
    return enclose_rotated(corners, value.rotation, pivot=(left, top))


def write(dataset: Dataset, names: Sequence[str]) -> bytes:
    """For Label Studio's own template for boxes, whose tags are named `image` and `label`."""
    tasks = []
    for sample in dataset.samples:
        local = LOCAL_FILES + quote(sample.path.replace(os.sep, "/").lstrip("/"))
        url = local if os.path.isabs(sample.path) else sample.path
        task: dict[str, Any] = {"data": {"image": url}}
        regions = []
        for at, box in enumerate(boxes_of(sample, dataset.classes)):
            sides = [sample.width, sample.height] * 2
            x, y, right, bottom = (100 * each / side for each, side in zip(box.corners, sides, strict=True))
            value = {"x": x, "y": y, "width": right - x, "height": bottom - y, "rotation": 0}
            region = {"id": f"box{at}", "type": "rectanglelabels", "from_name": "label", "to_name": "image"}
            sizes = {"original_width": sample.width, "original_height": sample.height, "image_rotation": 0}
            score = {} if sample.scores is None else {"score": box.score}
            regions.append({**region, **sizes, **score, "value": {**value, "rectanglelabels": [box.name]}})
        if sample.scores is not None:
            task["predictions"] = [{"model_version": "fewbox", "result": regions}]
        elif sample.is_annotated:
            task["annotations"] = [{"result": regions}]
        tasks.append(task)
    return msgspec.json.encode(tasks)
