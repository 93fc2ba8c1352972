"""Box geometry on tensors. Boxes are (..., 4) as in `fewbox.core.boxes`, and leading dimensions broadcast."""

import torch
from torch import Tensor

EPSILON = 1e-7


def sides(boxes: Tensor) -> Tensor:
    """(..., 2) width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared = intersection(a, b)
    return shared / (area(a) + area(b) - shared + EPSILON)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU, less the share of the enclosing box that neither covers."""
    shared = intersection(a, b)
    union = area(a) + area(b) - shared + EPSILON
    hull = area(torch.cat([torch.minimum(a, b)[..., :2], torch.maximum(a, b)[..., 2:]], -1)) + EPSILON
    return shared / union - (hull - union) / hull


def edge_distances(points: Tensor, boxes: Tensor) -> Tensor:
    """(..., 4) from points (x, y) to the left, top, right and bottom edges; all positive inside."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def boxes_around(points: Tensor, distances: Tensor) -> Tensor:
    """The inverse of `edge_distances`."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Cut (B, M, 4) boxes to their images' (B, 2) width and height."""
    return torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])


def planar(boxes: Tensor) -> Tensor:
    """The same boxes with each coordinate in one run of memory, so that work on all pairs vectorises."""
    return boxes.movedim(-1, 0).contiguous().movedim(0, -1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick from (B, M, ...) values by a (B, N) index, image by image."""
    return values[torch.arange(index.shape[0], device=index.device)[:, None], index]
