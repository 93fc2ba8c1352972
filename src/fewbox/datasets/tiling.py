"""Cutting large images into overlapping tiles, each of which is a sample like any other."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.images import UnreadableImage, image_size

MOST_POOLED = 300  # unlabeled images that are cut
TILES_AT_A_TIME = 32  # of one image: enough to pay for decoding it, and few enough to reach many images


class Tiling(NamedTuple):
    """In the pixels of the images."""

    side: int
    overlap: int  # of neighbouring tiles, at least

    def cover(self, size: tuple[int, int]) -> np.ndarray:
        """(T, 4) boxes that cover an image, each `side` wide and high where the image has room."""
        starts = [
            np.linspace(0, spare, math.ceil(spare / (self.side - self.overlap)) + 1).round().astype(int)
            for spare in np.maximum(np.subtract(size, self.side), 0)
        ]
        corners = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2)
        return np.c_[corners, np.minimum(corners + self.side, size)]

    def windows(self, size: tuple[int, int]) -> np.ndarray:
        """The same, but a small image is padded to a tile's width, so that it is scaled as the others are."""
        return self.cover(size) if max(size) >= self.side else np.array([[0, 0, self.side, size[1]]])

    def cut(self, samples: Sequence[Sample]) -> list[Sample]:
        return [each.crop(window) for each in samples for window in self.windows((each.width, each.height))]

    def pool(self, paths: Sequence[str], random: np.random.Generator) -> list[Sample]:
        """Tiles of unlabeled images, in an order of which any first part is a fair sample."""
        turns = []
        for path in paths[:MOST_POOLED]:
            whole = Sample(path, Kind.UNLABELED)
            tiles = [whole]  # an unreadable image is named when it is labelled
            with suppress(UnreadableImage):
                width, height = image_size(path)
                tiles = self.cut([replace(whole, width=width, height=height)])
            turns += [
                (turn // TILES_AT_A_TIME, tiles[at]) for turn, at in enumerate(random.permutation(len(tiles)))
            ]
        return [tile for _, tile in sorted(turns, key=lambda each: each[0])]
