"""Strong views that mask, move or join images, made on the device after the teacher has labelled them.

B is the number of images, and M of boxes. Each box keeps whatever else is known of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.core.batches import PADDING_GREY, Images, Targets
from fewbox.core.geometry import EPSILON, area, centers, clip, edge_distances, sides, take
from fewbox.datasets.dataset import LEAST_VISIBLE
from fewbox.loading.views import Views

# The largest shift, in sides, and the largest angle.
IMAGE_WARP, BOX_WARP = (0.1, math.radians(30)), (0.05, math.radians(10))
MASK_SQUARE = 16  # pixels
TILES = 4  # of a mosaic
Batch = TypeVar("Batch", Images, Targets)


def mask(images: Images, targets: Targets, most: float, stride: int) -> tuple[Images, Targets]:
    """Hide a share of each image's squares, drawn from 0 to `most`. `stride` is pixels for each entry."""
    pixels, repeats = images.pixels, MASK_SQUARE // stride
    count, _, height, width = pixels.shape
    luck = torch.rand(count, 1, height // repeats, width // repeats, device=pixels.device)
    shown = (luck >= most * torch.rand_like(luck[..., :1, :1])).float()
    ignored = targets.boxes.ignored | (share_shown(targets.boxes.boxes, shown[:, 0]) < LEAST_VISIBLE)
    shown = F.interpolate(shown, (height, width)).to(pixels.dtype)
    pixels = pixels * shown + PADDING_GREY * (1 - shown) if stride == 1 else pixels * shown
    return replace(images, pixels=pixels), replace(targets, boxes=replace(targets.boxes, ignored=ignored))


def share_shown(boxes: Tensor, shown: Tensor) -> Tensor:
    """(B, M) how much of each box lies in the squares that are 1 in a (B, rows, columns) grid."""

    def shares(axis: int, squares: int) -> Tensor:  # (B, M, squares) of the box's side
        lines = MASK_SQUARE * torch.arange(squares + 1, device=boxes.device)
        covered = lines.clamp(boxes[..., axis, None], boxes[..., axis + 2, None]).diff()
        return covered / covered.sum(-1, keepdim=True).clamp(min=EPSILON)

    return (shares(1, shown.shape[1]) @ shown * shares(0, shown.shape[2])).sum(-1)


def following(batch: Batch, places: int) -> Batch:
    """For each image, the one so many places after it."""
    return batch.map(lambda tensor: tensor.roll(-places, 0))


def joined(targets: Targets, other: Targets, chosen: Tensor) -> Targets:
    """Add another image's boxes to the (B,) chosen images. A class is absent only if it is so in both."""
    boxes = targets.boxes.union(other.boxes.where(chosen[:, None]))
    return replace(targets, boxes=boxes, negatives=targets.negatives & (other.negatives | ~chosen[:, None]))


def mixup(
    images: Images, targets: Targets, chosen: Tensor, other: Images, other_targets: Targets
) -> tuple[Images, Targets]:
    """Blend each of the (B,) chosen images with its partner, half and half."""
    pixels = images.pixels.lerp(other.pixels, 0.5 * chosen.view(-1, 1, 1, 1).to(images.pixels.dtype))
    sizes = images.sizes.maximum(other.sizes * chosen[:, None])
    return Images(pixels, sizes), joined(targets, other_targets, chosen)


def mosaic(images: Images, targets: Targets, chosen: Tensor) -> tuple[Images, Targets]:
    """Tile each of the (B,) chosen images with the next three, row by row and at half their size."""
    height, width = images.pixels.shape[2:]
    small, pixels = F.avg_pool2d(images.pixels, 2), torch.empty_like(images.pixels)
    own = targets.boxes.boxes
    mixed = replace(targets, boxes=replace(targets.boxes, boxes=(own / 2).where(chosen[:, None, None], own)))
    for tile, (x, y) in enumerate([(0, 0), (width // 2, 0), (0, height // 2), (width // 2, height // 2)]):
        pixels[:, :, y : y + height // 2, x : x + width // 2] = small.roll(-tile, 0)
        if tile:
            other = following(targets, tile)
            boxes = other.boxes.boxes / 2 + own.new_tensor([x, y, x, y])
            mixed = joined(mixed, replace(other, boxes=replace(other.boxes, boxes=boxes)), chosen)
    sizes = images.sizes.new_tensor([width, height]).where(chosen[:, None], images.sizes)
    return Images(pixels.where(chosen.view(-1, 1, 1, 1), images.pixels), sizes), mixed


def partners_for(mosaics: float, mixups: float) -> int:
    """How many of the images that follow one may be mixed into it."""
    return (TILES - 1) * bool(mosaics) + bool(mixups)


def mix(
    images: Images, targets: Targets, mosaics: float, mixups: float, seeds: Sequence[int] = ()
) -> tuple[Images, Targets]:
    """Mosaic and then Mixup, each with its chance for every image. None shows an image twice.

    With `seeds`, an image's luck is its own, whatever else is in the batch.
    """
    count, device = len(images), images.pixels.device

    def draw(chance: float, turn: int) -> Tensor:
        if not seeds:
            return torch.rand(count, device=device) < chance
        return torch.tensor([np.random.default_rng([seed, turn]).random() < chance for seed in seeds]).to(
            device
        )

    plain, tiled = (images, targets), None
    if mosaics and count >= TILES:
        images, targets = mosaic(images, targets, tiled := draw(mosaics, 1))
    if mixups and count > 1:
        chosen, places = draw(mixups, 2), min(partners_for(mosaics, mixups), count - 1)
        if tiled is not None and places < TILES:  # the partner is one of the tiles
            chosen &= ~tiled
        images, targets = mixup(
            images, targets, chosen, following(plain[0], places), following(plain[1], places)
        )
    return plain if images is plain[0] else (images, replace(targets, boxes=targets.boxes.compact()))


def mix_views(
    views: Views, images: Images, targets: Targets, mosaics: float, mixups: float
) -> tuple[Images, Targets]:
    """Mix one view of some images, and drop the partners. So a part of a batch is as it is in the whole."""
    images, targets = mix(images, targets, mosaics, mixups, views.seeds)
    own = slice(len(images) - views.partners)
    return (images[own], targets[own]) if views.partners else (images, targets)


@dataclass(frozen=True)
class Warp:
    """STAC's geometric change: one shift, rotation or shear of each image, or of what one box holds."""

    amounts: Tensor  # (B, 5) shift along x and y, rotation, shear along x and y; at most one is not 0
    windows: Tensor  # (B, 4) what is changed, about its centre
    whole: Tensor  # (B,) the window is the image, so that boxes move too

    @classmethod
    def random(cls, images: Images, targets: Targets, within_box: float = 0) -> Self:
        """`within_box` is the chance that only a box is changed, where there is one."""
        boxes, (kind, amount, place) = targets.boxes, torch.rand(3, len(images), device=images.sizes.device)
        whole = (place >= within_box) | ~boxes.is_target.any(1)
        one_box = take(boxes.boxes, (torch.rand_like(boxes.scores) + boxes.is_target).argmax(1, keepdim=True))
        limits = amount.new_tensor([[shift] * 2 + [angle] * 3 for shift, angle in (BOX_WARP, IMAGE_WARP)])
        amounts = limits[whole.long()] * F.one_hot((5 * kind).long(), 5) * (2 * amount[:, None] - 1)
        return cls(amounts, F.pad(images.sizes, (2, 0)).where(whole[:, None], one_box[:, 0]), whole)

    def inverse(self) -> Self:
        return replace(self, amounts=-self.amounts)

    def points(self, points: Tensor) -> Tensor:
        """Where (B, N, 2) points go."""
        center, shift = centers(self.windows)[:, None], (self.amounts[:, :2] * sides(self.windows))[:, None]
        (x, y), (turn, x_shear, y_shear) = (points - center).unbind(-1), self.amounts[:, 2:, None].unbind(1)
        new_x = x * turn.cos() + y * (x_shear.tan() - turn.sin())
        new_y = y * turn.cos() + x * (y_shear.tan() + turn.sin())
        return torch.stack([new_x, new_y], -1) + center + shift

    def boxes(self, boxes: Tensor) -> Tensor:
        """The hulls of where (B, M, 4) boxes go."""
        corners = boxes[..., [0, 1, 2, 1, 0, 3, 2, 3]].reshape(len(boxes), -1, 2)
        moved = self.points(corners).unflatten(1, (-1, 4))
        return torch.cat([moved.amin(2), moved.amax(2)], -1).where(self.whole[:, None, None], boxes)

    def images(self, images: Images) -> Images:
        count, _, height, width = images.pixels.shape
        x, y = (torch.arange(side, device=images.pixels.device) + 0.5 for side in (width, height))
        points = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).view(1, -1, 2)
        inside = edge_distances(points, self.windows[:, None]).amin(-1, keepdim=True) > 0
        sources = self.inverse().points(points).where(inside, points)
        grid = (2 * sources / x.new_tensor([width, height]) - 1).view(count, height, width, 2)
        pixels = F.grid_sample(images.pixels - PADDING_GREY, grid, align_corners=False) + PADDING_GREY
        return replace(images, pixels=pixels.contiguous(memory_format=torch.channels_last))

    def targets(self, targets: Targets, sizes: Tensor) -> Targets:
        moved = self.boxes(targets.boxes.boxes)
        shown = clip(moved, sizes)
        ignored = targets.boxes.ignored | (area(shown) <= LEAST_VISIBLE * area(moved))
        return replace(targets, boxes=replace(targets.boxes, boxes=shown, ignored=ignored))
