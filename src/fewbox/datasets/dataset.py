"""A data set: its images, and what is known about each."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from PIL import Image

from fewbox.core.boxes import Detections, Transform, clip_to

LEAST_VISIBLE = 0.25  # a box with less of its area left after a crop is ignored
NO_BOXES = np.zeros((0, 4))
NO_LABELS = np.zeros(0, np.int64)
NO_FLAGS = np.zeros(0, bool)


class Kind(StrEnum):
    """What an image says. An unlabeled image trained as empty teaches a model to miss objects."""

    BOXED = "boxed"
    EMPTY = "empty"  # someone looked, and there is nothing
    TAGGED = "tagged"  # some classes are there; nothing is known of the others
    UNLABELED = "unlabeled"


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One image, or a window of one, with what is known of it. N is its number of boxes."""

    path: str  # absolute if the image was found, else the name that the annotation gives
    kind: Kind
    width: int = 0  # of the upright image, or of the window; 0 where unknown
    height: int = 0
    boxes: np.ndarray = field(default_factory=lambda: NO_BOXES)  # (N, 4), see fewbox.core.boxes
    labels: np.ndarray = field(default_factory=lambda: NO_LABELS)  # (N,) indices into Dataset.classes
    crowd: np.ndarray = field(default_factory=lambda: NO_FLAGS)  # (N,) COCO's iscrowd
    difficult: np.ndarray = field(default_factory=lambda: NO_FLAGS)  # (N,) VOC's difficult
    scores: np.ndarray | None = None  # (N,) only on boxes that a model drew
    areas: np.ndarray | None = None  # (N,) COCO's own areas, which decide small, medium and large
    tags: tuple[int, ...] = ()
    declared: frozenset[int] | None = None  # the classes that its labellers looked for; None is all
    id: int | str | None = None  # COCO's image id, which a bare results list refers to
    accepted: bool = False  # its boxes count as labels although they have scores
    window: tuple[int, int, int, int] | None = None  # the part that is meant. Boxes count from its corner
    transform: Transform = Transform()  # noqa: RUF009  # how a model is shown it. Boxes stay as they are
    image: Image.Image | np.ndarray | None = None  # the whole image, if it is in memory and not in a file
    tracks: np.ndarray | None = None  # (N,) see Detections

    @property
    def ignored(self) -> np.ndarray:
        """(N,) the boxes that are neither target nor background."""
        return self.crowd | self.difficult

    @property
    def is_annotated(self) -> bool:
        """Whether a person or a model has said which boxes it has, be it none."""
        return self.kind in (Kind.BOXED, Kind.EMPTY) or self.scores is not None

    def select(self, keep: np.ndarray) -> "Sample":
        """With only some of its boxes."""
        names = ("boxes", "labels", "crowd", "difficult", "scores", "areas", "tracks")
        columns = {name: column for name in names if (column := getattr(self, name)) is not None}
        return replace(self, **{name: column[keep] for name, column in columns.items()})

    def with_detections(self, found: Detections) -> "Sample":
        """With a model's boxes in place of its own."""
        (width, height), unmarked = found.size, np.zeros(len(found), bool)
        kind = Kind.BOXED if len(found) else Kind.EMPTY
        sample = replace(self, kind=kind, width=width, height=height, crowd=unmarked, difficult=unmarked)
        sample = replace(sample, boxes=found.boxes, labels=found.labels, scores=found.scores)
        return replace(sample, areas=None, tracks=found.tracks)

    def crop(self, window: np.ndarray) -> "Sample":
        """A part of this sample, from whole pixels (left, top, right, bottom). Tags may not hold for it."""
        boxes, visible = clip_to(self.boxes, window)
        left, top, right, bottom = (window + np.tile((self.window or (0, 0))[:2], 2)).tolist()
        part = replace(
            self, width=right - left, height=bottom - top, window=(left, top, right, bottom), tags=()
        )
        difficult = self.difficult | (visible < LEAST_VISIBLE)
        return replace(part, boxes=boxes - np.tile(window[:2], 2), difficult=difficult).select(visible > 0)


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that was dropped or repaired. The message gives the cause and the fix."""

    file: str
    message: str


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    samples: list[Sample]
    format: str = ""
    problems: list[Problem] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # labeled images that are missing or corrupt
    category_ids: dict[int | str, int] = field(default_factory=dict)  # COCO's id of a class to its index
    splits: tuple[str, ...] = ()  # the names of those that were read

    def of_kind(self, *kinds: Kind) -> list[Sample]:
        return [sample for sample in self.samples if sample.kind in kinds]
