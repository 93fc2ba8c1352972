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


def pairwise_intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(N, 4) and (M, 4) boxes give the (N, M) areas that they share."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    return sides.clip(min=0).prod(-1)


def pairwise_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(N, 4) and (M, 4) boxes give their (N, M) intersections over unions."""
    shared = pairwise_intersection(a, b)
    return shared / np.maximum(area(a)[:, None] + area(b) - shared, 1e-9)
