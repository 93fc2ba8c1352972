"""The weak view of an image, and a batch of views with what is known about them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewbox.batches import Batched, Images, Targets
from fewbox.boxes import area
from fewbox.data.photometric import distort
from fewbox.settings.common import AugmentSettings

SIZE_MULTIPLE = 32  # of the sides of a batch, as backbones need
Boxes = TypeVar("Boxes", np.ndarray, Tensor)


@dataclass(frozen=True)
class Views(Batched):
    """B images. The strong view has the geometry of the weak one, so the targets hold for both."""

    weak: Images
    targets: Targets  # no boxes and no negatives where nothing is known
    tags: Tensor  # (B, K) the classes that are known to be there
    readable: Tensor  # (B,) false for a blank that stands in for a corrupt image
    seeds: list[int]  # one for each image, for any further augmentation
    sizes: list[tuple[int, int]]  # `weak.sizes`, on the host
    augment: AugmentSettings
    cell: int = 1  # pixels for each entry of an image; more where the entries are a backbone's features

    @cached_property
    def strong(self) -> Images:
        return self.strong_where([True] * len(self.seeds))

    def strong_where(self, chosen: list[bool]) -> Images:
        """The strong view of the chosen images, and the weak view of the others."""
        pixels = self.weak.pixels.clone()
        with torch.autocast(pixels.device.type, enabled=False):
            for image, seed, (width, height), strong in zip(
                pixels, self.seeds, self.sizes, chosen, strict=True
            ):
                if strong:
                    distort(image[:, :height, :width], seed, self.augment.color, self.augment.erase)
        return replace(self.weak, pixels=pixels)


def fitted(width: int, height: int, longest: float) -> tuple[int, int]:
    """The size of an image when its longest side is scaled to `longest`."""
    scale = longest / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def canvas_for(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    """The smallest width and height of a batch that holds images of these sizes."""
    width, height = (
        math.ceil(max(sides) / SIZE_MULTIPLE) * SIZE_MULTIPLE for sides in zip(*sizes, strict=True)
    )
    return width, height


def as_bytes(image: Image.Image) -> Tensor:
    """(h, w, 3)"""
    return torch.from_numpy(np.array(image))


@dataclass(frozen=True)
class Pose:
    zoom: float = 1
    stretch: float = 1  # the width is multiplied by this, and the height divided
    mirrored: bool = False
    upside_down: bool = False

    def flip(self, boxes: Boxes) -> Boxes:
        """Mirror (..., 4) boxes, given as shares of the image's sides, into this pose or back out of it."""
        for flipped, order, moved in ((self.mirrored, [2, 1, 0, 3], 0), (self.upside_down, [0, 3, 2, 1], 1)):
            if flipped:
                boxes = boxes[..., order]
                boxes[..., moved::2] = 1 - boxes[..., moved::2]
        return boxes


@dataclass(frozen=True)
class Rendition:
    """An image in a pose."""

    cells: np.ndarray  # (h, w, C) pixels, or features that each stand for a square of pixels
    size: tuple[int, int]  # width and height in pixels
    pose: Pose


def mosaic_windows(width: int, height: int, random: np.random.Generator) -> list[np.ndarray]:
    """Four boxes that tile a canvas."""
    x, y = np.round(random.uniform(0.3, 0.7, 2) * (width, height)).astype(int)
    windows = np.array([(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)])
    return list(windows)


def paste(
    canvas: np.ndarray, window: np.ndarray, rendition: Rendition, cell: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Copy a rendition into a window of the canvas, cropping it at random. `cell` is pixels per entry.

    Gives two boxes in the canvas's pixels: where the whole image would lie, and the part that is shown.
    """
    own = np.array(rendition.cells.shape[1::-1])
    shown = np.minimum(own, window[2:] - window[:2])
    (left, top), (x, y), (width, height) = random.integers(own - shown + 1), window[:2], shown
    canvas[y : y + height, x : x + width] = rendition.cells[top : top + height, left : left + width]
    origin = (window[:2] - (left, top)) * cell
    whole = np.concatenate([origin, origin + rendition.size])
    return whole, np.concatenate([window[:2] * cell, np.minimum(whole[2:], (window[:2] + shown) * cell)])


def place_boxes(shares: np.ndarray, whole: np.ndarray, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Follow `paste` with (N, 4) boxes in shares of the image. Also gives how much of each is visible."""
    boxes = shares * np.tile(whole[2:] - whole[:2], 2) + np.tile(whole[:2], 2)
    clipped = boxes.clip(np.tile(shown[:2], 2), np.tile(shown[2:], 2))
    return clipped, area(clipped) / np.maximum(area(boxes), 1e-9)
