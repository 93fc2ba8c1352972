"""Box voting: averaging the predictions around each box that NMS kept, over one view of an image or several.

B is the number of images, M of boxes, and P of predictions.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import iou, take
from fewbox.models.suppression import PREDICTIONS_PER_OBJECT, Candidates, suppress, top_scores

USUAL_VOTERS = 500  # per image and view
FUSING_IOU = 0.6


def box_votes(
    boxes: Tensor, labels: Tensor, candidates: Candidates, least_iou: float, limit: int
) -> tuple[Tensor, Tensor]:
    """The (B, M, P) score that each prediction gives to each box that it overlaps, and its (B, P, 4) box."""
    ranks, probabilities = candidates.scores.amax(-1), candidates.class_scores.amax(-1)
    best, index = top_scores(ranks, probabilities, USUAL_VOTERS, PREDICTIONS_PER_OBJECT * limit)
    voters, scores = take(candidates.boxes, index), take(candidates.scores, index) * (best[..., None] > 0)
    own_class = take(scores.transpose(1, 2), labels.clamp(min=0))
    return own_class * (iou(boxes[:, :, None], voters[:, None]) >= least_iou), voters


def mean_box(boxes: Tensor, votes: Tensor, voters: Tensor) -> Tensor:
    """Weighted by the squares of the votes. A box with no voter stays."""
    with torch.autocast(boxes.device.type, enabled=False):  # 16 bits cannot hold a pixel position
        weights = votes**2
        return (weights @ voters + 1e-9 * boxes) / (weights.sum(-1, keepdim=True) + 1e-9)


def vote(boxes: Tensor, labels: Tensor, candidates: Candidates, least_iou: float, limit: int) -> Tensor:
    """Better placed (B, M, 4) boxes. `limit` is the most that an image may have."""
    return mean_box(boxes, *box_votes(boxes, labels, candidates, least_iou, limit)) if least_iou else boxes


def fuse(views: Sequence[Candidates], floor: float, nms_iou: float, limit: int) -> BoxBatch:
    """One set of boxes from several views in one frame. A box's score is its mean over the views."""
    found = suppress(views[0].map(lambda *parts: torch.cat(parts, 1), *views[1:]), floor, nms_iou, limit)
    if len(views) == 1:
        return found
    votes, voters = zip(
        *(box_votes(found.boxes, found.labels, view, FUSING_IOU, limit) for view in views), strict=True
    )
    # A prediction lends its score only to the best box of that class, or a duplicate would rise with it.
    same_class = (found.labels[:, :, None] == found.labels[:, None]).tril(-1).float()
    scores = [own.where(same_class @ (own > 0).float() == 0, 0).amax(-1) for own in votes]
    boxes = mean_box(found.boxes, torch.cat(votes, 2), torch.cat(voters, 1))
    return replace(found, boxes=boxes, scores=torch.stack(scores).mean(0))
