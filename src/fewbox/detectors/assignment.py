"""Which location of a dense detector learns which box.

B is the number of images, P of locations, and M of boxes. Each rule gives the (B, P) index of the box
of each location, or -1.
"""

import torch
from torch import Tensor

from fewbox.batches import BoxBatch
from fewbox.geometry import area, centers, iou, planar, sides, take

CENTER_RADIUS = 1.5  # strides
BEST_LOCATIONS = 10  # for each box


def holds(boxes: Tensor, points: Tensor) -> Tensor:
    """(B, M, P) whether a location is strictly inside a box."""
    (x, y), (left, top, right, bottom) = planar(points)[:, None].unbind(-1), boxes[:, :, None].unbind(-1)
    return torch.minimum(torch.minimum(x - left, right - x), torch.minimum(y - top, bottom - y)) > 0


def center_offsets(boxes: Tensor, points: Tensor) -> Tensor:
    """(2, B, M, P) how far each location is from the centre of each box, along x and along y."""
    return (points.movedim(-1, 0).contiguous()[:, :, None] - centers(boxes).movedim(-1, 0)[..., None]).abs()


def near_center(points: Tensor, strides: Tensor, boxes: Tensor, radius: float = CENTER_RADIUS) -> Tensor:
    """(B, M, P) whether a location is within `radius` strides of the centre of a box."""
    return torch.maximum(*center_offsets(boxes, points)) <= radius * strides[:, None]


def assign_by_range(points: Tensor, ranges: Tensor, truth: BoxBatch, allowed: Tensor | bool = True) -> Tensor:
    """FCOS: a location learns the smallest box that holds it and whose farthest edge is in its range."""
    farthest = torch.maximum(
        *center_offsets(truth.boxes, points) + sides(truth.boxes).movedim(-1, 0)[..., None] / 2
    )
    least, most = planar(ranges)[:, None].unbind(-1)
    fits = holds(truth.boxes, points) & (farthest >= least) & (farthest <= most)
    areas = area(truth.boxes)[..., None].where(fits & truth.taught[..., None] & allowed, torch.inf)
    smallest, index = areas.min(1)
    return index.where(smallest.isfinite(), -1)


def assign_by_quality(
    points: Tensor, strides: Tensor, predicted: Tensor, probabilities: Tensor, truth: BoxBatch
) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment: a box takes the locations that already classify and place it best.

    Also gives each location's (B, P) class target: its alignment, scaled so that the best location of a
    box gets the best IoU reached on that box.
    """
    finest = strides.where(strides == strides.amin(1, keepdim=True), -1)
    closest = near_center(points, finest, truth.boxes, 0.5)  # for boxes under a stride
    allowed = (holds(truth.boxes, points) | closest) & truth.taught[..., None]  # (B, M, P)

    overlaps = iou(truth.boxes[:, :, None], planar(predicted)[:, None]).clamp(min=1e-3) * allowed
    own_class = take(probabilities.mT.clamp(min=1e-6).contiguous(), truth.labels.clamp(min=0))
    alignment = own_class * (overlaps**3) ** 2  # torch has quick paths for squares and cubes only
    least = alignment.topk(min(BEST_LOCATIONS, alignment.shape[2])).values[..., -1:]
    overlaps = overlaps * (alignment >= least)

    best, index = overlaps.max(1)  # a location claimed twice goes to the box that it overlaps more
    owned = overlaps == best[:, None]
    overlaps, alignment = overlaps * owned, alignment * (owned & (overlaps > 0))
    scale = overlaps.amax(2, keepdim=True) / alignment.amax(2, keepdim=True).clamp(min=1e-30)
    return index.where(best > 0, -1), (alignment * scale).amax(1)
