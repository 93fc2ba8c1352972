"""The boxes found in one image, and box geometry on NumPy arrays.

A box is (left, top, right, bottom) in pixels of the upright image, with (0, 0) at its top left corner.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Detections:
    """What a model found in one image, best score first."""

    boxes: np.ndarray  # (N, 4)
    scores: np.ndarray  # (N,) from 0 to 1
    labels: np.ndarray  # (N,) indices into `classes`
    classes: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, keep: np.ndarray | slice) -> "Detections":
        return Detections(self.boxes[keep], self.scores[keep], self.labels[keep], self.classes)


def area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that (..., 4) boxes share. Leading dimensions broadcast: `a[:, None]` gives all pairs."""
    sides = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    shared = intersection(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, 1e-9)
