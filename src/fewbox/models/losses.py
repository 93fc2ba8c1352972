"""Loss equations that more than one detector uses. None of them reduces over its leading dimensions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_UNCERTAINTY = 0.01  # keeps 1 / δ² finite


def edge_uncertainty(logits: Tensor) -> Tensor:
    """δ, a standard deviation in the units of the box output."""
    return logits.float().sigmoid().clamp(min=LEAST_UNCERTAINTY)


def npll(predicted: Tensor, target: Tensor, uncertainty: Tensor, iou: Tensor) -> Tensor:
    """Negative power log-likelihood of (..., 4) edges, weighted by the (...) IoU of their boxes."""
    per_edge = (predicted - target) ** 2 / (2 * uncertainty**2) + uncertainty.log()
    return iou.detach() * (per_edge.sum(-1) + 2 * math.log(2 * math.pi))


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy against targets from 0 to 1, weighted by the squared error."""
    cross_entropy = binary_cross_entropy(logits, targets)
    return cross_entropy * (logits.sigmoid() - targets) ** 2


def focal_loss(logits: Tensor, targets: Tensor, alpha: float = 0.25) -> Tensor:
    """The sigmoid focal loss with γ = 2, which is the above with α on positives and 1 - α on the rest."""
    return torch.where(targets > 0, alpha, 1 - alpha) * quality_focal_loss(logits, targets)
