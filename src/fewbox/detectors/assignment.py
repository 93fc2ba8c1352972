"""Which location of a dense detector learns which box.

B is the number of images, P of locations, and M of boxes. Each rule gives the (B, P) index of the box
of each location, or -1.
"""

import torch
from torch import Tensor

from fewbox.batches import BoxBatch
from fewbox.geometry import area, centers, iou

CENTER_RADIUS = 1.5  # strides
BEST_LOCATIONS = 10  # for each box


def nearest_and_farthest_edge(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Two (B, P, M) distances in pixels. The nearest is positive only strictly inside the box."""
    x, y = points[:, :, None, 0], points[:, :, None, 1]
    left, top, right, bottom = boxes[:, None].unbind(-1)
    nearest = torch.minimum(torch.minimum(x - left, right - x), torch.minimum(y - top, bottom - y))
    farthest = torch.maximum(torch.maximum(x - left, right - x), torch.maximum(y - top, bottom - y))
    return nearest, farthest


def near_center(points: Tensor, strides: Tensor, boxes: Tensor, radius: float = CENTER_RADIUS) -> Tensor:
    """(B, P, M) whether a location is within `radius` strides of the centre of a box."""
    offsets = (points[:, :, None] - centers(boxes)[:, None]).abs()
    return torch.maximum(offsets[..., 0], offsets[..., 1]) <= radius * strides[:, :, None]


def assign_by_range(points: Tensor, ranges: Tensor, truth: BoxBatch, allowed: Tensor | bool = True) -> Tensor:
    """FCOS: a location learns the smallest box that holds it and whose farthest edge is in its range."""
    nearest, farthest = nearest_and_farthest_edge(points, truth.boxes)
    fits = (nearest > 0) & (farthest >= ranges[..., :1]) & (farthest <= ranges[..., 1:])
    areas = area(truth.boxes)[:, None].where(fits & truth.taught[:, None] & allowed, torch.inf)
    smallest, index = areas.min(-1)
    return index.where(smallest.isfinite(), -1)


def assign_by_quality(
    points: Tensor, strides: Tensor, predicted: Tensor, probabilities: Tensor, truth: BoxBatch
) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment: a box takes the locations that already classify and place it best.

    Also gives each location's (B, P) class target: its alignment, scaled so that the best location of a
    box gets the best IoU reached on that box.
    """
    inside = nearest_and_farthest_edge(points, truth.boxes)[0] > 0
    finest = strides == strides.amin(1, keepdim=True)
    closest = near_center(points, strides, truth.boxes, 0.5) & finest[..., None]  # for boxes under a stride
    allowed = (inside | closest) & truth.taught[:, None]

    overlaps = iou(predicted[:, :, None], truth.boxes[:, None]).clamp(min=1e-3) * allowed
    labels = truth.labels.clamp(min=0)[:, None].expand_as(overlaps)
    alignment = probabilities.gather(2, labels).clamp(min=1e-6) * overlaps**6
    least = alignment.topk(min(BEST_LOCATIONS, alignment.shape[1]), dim=1).values[:, -1:]
    overlaps = overlaps * (alignment >= least)

    best, index = overlaps.max(-1)  # a location claimed twice goes to the box that it overlaps more
    owned = (overlaps == best[..., None]) & (overlaps > 0)
    alignment = alignment * owned
    scale = (overlaps * owned).amax(1, keepdim=True) / alignment.amax(1, keepdim=True).clamp(min=1e-30)
    return index.where(best > 0, -1), (alignment * scale).amax(-1)
