"""The boxes found in one image, and box geometry on NumPy arrays.

A box is (left, top, right, bottom) in pixels of the upright image, with (0, 0) at its top left corner.
"""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Detections:
    """What a model found in one image, best score first."""

    boxes: np.ndarray  # (N, 4)
    scores: np.ndarray  # (N,) from 0 to 1
    labels: np.ndarray  # (N,) indices into `classes`
    classes: tuple[str, ...]
    size: tuple[int, int] = (0, 0)  # the image's width and height; 0 where unknown
    features: np.ndarray | None = None  # (D,) what the image looks like to the model, if that was asked for

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, keep: np.ndarray | slice) -> "Detections":
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep])

    def suppressed(self, most_iou: float) -> "Detections":
        """NMS: without the boxes that overlap a better one of their class by more than this."""
        keep = np.ones(len(self), bool)
        for label in np.unique(self.labels):
            rows = np.flatnonzero(self.labels == label)
            overlaps = np.triu(iou(self.boxes[rows, None], self.boxes[rows]) > most_iou, 1)
            for best in np.flatnonzero(overlaps.any(1)):
                keep[rows] &= ~(overlaps[best] & keep[rows[best]])
        return self[keep]


@dataclass(frozen=True)
class Transform:
    """A geometric augmentation of a whole image."""

    zoom: float = 1
    stretch: float = 1  # the width is multiplied by this, and the height divided
    mirrored: bool = False
    upside_down: bool = False

    def flip(self, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Where (N, 4) boxes lie in the flipped image of that size, which is also the way back."""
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


def clip_to(boxes: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(N, 4) boxes cut to a window, and the (N,) share of each that lies inside it."""
    clipped = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
    return clipped, area(clipped) / np.maximum(area(boxes), 1e-9)
