"""What a reader returns: the images and boxes as the files state them, before any repair."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from fewbox.core.boxes import NO_TRACK
from fewbox.datasets.dataset import Problem, Sample
from fewbox.datasets.formats.shapes import NOT_A_BOX, Corners

MAX_FRACTION = 1.5  # of the image: a box may reach slightly outside, but beyond this it is in pixels
FLAGS = ("crowd", "difficult")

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
    predicted: bool = False  # marked as a model's work, even if it has no boxes
    accepted: bool = False  # its boxes count as labels even if they have scores
    normalized: bool = False  # its boxes are in fractions of the image
    split: str = ""  # where one file holds several
    upright: bool = False  # its boxes are upright, even if the recorded size is that before EXIF rotation
    percent: bool = False  # its boxes were shares of the upright image, multiplied by the recorded size
    tags: tuple[str, ...] = ()  # labels of the whole image
    others: tuple[str, ...] = ()  # the classes of its points, lines and other regions that are no boxes


class Box(NamedTuple):
    name: str
    corners: Corners
    score: float = math.nan
    crowd: bool = False
    difficult: bool = False
    track: int = NO_TRACK  # written, and never read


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
        for entry, boxes in images:
            if others := [box.name for box in boxes if box.corners is NOT_A_BOX]:
                entry.others += tuple(others)
                boxes[:] = [box for box in boxes if box.corners is not NOT_A_BOX]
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

    def keep_names(self, keep: Sequence[bool]) -> None:
        """Forget the other class names, which no box may have."""
        new = (np.cumsum(keep, dtype=int) - 1).tolist()
        self.boxes["label"] = np.array(new, int)[self.boxes["label"]]
        self.category_ids = {id: new[at] for id, at in self.category_ids.items() if keep[at]}
        self.names = list(compress(self.names, keep))
        kept = set(self.names)
        self.class_lists = {
            file: [name for name in names if name in kept] for file, names in self.class_lists.items()
        }


def boxes_of(sample: Sample, classes: Sequence[str]) -> Iterator[Box]:
    """A sample's boxes in plain Python values, for the writers."""
    count = len(sample.boxes)
    scores = [math.nan] * count if sample.scores is None else sample.scores.tolist()
    crowd, difficult = (each.tolist() or [False] * count for each in (sample.crowd, sample.difficult))
    tracks = [NO_TRACK] * count if sample.tracks is None else sample.tracks.tolist()
    names = [classes[at] for at in sample.labels]
    return map(Box, names, sample.boxes.tolist(), scores, crowd, difficult, tracks)
