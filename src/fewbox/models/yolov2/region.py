"""The equations of darknet's region layer.

B is the number of images, P of predictors (cells times priors), and M of boxes. A box is coded as four
numbers against its predictor: the shift of its centre from that of the cell, and the logarithms of its
sides over those of the prior.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.core.batches import Batched, BoxBatch
from fewbox.core.geometry import centers, iou, sides

LARGEST_LOG_SCALE = 10.0  # keeps a wild box finite


@dataclass(frozen=True)
class Predictors(Batched):
    """Each is (B, P, 2), in pixels."""

    points: Tensor  # the centre of the cell
    priors: Tensor  # width and height
    units: Tensor  # of the shift: the cell's side for direct location, else the prior's sides


def direct_location(logits: Tensor) -> Tensor:
    """σ(t), measured from the cell's centre, so that the box's centre stays in the cell."""
    return logits.sigmoid() - 0.5


def decode(codes: Tensor, predictors: Predictors) -> Tensor:
    """b_x = σ(t_x) + c_x and b_w = p_w · exp(t_w)."""
    center = predictors.points + codes[..., :2] * predictors.units
    half = predictors.priors * codes[..., 2:].clamp(max=LARGEST_LOG_SCALE).exp() / 2
    return torch.cat([center - half, center + half], -1)


def encode(boxes: Tensor, predictors: Predictors) -> Tensor:
    shifts = (centers(boxes) - predictors.points) / predictors.units
    return torch.cat([shifts, (sides(boxes).clamp(min=1e-3) / predictors.priors).log()], -1)


def center_in_cell(predictors: Predictors, boxes: Tensor, stride: int) -> Tensor:
    """(B, P, M) whether the centre of a box is in a predictor's cell."""
    return (predictors.points[:, :, None] // stride == centers(boxes)[:, None] // stride).all(-1)


def responsible(predictors: Predictors, truth: BoxBatch, stride: int, helper_iou: float = 1) -> Tensor:
    """(B, P) the box that each predictor learns, or -1.

    A box goes to the cell that holds its centre, and there to the prior with the closest shape, and to any
    whose shape overlaps it by over `helper_iou`. Of two boxes for one predictor, the closer in shape wins.
    """
    priors, shapes = F.pad(predictors.priors, (2, 0)), F.pad(sides(truth.boxes), (2, 0))
    eligible = center_in_cell(predictors, truth.boxes, stride) & truth.is_target[:, None]
    shape_iou = iou(priors[:, :, None], shapes[:, None]) * eligible
    is_best = torch.arange(priors.shape[1], device=priors.device)[:, None] == shape_iou.argmax(1)[:, None]
    claim, index = ((shape_iou + is_best) * (eligible & (is_best | (shape_iou > helper_iou)))).max(-1)
    return index.where(claim > 0, -1)


def coordinate_loss(codes: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """Squared error, weighted by 2 - w·h, where `shares` is the true box's sides over the image's."""
    return (2 - shares.prod(-1)) * (codes - targets).square().sum(-1) / 2


def squared_objectness_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.sigmoid() - targets).square() / 2


def prior_loss(codes: Tensor) -> Tensor:
    """Pulls a box towards its prior, in the middle of its cell."""
    return 0.01 * codes.square().sum(-1) / 2
