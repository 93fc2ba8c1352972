"""A data set: its images, and what is known about each."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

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
    """One image. N is its number of boxes."""

    path: str  # absolute if the image was found, else the name that the annotation gives
    kind: Kind
    width: int = 0  # of the upright image; 0 where unknown
    height: int = 0
    boxes: np.ndarray = field(default_factory=lambda: NO_BOXES)  # (N, 4), see fewbox.boxes
    labels: np.ndarray = field(default_factory=lambda: NO_LABELS)  # (N,) indices into Dataset.classes
    crowd: np.ndarray = field(default_factory=lambda: NO_FLAGS)  # (N,) COCO's iscrowd
    difficult: np.ndarray = field(default_factory=lambda: NO_FLAGS)  # (N,) VOC's difficult
    scores: np.ndarray | None = None  # (N,) only on boxes that a model drew
    areas: np.ndarray | None = None  # (N,) COCO's own areas, which decide small, medium and large
    tags: tuple[int, ...] = ()
    declared: frozenset[int] | None = None  # the classes that its labellers looked for; None is all
    id: int | str | None = None  # COCO's image id, which a bare results list refers to
    accepted: bool = False  # its boxes count as labels although they have scores

    @property
    def ignored(self) -> np.ndarray:
        """(N,) the boxes that are neither target nor background."""
        return self.crowd | self.difficult

    @property
    def is_annotated(self) -> bool:
        """Whether a person or a model has said which boxes it has, be it none."""
        return self.kind in (Kind.BOXED, Kind.EMPTY) or self.scores is not None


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
