"""LabelMe JSON: one file per image."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fewbox.data.dataset import Dataset
from fewbox.data.files import read_json
from fewbox.data.formats.listing import Box, Corners, Entry, Listing, boxes_of, enclose

# The image's flags are check boxes in LabelMe: whoever has reviewed the image clears this one.
DRAWN = "drawn_by_model"


class Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    flags: dict[str, Any] | None = None
    score: float | None = None
    difficult: bool | None = None  # X-AnyLabeling's


class File(msgspec.Struct, rename="camel"):
    shapes: list[Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None
    flags: dict[str, Any] | None = None


def read(files: Sequence[str], root: Path) -> Listing:
    return Listing.of([_read_file(file) for file in files])


def _read_file(file: str) -> tuple[Entry, list[Box]]:
    content = read_json(file, File, "a LabelMe file")
    drawn = (content.flags or {}).get(DRAWN)
    size = content.image_width or 0, content.image_height or 0
    boxes = []
    for shape in content.shapes:
        score = math.nan if shape.score is None or drawn is False else shape.score
        crowd, difficult = (bool((shape.flags or {}).get(flag)) for flag in ("crowd", "difficult"))
        boxes.append(Box(str(shape.label), _corners(shape), score, crowd, difficult or bool(shape.difficult)))
    return Entry(file, content.image_path or "", *size, drawn=bool(drawn)), boxes


def _corners(shape: Shape) -> Corners:
    if len(shape.points) < 2 or shape.shape_type in ("point", "points", "line", "linestrip"):
        return 0, 0, 0, 0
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
                "flags": {flag: True for flag in ("crowd", "difficult") if getattr(box, flag)},
            }
            | ({} if sample.scores is None else {"score": box.score})
            for box in boxes_of(sample, dataset.classes)
        ]
        found = os.path.isabs(sample.path)
        content = {
            "version": "5.0.1",
            "flags": {} if sample.scores is None else {DRAWN: True},
            "shapes": shapes,
            "imagePath": os.path.relpath(sample.path, (out / name).parent) if found else sample.path,
            "imageData": None,
            "imageHeight": sample.height,
            "imageWidth": sample.width,
        }
        yield f"{name}.json", msgspec.json.format(msgspec.json.encode(content))
