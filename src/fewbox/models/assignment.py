"""Which location of a dense detector learns which box.

B is the number of images, P of locations, and M of boxes. Each rule gives the (B, P) index of the box
of each location, or -1.
"""

import torch
from torch import Tensor

from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import area, boxes_around, centers, iou, planar, sides, take

CENTER_RADIUS = 1.5  # strides
BEST_LOCATIONS = 10  # for each box


def points_in_boxes(boxes: Tensor, points: Tensor) -> Tensor:
    """(B, M, P) whether a location is strictly inside a box."""
    (x, y), (left, top, right, bottom) = planar(points)[:, None].unbind(-1), boxes[:, :, None].unbind(-1)
    return (x > left) & (x < right) & (y > top) & (y < bottom)


def near_center(points: Tensor, strides: Tensor, boxes: Tensor, radius: float = CENTER_RADIUS) -> Tensor:
    """(B, M, P) whether a location is within `radius` strides of the centre of a box."""
    squares = boxes_around(points, radius * strides[..., None].expand(-1, -1, 4))
    (x, y), (left, top, right, bottom) = (
        centers(boxes)[:, :, None].unbind(-1),
        planar(squares)[:, None].unbind(-1),
    )
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)


def assign_by_range(points: Tensor, ranges: Tensor, truth: BoxBatch, allowed: Tensor) -> Tensor:
    """FCOS: a location learns the smallest box that (B, M, P) allows with its farthest edge in range."""
    offsets = points.movedim(-1, 0).contiguous()[:, :, None] - centers(truth.boxes).movedim(-1, 0)[..., None]
    farthest = torch.maximum(*offsets.abs() + sides(truth.boxes).movedim(-1, 0)[..., None] / 2)
    least, most = planar(ranges)[:, None].unbind(-1)
    fits = allowed & (farthest >= least) & (farthest <= most)
    areas = area(truth.boxes)[..., None].where(fits & truth.is_target[..., None], torch.inf)
    smallest, index = areas.min(1)
    return index.where(smallest.isfinite(), -1)


def assign_by_quality(
    points: Tensor, strides: Tensor, predicted: Tensor, probabilities: Tensor, truth: BoxBatch, inside: Tensor
) -> tuple[Tensor, Tensor]:
    """Task-aligned assignment: a box takes the locations that already classify and place it best.

    Also gives each location's (B, P) class target: its alignment, scaled so that the best location of a
    box gets the best IoU reached on that box.
    """
    finest = strides.where(strides == strides.amin(1, keepdim=True), -1)
    closest = near_center(points, finest, truth.boxes, 0.5)  # for boxes under a stride
    allowed = (inside | closest) & truth.is_target[..., None]  # (B, M, P)

    overlaps = iou(truth.boxes[:, :, None], planar(predicted)[:, None]).clamp_(min=1e-3).where(allowed, 0)
    own_class = take(probabilities.mT.clamp(min=1e-6).contiguous(), truth.labels.clamp(min=0))
    alignment = overlaps.pow(3).square_().mul_(own_class)  # torch has quick paths for squares and cubes only
    alignment, chosen = alignment.topk(min(BEST_LOCATIONS, alignment.shape[2]))  # (B, M, BEST_LOCATIONS)
    overlaps = overlaps.gather(2, chosen)

    def largest_at_each_location(values: Tensor) -> Tensor:
        return torch.zeros_like(strides).scatter_reduce(1, chosen.flatten(1), values.flatten(1), "amax")

    # A location claimed twice goes to the box that it overlaps more, or of equal ones to the first.
    best = largest_at_each_location(overlaps)
    owned = (overlaps == take(best, chosen.flatten(1)).view_as(overlaps)) & (overlaps > 0)
    from_last = torch.arange(chosen.shape[1], 0, -1.0, device=chosen.device)[:, None]
    index = chosen.shape[1] - largest_at_each_location(from_last * owned).long()
    overlaps, alignment = overlaps * owned, alignment * owned
    scale = overlaps.amax(2, keepdim=True) / alignment.amax(2, keepdim=True).clamp(min=1e-30)
    return index.where(best > 0, -1), largest_at_each_location(alignment * scale)
