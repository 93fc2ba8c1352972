"""A box as offsets from an anchor or a region. All arguments are (..., 4)."""

import math

import torch
from torch import Tensor

from fewbox.core.geometry import boxes_around, centers, sides

EDGE_UNITS = 10  # in a side of the region, so that δ = 0.5 is 5% of it
LEAST_SIDE = 0.01  # pixels; keeps padding finite
MOST_GROWTH = math.log(1000 / 16)


def extent(boxes: Tensor) -> Tensor:
    return sides(boxes).clamp(min=LEAST_SIDE)


def center_deltas(anchors: Tensor, boxes: Tensor) -> Tensor:
    """The shift of the centre in sides of the anchor, and the logarithm of the sides' growth."""
    shift = (centers(boxes) - centers(anchors)) / extent(anchors)
    return torch.cat([shift, (extent(boxes) / extent(anchors)).log()], -1)


def apply_center_deltas(anchors: Tensor, deltas: Tensor) -> Tensor:
    center = centers(anchors) + deltas[..., :2] * sides(anchors)
    half = sides(anchors) * deltas[..., 2:].clamp(max=MOST_GROWTH).exp() / 2
    return boxes_around(center, torch.cat([half, half], -1))


def edge_deltas(regions: Tensor, boxes: Tensor) -> Tensor:
    """The shift of each edge, in tenths of the region's side."""
    return EDGE_UNITS * (boxes - regions) / torch.cat([extent(regions)] * 2, -1)


def apply_edge_deltas(regions: Tensor, deltas: Tensor) -> Tensor:
    return regions + deltas / EDGE_UNITS * torch.cat([sides(regions)] * 2, -1)
