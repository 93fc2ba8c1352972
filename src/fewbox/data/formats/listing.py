"""What a reader returns: the images and boxes as the files state them, before any repair."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from fewbox.data.dataset import Problem, Sample

Corners = tuple[float, float, float, float]

# One row per box. `image` indexes Listing.entries, `label` Listing.names. What a file omits is NaN.
BOX = np.dtype(
    {
        "names": ["image", "label", "corners", "score", "area", "crowd", "difficult"],
        "formats": ["i8", "i8", ("f8", 4), "f8", "f8", "?", "?"],
    },
    align=True,
)


class Entry(msgspec.Struct, gc=False):
    """One image."""

    file: str  # the annotation file that lists it
    name: str  # the image's name there
    width: float = 0  # as recorded; 0 where unknown
    height: float = 0
    id: int | str | None = None
    path: str = ""  # another place or name that the file gives for it
    labeled: bool = True  # False for a task that nobody has done
    drawn: bool = False  # marked as a model's work, even if it has no boxes
    accepted: bool = False  # its boxes count as labels even if they have scores
    relative: bool = False  # its boxes are in fractions of the image
    split: str = ""  # where one file holds several
    tags: tuple[str, ...] = ()


class Box(NamedTuple):
    name: str
    corners: Corners
    score: float = math.nan
    crowd: bool = False
    difficult: bool = False


@dataclass
class Listing:
    entries: list[Entry]
    names: list[str]  # of classes, in every spelling that is used
    boxes: np.ndarray  # (N,) of BOX
    class_lists: dict[str, list[str]] = field(default_factory=dict)  # file to the classes that it declares
    problems: list[Problem] = field(default_factory=list)
    category_ids: dict[int | str, int] = field(default_factory=dict)  # COCO's id to an index into `names`
    closed: bool = False  # it brings no other images with it

    @classmethod
    def of(
        cls,
        images: Sequence[tuple[Entry, list[Box]]],
        class_lists: dict[str, list[str]] | None = None,
        problems: Sequence[Problem] = (),
    ) -> "Listing":
        declared = [name for names in (class_lists or {}).values() for name in names]
        used = dict.fromkeys(box.name for _, boxes in images for box in boxes)
        names = list(dict.fromkeys(declared + sorted(used, key=lambda name: name.strip().casefold())))
        label = {name: at for at, name in enumerate(names)}
        rows = [
            (at, label[box.name], box.corners, box.score, math.nan, box.crowd, box.difficult)
            for at, (_, boxes) in enumerate(images)
            for box in boxes
        ]
        return cls([entry for entry, _ in images], names, np.array(rows, BOX), class_lists or {}, [*problems])

    @classmethod
    def join(cls, parts: Sequence["Listing"]) -> "Listing":
        if len(parts) == 1:
            return parts[0]
        whole = cls([], [], parts[0].boxes, closed=all(part.closed for part in parts))
        for part in parts:
            part.boxes["image"] += len(whole.entries)
            part.boxes["label"] += len(whole.names)
            whole.entries += part.entries
            whole.names += part.names
            whole.class_lists |= part.class_lists
            whole.problems += part.problems
        whole.boxes = np.concatenate([part.boxes for part in parts])
        return whole

    def select(self, keep: Sequence[bool]) -> "Listing":
        """The listing with only some of its images."""
        boxes = self.boxes[np.array(keep, bool)[self.boxes["image"]]]
        boxes["image"] = (np.cumsum(keep) - 1)[boxes["image"]]
        return replace(self, entries=list(compress(self.entries, keep)), boxes=boxes)


def boxes_of(sample: Sample, classes: Sequence[str]) -> Iterator[Box]:
    """A sample's boxes in plain Python values, for the writers."""
    count = len(sample.boxes)
    scores = [math.nan] * count if sample.scores is None else sample.scores.tolist()
    crowd, difficult = (each.tolist() or [False] * count for each in (sample.crowd, sample.difficult))
    return map(Box, [classes[at] for at in sample.labels], sample.boxes.tolist(), scores, crowd, difficult)


def enclose(points: Sequence[Sequence[float]]) -> Corners:
    """The box around (x, y) points."""
    xs, ys = [point[0] for point in points], [point[1] for point in points]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_turned(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """The box around a rectangle that is turned clockwise about `pivot`, by default its centre."""
    if not degrees % 360:
        return corners
    left, top, right, bottom = corners
    x0, y0 = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees % 360)), math.sin(math.radians(degrees % 360))
    offsets = [(x - x0, y - y0) for x in (left, right) for y in (top, bottom)]
    return enclose([(x0 + x * cos - y * sin, y0 + x * sin + y * cos) for x, y in offsets])
