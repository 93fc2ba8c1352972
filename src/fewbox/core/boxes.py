"""The boxes found in one image, and box geometry on NumPy arrays.

A box is (left, top, right, bottom) in pixels of the upright image, with (0, 0) at its top left corner.
"""

import io
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fewbox.core.errors import InputError, needs_extra

if TYPE_CHECKING:
    import supervision

PREDICTION_COLUMNS = tuple("image frame seconds track class score left top right bottom".split())
NO_TRACK = -1
BOXES_AT_ONCE = 256  # that are compared with their neighbours


@dataclass(frozen=True)
class Detections:
    """What a model found in one image, best score first."""

    boxes: np.ndarray  # (N, 4)
    scores: np.ndarray  # (N,) from 0 to 1
    labels: np.ndarray  # (N,) indices into `classes`
    classes: tuple[str, ...]
    size: tuple[int, int] = (0, 0)  # the image's width and height; 0 where unknown
    features: np.ndarray | None = None  # (D,) what the image looks like to the model, if that was asked for
    tracks: np.ndarray | None = None  # (N,) each object's id through a video, or NO_TRACK
    path: str | None = None  # of the image or the video; None for an image in memory
    frame: int | None = None  # from 0
    seconds: float | None = None  # since the first frame
    load_image: Callable[[], Image.Image] | None = field(default=None, repr=False, compare=False)

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    @property
    def image(self) -> Image.Image:
        """Upright and in RGB. A file is read again, so that results take little memory."""
        if self.load_image is None:
            raise InputError("These detections have no image. Those of `predict` and `stream` do.")
        return self.load_image()

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, keep: np.ndarray | list[Any] | slice | int) -> "Detections":
        """Some of the boxes, by a mask, indices, a slice or one index."""
        keep = [keep] if isinstance(keep, int | np.integer) else keep
        columns = {name: getattr(self, name) for name in ("boxes", "scores", "labels", "tracks")}
        return replace(self, **{name: own[keep] for name, own in columns.items() if own is not None})

    def only(self, *names: str) -> "Detections":
        """The boxes of these classes."""
        for name in set(names).difference(self.classes):
            raise InputError(f"There is no class {name!r}. Choose from: {', '.join(self.classes[:30])}.")
        return self[np.isin(self.labels, list(map(self.classes.index, names)))]

    def counts(self) -> Counter[str]:
        """The number of boxes of each class."""
        return Counter(self.names)

    def rows(self) -> list[dict[str, Any]]:
        """A row for each box, with the columns of `predict --out FILE.csv`."""
        ids = [NO_TRACK] * len(self) if self.tracks is None else self.tracks.tolist()
        tracks, image = [None if id == NO_TRACK else id for id in ids], (self.path, self.frame, self.seconds)
        boxes = zip(tracks, self.names, self.scores.tolist(), *self.boxes.T.tolist(), strict=True)
        return [dict(zip(PREDICTION_COLUMNS, image + box, strict=True)) for box in boxes]

    def crops(self, margin: int = 0) -> list[Image.Image]:
        """The image inside each box, and up to `margin` pixels around it."""
        image, boxes = self.image, self.boxes.round(2)
        corners = np.c_[np.floor(boxes[:, :2]) - margin, np.ceil(boxes[:, 2:]) + margin]
        return [image.crop(box) for box in corners.clip(0, np.tile(image.size, 2)).astype(int).tolist()]

    def draw(self) -> Image.Image:
        """A copy of the image with each box, its track, its class and its score."""
        from fewbox.core.drawing import draw

        return draw(self.image, self, least_side=1)

    def _repr_jpeg_(self) -> bytes | None:
        """What a notebook shows."""
        if self.load_image is None:
            return None
        self.draw().save(content := io.BytesIO(), "JPEG", quality=90)
        return content.getvalue()

    def to_supervision(self) -> "supervision.Detections":
        with needs_extra("track"):
            import supervision
        return supervision.Detections(
            self.boxes,
            confidence=self.scores,
            class_id=self.labels,
            tracker_id=self.tracks,
            data={"class_name": np.array(self.names, str)},
        )

    def suppressed(self, most_iou: float) -> "Detections":
        """NMS: without the boxes that overlap a better one of their class by more than this."""
        rows = (np.flatnonzero(self.labels == label) for label in np.unique(self.labels))
        pairs = [pair for own in rows for pair in own[overlapping(self.boxes[own], most_iou)].tolist()]
        return self.without_losers(pairs)

    def without_losers(self, pairs: list[list[int]]) -> "Detections":
        """Of each pair of rows, the first removes the second, unless a better one removed the first."""
        keep = [True] * len(self)
        for better, worse in sorted(pairs):
            keep[worse] &= not keep[better]
        return self[np.array(keep, bool)]


@dataclass(frozen=True)
class Transform:
    """A geometric augmentation of a whole image."""

    zoom: float = 1
    stretch: float = 1  # the width is multiplied by this, and the height divided
    mirrored: bool = False
    upside_down: bool = False
    transposed: bool = False  # before all else. With the two flips, it gives every quarter turn

    def swap(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[1], size[0]) if self.transposed else size

    def to_view(self, boxes: np.ndarray, source: tuple[int, int], view: tuple[int, int]) -> np.ndarray:
        """Where (N, 4) boxes of an image of the size `source` lie in its view, which has the size `view`."""
        boxes = boxes[:, [1, 0, 3, 2]] if self.transposed else boxes
        return self.flip(boxes * np.tile(view, 2) / np.tile(self.swap(source), 2), view)

    def to_source(self, boxes: np.ndarray, source: tuple[int, int], view: tuple[int, int]) -> np.ndarray:
        """The way back."""
        boxes = self.flip(boxes, view) * np.tile(self.swap(source), 2) / np.tile(view, 2)
        return boxes[:, [1, 0, 3, 2]] if self.transposed else boxes

    def flip(self, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        for flipped, order, axis in ((self.mirrored, [2, 1, 0, 3], 0), (self.upside_down, [0, 3, 2, 1], 1)):
            if flipped:
                boxes = boxes[:, order]
                boxes[:, axis::2] = size[axis] - boxes[:, axis::2]
        return boxes


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that (..., 4) boxes share. Leading dimensions broadcast: `a[:, None]` gives all pairs."""
    sides = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = intersection(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, 1e-9)


def overlapping(boxes: np.ndarray, most_iou: float) -> np.ndarray:
    """(P, 2) the pairs of rows of (N, 4) boxes whose IoU is over this, the lower row first.

    It sweeps from left to right, as a mosaic has too many boxes to compare each with all.
    """
    order = np.argsort(boxes[:, 0])
    swept, pairs = boxes[order], [np.zeros((0, 2), int)]
    for start in range(0, len(swept), BOXES_AT_ONCE):
        block = swept[start : start + BOXES_AT_ONCE]
        reached = swept[start : np.searchsorted(swept[:, 0], block[:, 2].max())]
        pairs.append(start + np.argwhere(np.triu(iou(block[:, None], reached) > most_iou, 1)))
    return np.sort(order[np.concatenate(pairs)], axis=1)


def clip_to(boxes: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 4) boxes cut to a window, and the (N,) share of each that lies inside it."""
    clipped = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
    return clipped, area(clipped) / np.maximum(area(boxes), 1e-9)
