"""Which anchors and regions learn what.

B is the number of images, N of anchors or regions per image, and M of boxes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewbox.core.batches import Batched, Targets
from fewbox.core.geometry import EPSILON, area, intersection, planar

REGIONS_PER_OBJECT = 5  # that a head needs to look at
POSITIVE_SHARE = 0.25  # of a sample, at most
INSIDE_IGNORED = 0.5  # a region with this share of its area in an ignored box is not background
TIE = 1e-5  # IoUs this close are equal


@dataclass(frozen=True)
class Assignment(Batched):
    """(B, N) each. A region that is neither positive nor negative learns nothing."""

    matched: Tensor  # the index of the taught box that it overlaps most; -1 in an image with none
    positive: Tensor
    negative: Tensor

    def objectness_weights(self, targets: Targets) -> Tensor:
        """Objectness knows no classes, so background counts by the share of them known to be absent."""
        return self.positive + self.negative * targets.negatives.float().mean(1, keepdim=True)


def regions_for(crowd: int) -> int:
    """How many regions of an image are looked at, where a crowded image has so many objects."""
    return min(max(100, REGIONS_PER_OBJECT * crowd), 2000)


def assign(regions: Tensor, targets: Targets, low: float, high: float, rescue: bool = False) -> Assignment:
    """Positive from IoU `high` on, negative under `low`. With `rescue`, so is each box's best region."""
    truth, regions = targets.boxes, planar(regions)
    areas, shared = area(regions), intersection(truth.boxes[:, :, None], regions[:, None])
    overlaps = shared / (area(truth.boxes)[..., None] + EPSILON + areas[:, None] - shared)  # (B, M, N)
    ignored = (truth.present & truth.ignored)[..., None]
    in_doubt = ((overlaps * ignored).amax(1) >= low) | ((shared * ignored).amax(1) > INSIDE_IGNORED * areas)

    best, matched = overlaps.masked_fill_(~truth.is_target[..., None], -1).max(1)
    positive = best >= high
    if rescue:
        positive |= (overlaps - overlaps.amax(2, keepdim=True).clamp(min=2 * TIE)).amax(1) > -TIE
    negative = ~positive & (best < low) & ~in_doubt & (areas > 0) & targets.negatives.any(1, keepdim=True)
    return Assignment(matched.where(best >= 0, -1), positive, negative)


def sample_balanced(assigned: Assignment, count: int) -> Tensor:
    """(B, count) indices: random positives up to their share, then negatives, then the others."""
    noise = torch.rand(assigned.positive.shape, device=assigned.positive.device)
    count = min(count, noise.shape[1])
    first = noise.where(assigned.positive, -1).topk(max(1, int(count * POSITIVE_SHARE))).indices
    rank = noise + assigned.negative - assigned.positive.float()  # the other positives come last
    return rank.scatter_add(1, first, 4.0 * assigned.positive.gather(1, first)).topk(count).indices
