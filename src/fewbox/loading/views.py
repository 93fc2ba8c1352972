"""A batch of images in their weak and their strong view, with what is known about them.

The strong view changes colour, sharpness and visibility, and leaves every box where it is. Each image's
changes come from its own seed, and the work is done on the device of the pixels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.config.common import AugmentSettings
from fewbox.core.batches import Batched, Images, Targets

LUMA = np.array([0.299, 0.587, 0.114])
# Chance, range of the share of the area, and range of the aspect ratio.
ERASINGS = ((0.7, (0.05, 0.2), (0.3, 3.3)), (0.5, (0.02, 0.2), (0.1, 6)), (0.3, (0.02, 0.2), (0.05, 8)))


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
    stride: int = 1  # pixels for each entry of an image; see `ImageReader`
    following: Callable[[int], "Views"] | None = None  # loads the batch's next images, if this is a part
    partners: int = 0  # so many of the last images belong to another part, and are only here to be mixed in

    def with_partners(self, count: int) -> "Views":
        """With up to so many of the images that follow these in their batch."""
        if not (count and self.following):
            return self
        more = self.following(count)
        return replace(
            self,
            weak=self.weak.cat(more.weak),
            targets=self.targets.cat(more.targets),
            tags=torch.cat([self.tags, more.tags]),
            readable=torch.cat([self.readable, more.readable]),
            seeds=self.seeds + more.seeds,
            sizes=self.sizes + more.sizes,
            partners=len(more.seeds),
        )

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


def distort(image: Tensor, seed: int, color: float, erase: float) -> None:
    """Change a (3, h, w) image in place. `color` and `erase` are strengths, 1 as published."""
    random = np.random.default_rng(seed)
    if random.random() < 0.8 and color:
        brightness, contrast, saturation = 1 + color * random.uniform(-0.4, 0.4, 3)
        image.copy_(jitter(image, brightness, contrast, saturation, color * random.uniform(-0.1, 0.1)))
    if random.random() < 0.2 * color:
        image.copy_(mix_channels(image, np.tile(LUMA, (3, 1))))
    if random.random() < 0.5 * color:
        image.copy_(blur(image, random.uniform(0.1, 2.0) * color))
    for chance, shares, aspects in ERASINGS:
        if random.random() < chance * erase:
            erase_patch(image, shares, aspects, random)


def mix_channels(image: Tensor, matrix: np.ndarray) -> Tensor:
    weights = torch.tensor(matrix.T, dtype=image.dtype).to(image.device, non_blocking=image.is_cuda)
    return (image.permute(1, 2, 0) @ weights).permute(2, 0, 1)


def jitter(image: Tensor, brightness: float, contrast: float, saturation: float, hue: float) -> Tensor:
    """Factors, and a hue shift in turns. Hue turns about the grey axis, so one matrix does it all."""
    grey = np.tile(LUMA, (3, 1))
    cos, sin = math.cos(2 * math.pi * hue), math.sin(2 * math.pi * hue)
    cross = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    turn = cos * np.eye(3) + sin * cross + (1 - cos) / 3
    matrix = brightness * contrast * turn @ (saturation * np.eye(3) + (1 - saturation) * grey)
    mean = mix_channels(image.mean((1, 2), keepdim=True), grey[:1])
    return (mix_channels(image, matrix) + (1 - contrast) * brightness * mean).clamp_(0, 1)


def blur(image: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of a (3, h, w) image; `sigma` is in pixels."""
    radius = math.ceil(2.5 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps /= taps.sum()
    padded = F.pad(image[None], (radius,) * 4, mode="replicate")[0]
    for axis in (1, 2):  # sums of shifted copies beat a convolution with three channels
        shifted = [padded.narrow(axis, shift, image.shape[axis]) for shift in range(len(taps))]
        padded = shifted[0] * taps[0]
        for copy, tap in zip(shifted[1:], taps[1:], strict=True):
            padded.add_(copy, alpha=tap)
    return padded


def erase_patch(
    image: Tensor, shares: tuple[float, float], aspects: tuple[float, float], random: np.random.Generator
) -> None:
    """Fill one rectangle with noise, unless ten draws all give one that does not fit."""
    _, height, width = image.shape
    for _ in range(10):
        area, aspect = random.uniform(*shares) * height * width, math.exp(random.uniform(*np.log(aspects)))
        rows, columns = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if rows < height and columns < width:
            top, left = random.integers(height - rows + 1), random.integers(width - columns + 1)
            generator = torch.Generator(image.device).manual_seed(int(random.integers(2**62)))
            noise = torch.rand(3, rows, columns, generator=generator, device=image.device)
            image[:, top : top + rows, left : left + columns] = noise
            return
