"""Averaging the predictions around each box that survived NMS, over one view of an image or several.

B is the number of images, M of boxes, and P of predictions.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fewbox.batches import BoxBatch
from fewbox.detectors.suppression import Candidates, suppress
from fewbox.geometry import iou, take

MOST_VOTERS = 500  # per image and view
FUSING_IOU = 0.6


def ballots(boxes: Tensor, labels: Tensor, candidates: Candidates, least_iou: float) -> tuple[Tensor, Tensor]:
    """The (B, M, P) score that each prediction gives to each box that it overlaps, and its (B, P, 4) box."""
    count = torch.sym_min(MOST_VOTERS, candidates.scores.shape[1])
    best = candidates.scores.amax(-1).topk(count).indices
    voters, scores = take(candidates.boxes, best), take(candidates.scores, best)
    own_class = take(scores.transpose(1, 2), labels.clamp(min=0))
    return own_class * (iou(boxes[:, :, None], voters[:, None]) >= least_iou), voters


def mean_box(boxes: Tensor, votes: Tensor, voters: Tensor) -> Tensor:
    """Weighted by the squares of the votes. A box with no voter stays."""
    with torch.autocast(boxes.device.type, enabled=False):  # 16 bits cannot hold a pixel position
        weights = votes**2
        return (weights @ voters + 1e-9 * boxes) / (weights.sum(-1, keepdim=True) + 1e-9)


def vote(boxes: Tensor, labels: Tensor, candidates: Candidates, least_iou: float) -> Tensor:
    """Better placed (B, M, 4) boxes."""
    return mean_box(boxes, *ballots(boxes, labels, candidates, least_iou)) if least_iou else boxes


def fuse(views: Sequence[Candidates], floor: float, nms_iou: float, limit: int) -> BoxBatch:
    """One set of boxes from several views in one frame. A box's score is its mean over the views."""
    found = suppress(views[0].map(lambda *parts: torch.cat(parts, 1), *views[1:]), floor, nms_iou, limit)
    if len(views) == 1:
        return found
    votes, voters = zip(
        *(ballots(found.boxes, found.labels, view, FUSING_IOU) for view in views), strict=True
    )
    # A prediction lends its score only to the best box of that class, or a duplicate would rise with it.
    same_class = (found.labels[:, :, None] == found.labels[:, None]).tril(-1).float()
    scores = [own.where(same_class @ (own > 0).float() == 0, 0).amax(-1) for own in votes]
    boxes = mean_box(found.boxes, torch.cat(votes, 2), torch.cat(voters, 1))
    return replace(found, boxes=boxes, scores=torch.stack(scores).mean(0))
