"""LabelMe JSON: one file per image."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fewbox.core.paths import relative
from fewbox.datasets.dataset import Dataset, Problem
from fewbox.datasets.files import read_json
from fewbox.datasets.formats.listing import FLAGS, Box, Entry, Listing, boxes_of
from fewbox.datasets.formats.shapes import NOT_A_BOX, Corners, enclose

# The image's flags are check boxes in LabelMe: whoever has reviewed the image clears this one.
DRAWN = "drawn_by_model"
IGNORE = "__ignore__"


class Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    score: float | None = None
    difficult: bool | None = None  # X-AnyLabeling's


class File(msgspec.Struct, rename="camel"):
    shapes: list[Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None
    flags: dict[str, Any] | None = None


def read(files: Sequence[str]) -> Listing:
    images = [_read_file(file) for file in files]
    names = {box.name for _, boxes in images for box in boxes if box.corners is not NOT_A_BOX} - {IGNORE}
    holders = []
    for entry, boxes in images:
        if regions := [box.corners for box in boxes if box.name == IGNORE]:
            boxes[:] = [box for box in boxes if box.name != IGNORE]
            boxes += [Box(name, corners, crowd=True) for corners in regions for name in sorted(names)]
            holders.append(entry.file)
    message = f"{len(holders)} image(s) have {IGNORE} regions. Each counts as a crowd box of every class."
    return Listing.of(images, problems=[Problem(file, message) for file in holders[:1]])


def _read_file(file: str) -> tuple[Entry, list[Box]]:
    content = read_json(file, File, "a LabelMe file")
    flags = content.flags or {}
    drawn, tags = flags.pop(DRAWN, None), tuple(name for name, ticked in flags.items() if ticked)
    size = content.image_width or 0, content.image_height or 0
    objects: dict[object, Box] = {}
    for at, shape in enumerate(content.shapes):
        name, corners = str(shape.label), _corners(shape)
        alone = shape.group_id is None or corners is NOT_A_BOX or name == IGNORE
        key = at if alone else (name, shape.group_id)
        if part := objects.get(key):
            corners = enclose([corners[:2], corners[2:], part.corners[:2], part.corners[2:]])
        score = math.nan if shape.score is None or drawn is False else shape.score
        crowd, difficult = (bool((shape.flags or {}).get(flag)) for flag in FLAGS)
        objects[key] = Box(name, corners, score, crowd, difficult or bool(shape.difficult))
    entry = Entry(file, content.image_path or "", *size, predicted=bool(drawn), tags=tags)
    return entry, list(objects.values())


def _corners(shape: Shape) -> Corners:
    if len(shape.points) < 2 or shape.shape_type in ("point", "points", "line", "linestrip"):
        return NOT_A_BOX
    if shape.shape_type == "circle":
        (x, y), radius = shape.points[0], math.dist(*shape.points[:2])
        return x - radius, y - radius, x + radius, y + radius
    return enclose(shape.points)


def write(dataset: Dataset, names: Sequence[str], out: Path) -> Iterator[tuple[str, bytes]]:
    for name, sample in zip(names, dataset.samples, strict=True):
        if not sample.is_annotated:
            continue
        shapes = [
            {
                "label": box.name,
                "points": [
                    [round(each, 4) for each in point] for point in (box.corners[:2], box.corners[2:])
                ],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {flag: True for flag in FLAGS if getattr(box, flag)},
            }
            | ({} if sample.scores is None else {"score": box.score})
            for box in boxes_of(sample, dataset.classes)
        ]
        found = os.path.isabs(sample.path)
        content = {
            "version": "5.0.1",
            "flags": {} if sample.scores is None else {DRAWN: True},
            "shapes": shapes,
            "imagePath": relative(sample.path, (out / name).parent) if found else sample.path,
            "imageData": None,
            "imageHeight": sample.height,
            "imageWidth": sample.width,
        }
        yield f"{name}.json", msgspec.json.format(msgspec.json.encode(content))
