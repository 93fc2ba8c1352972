"""Which anchors and regions learn what.

B is the number of images, N of anchors or regions per image, and M of boxes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewbox.batches import Batched, BoxBatch, Targets
from fewbox.geometry import EPSILON, area, intersection, planar

POSITIVE_SHARE = 0.25  # of a sample, at most
INSIDE_IGNORED = 0.5  # a place with this share of its area in an ignored box is not background
TIE = 1e-5  # IoUs this close are equal


@dataclass(frozen=True)
class Roles(Batched):
    """(B, N) each. A place that is neither positive nor negative learns nothing."""

    nearest: Tensor  # the index of the taught box that it overlaps most; -1 in an image with none
    positive: Tensor
    negative: Tensor


def regions_for(crowd: int) -> int:
    """How many regions of an image are looked at, where a crowded image has so many objects."""
    return min(max(100, 5 * crowd), 2000)


def assign(places: Tensor, targets: Targets, low: float, high: float, rescue: bool = False) -> Roles:
    """Positive from IoU `high` on, negative under `low`. With `rescue`, so is each box's best place."""
    # Image by image, since (B, M, N) is gigabytes for the anchors of large images.
    rows = [assign_in_image(own, targets.boxes[i], low, high, rescue) for i, own in enumerate(places)]
    nearest, positive, clear = (torch.stack(part) for part in zip(*rows, strict=True))
    return Roles(nearest, positive, clear & targets.negatives.any(1, keepdim=True))


def assign_in_image(
    places: Tensor, truth: BoxBatch, low: float, high: float, rescue: bool
) -> tuple[Tensor, Tensor, Tensor]:
    places = planar(places)
    own, shared = area(places), intersection(truth.boxes[:, None], places)  # (N,) and (M, N)
    overlaps = shared / (area(truth.boxes)[:, None] + EPSILON + own - shared)
    ignored = (truth.present & truth.ignored)[:, None]
    in_doubt = ((overlaps * ignored).amax(0) >= low) | ((shared * ignored).amax(0) > INSIDE_IGNORED * own)

    best, nearest = overlaps.masked_fill_(~truth.taught[:, None], -1).max(0)
    positive = best >= high
    if rescue:
        positive |= (overlaps - overlaps.amax(1, keepdim=True).clamp(min=2 * TIE)).amax(0) > -TIE
    clear = ~positive & (best < low) & ~in_doubt & (own > 0)
    return nearest.where(best >= 0, -1), positive, clear


def draw(roles: Roles, count: int) -> Tensor:
    """(B, count) indices: random positives up to their share, then negatives, then places with no role."""
    luck = torch.rand(roles.positive.shape, device=roles.positive.device)
    count = min(count, luck.shape[1])
    first = luck.where(roles.positive, -1).topk(max(1, int(count * POSITIVE_SHARE))).indices
    rank = luck + roles.negative - roles.positive.float()  # the other positives come last
    return rank.scatter_add(1, first, 4.0 * roles.positive.gather(1, first)).topk(count).indices
