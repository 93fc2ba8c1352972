"""The weak view of an image, and a batch of views with what is known about them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewbox.batches import Batched, Images, Targets
from fewbox.boxes import area
from fewbox.data.photometric import distort
from fewbox.settings.common import AugmentSettings

SIZE_MULTIPLE = 32  # of the sides of a batch, as backbones need
LEAST_VISIBLE = 0.3  # a box with less of its area left after a crop is ignored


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


def weak_view(
    image: Image.Image,
    boxes: np.ndarray,
    longest: int,
    canvas: tuple[int, int],
    augment: AugmentSettings,
    random: np.random.Generator,
) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """Scale, crop to the canvas and mirror an image with its (N, 4) boxes, given as shares of its sides.

    Gives the view, the boxes in its pixels, and the (N,) share of each box's area that is left.
    """
    zoom = math.exp(random.uniform(*np.log(augment.zoom)))
    stretch = (1 + augment.stretch) ** (random.uniform(-0.5, 0.5) * np.array([1, -1]))
    scaled = np.maximum(1, np.round(np.array(fitted(*image.size, longest)) * zoom * stretch))
    size = np.minimum(scaled, canvas).astype(int)
    corner = random.integers(scaled - size + 1)

    window = np.concatenate([corner, corner + size]) / np.tile(scaled, 2) * np.tile(image.size, 2)
    view = image.resize((size[0], size[1]), Image.Resampling.BILINEAR, tuple(window))
    whole = boxes * np.tile(scaled, 2) - np.tile(corner, 2)
    boxes = whole.clip(0, np.tile(size, 2))
    visible = area(boxes) / np.maximum(area(whole), 1e-9)
    if random.random() < augment.flip:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    return view, boxes, visible
