"""Cutting a large image into tiles, and joining what was found in them.

Tiles overlap by half, and each speaks for the boxes whose centres lie in its middle. So an object of up
to half a tile is reported by a tile that shows all of it, and the scraps at a tile's border by none.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage, as_rgb, load_image
from fewbox.predictors.base import Predictor, Result, or_raise

RIM = 0.2  # of a tile's side. Just under a quarter, so that no box falls between two middles
SAME_OBJECT_IOU = 0.5


class Tiles(Predictor):
    """`side` is in pixels; by default, tiles are as large as the training images were."""

    def __init__(self, predictor: Predictor, side: int | None = None) -> None:
        if not (side := side or predictor.source_size):
            raise InputError("The size of this model's training images is not known. Give --tile-size.")
        self.predictor, self.side = predictor, side
        self.describe_as(predictor)

    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        for sample in samples:
            try:
                if sample.image is None:
                    image = load_image(sample.path, value_range=self.value_range)
                else:
                    image = as_rgb(sample.image, self.value_range)
            except UnreadableImage as error:
                yield error
                continue
            size = (sample.width, sample.height) if sample.window else image.size
            windows = cover(size, self.side)
            tiles = map(replace(sample, image=image).crop, windows)
            parts = list(map(or_raise, self.predictor.detect(tiles, threshold)))
            yield replace(join(parts, windows), size=size) if len(parts) > 1 else parts[0]


def cover(size: tuple[int, int], side: int) -> np.ndarray:
    """(T, 4) boxes that cover an image, each `side` wide and high where the image has room."""
    starts = [
        np.linspace(0, spare, math.ceil(2 * spare / side) + 1).round().astype(int)
        for spare in np.maximum(np.subtract(size, side), 0)
    ]
    corners = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2)
    return np.c_[corners, np.minimum(corners + side, size)]


def middles(windows: np.ndarray) -> np.ndarray:
    """(T, 4) the windows without their rims, except at the border of the image."""
    rim = RIM * (windows[0, 2:] - windows[0, :2])
    at_border = windows == np.r_[0, 0, windows[-1, 2:]]
    return np.where(at_border, windows, windows + np.r_[rim, -rim])


def join(parts: Sequence[Detections], windows: np.ndarray) -> Detections:
    """From the detections of each window, in its own pixels, to those of the image."""
    rows = []
    for found, window, middle in zip(parts, windows, middles(windows), strict=True):
        boxes = found.boxes + np.tile(window[:2], 2)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        own = ((middle[:2] <= centres) & (centres <= middle[2:])).all(1)
        rows.append((boxes[own], found.scores[own], found.labels[own]))
    boxes, scores, labels = map(np.concatenate, zip(*rows, strict=True))
    every = Detections(boxes, scores, labels, parts[0].classes)
    return every[np.argsort(-scores, kind="stable")].suppressed(SAME_OBJECT_IOU)
