"""Cutting a large image into tiles, and joining what was found in them.

Tiles overlap, and each speaks for the boxes whose centres lie in its middle. So an object that fits in the
overlap is reported by a tile that shows all of it, and the scraps at a tile's border by none.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fewbox.core.boxes import Detections, clip_to
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage, as_rgb, load_image
from fewbox.datasets.tiling import Tiling
from fewbox.predictors.base import Predictor, Result, or_raise

RIM = 0.4  # of the overlap. Just under a half, so that no box falls between two middles
SAME_OBJECT_IOU = 0.5


class Tiles(Predictor):
    """`side` is in pixels; by default, tiles are as large as the training images were."""

    def __init__(self, predictor: Predictor, side: int | None = None) -> None:
        if not (side := side or predictor.source_size):
            raise InputError("The size of this model's training images is not known. Give --tile-size.")
        self.predictor, self.side = predictor, side
        self.describe_as(predictor)
        self.tile_overlap = None  # it takes whole images

    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        own = self.predictor.tile_overlap if self.side == self.source_size else None  # as it was trained
        tiling = Tiling(self.side, own or self.side // 2)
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
            windows = tiling.windows(size) if own else tiling.cover(size)
            tiles = map(replace(sample, image=image).crop, windows)
            parts = list(map(or_raise, self.predictor.detect(tiles, threshold)))
            found = join(parts, windows, tiling.overlap) if len(parts) > 1 else parts[0]
            boxes, visible = clip_to(found.boxes, np.array([0, 0, *size]))
            yield replace(found, boxes=boxes, size=size, features=None)[visible > 0]


def middles(windows: np.ndarray, overlap: int) -> np.ndarray:
    """(T, 4) the windows without their rims, except at the border of the image."""
    rim = np.full(2, RIM * overlap)
    at_border = windows == np.r_[0, 0, windows[-1, 2:]]
    return np.where(at_border, windows, windows + np.r_[rim, -rim])


def join(parts: Sequence[Detections], windows: np.ndarray, overlap: int) -> Detections:
    """From the detections of each window, in its own pixels, to those of the image."""
    rows = []
    for found, window, middle in zip(parts, windows, middles(windows, overlap), strict=True):
        boxes = found.boxes + np.tile(window[:2], 2)
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        own = ((middle[:2] <= centres) & (centres <= middle[2:])).all(1)
        rows.append((boxes[own], found.scores[own], found.labels[own]))
    boxes, scores, labels = map(np.concatenate, zip(*rows, strict=True))
    every = Detections(boxes, scores, labels, parts[0].classes)
    return every[np.argsort(-scores, kind="stable")].suppressed(SAME_OBJECT_IOU)
