"""Non-maximum suppression (NMS): from all of a detector's predictions to a few boxes per image."""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from fewbox.core.batches import Batched, BoxBatch
from fewbox.core.geometry import clip, take

USUAL_CANDIDATES = 2000  # per image; NMS is quadratic in them
LIKELY = 0.1  # a prediction with a higher probability may be an object, so no limit for speed drops it
PREDICTIONS_PER_OBJECT = 20  # bounds the work on a model that finds everything likely


@dataclass(frozen=True)
class Candidates(Batched):
    """P predictions per image, for K classes."""

    boxes: Tensor  # (B, P, 4)
    class_scores: Tensor  # (B, P, K) the probability of each class
    scores: Tensor  # (B, P, K) what ranks the boxes; it may take their quality into account
    uncertainty: Tensor  # (B, P, 4) δ of each edge; 0 if the detector has none

    def clipped(self, sizes: Tensor) -> Self:
        return replace(self, boxes=clip(self.boxes, sizes))

    def ranked_by(self, scores: Tensor) -> Self:
        return replace(self, scores=scores)


def read_size(size: Tensor) -> int:
    """A size that depends on the data. In an exported graph it stays a value of the graph."""
    number = cast(int, size.item())
    if torch.compiler.is_exporting():
        torch._check(number >= 2)  # the tracer has other rules for sizes of 0 and 1
    return number


def top_scores(scores: Tensor, probabilities: Tensor, usual: int, most: int) -> tuple[Tensor, Tensor]:
    """The `usual` best of (B, N) scores, padded with 0, and their indices.

    A crowded image keeps as many as it has likely `probabilities`, up to `most`.
    """
    counts = (probabilities > LIKELY).sum(1, keepdim=True).clamp(max=most).clamp(min=usual)
    if most > usual:
        best, index = scores.topk(read_size(counts.max().clamp(max=scores.shape[1])))
    else:
        best, index = scores.topk(torch.sym_min(usual, scores.shape[1]))
    return best.where(torch.arange(best.shape[1], device=best.device) < counts, 0), index


@torch.library.custom_op("fewbox::greedy_nms", mutates_args=())
def greedy_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, limit: int) -> Tensor:
    """(B, limit) indices of the (B, N) boxes that no better one of their group overlaps, best first.

    A score of 0 is never kept, and -1 is padding. It is one operator, so that export can translate it.
    """
    table = torch.cat([boxes, torch.stack([scores, groups], -1)], -1)
    if table.shape[1] <= USUAL_CANDIDATES:  # one copy to the host beats a wait on the device for each image
        table = table.cpu()
    lowest = table[..., :4].min()  # batched_nms keeps groups apart by offsets that need coordinates over 0
    kept = torch.full((len(table), limit), -1, device=table.device)
    for image, image_table in enumerate(table):
        slots = image_table[:, 4].nonzero()[:, 0]
        entries = image_table[slots]
        best = slots[batched_nms(entries[:, :4] - lowest, entries[:, 4], entries[:, 5].long(), iou)[:limit]]
        kept[image, : len(best)] = best
    return kept.to(boxes.device)


@greedy_nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, limit: int) -> Tensor:
    return groups.new_empty(boxes.shape[0], limit)


def nms_indices(candidates: Candidates, floor: float, iou: float, limit: int) -> tuple[Tensor, Tensor]:
    """Per-class NMS. Gives (B, M) indices of predictions and their labels, best first, padded with -1."""
    classes = candidates.scores.shape[-1]
    scores = candidates.scores.detach().where(candidates.class_scores > floor, 0).flatten(1)
    most = PREDICTIONS_PER_OBJECT * limit
    scores, index = top_scores(scores, candidates.class_scores.flatten(1), USUAL_CANDIDATES, most)
    rows, labels = index // classes, index % classes
    boxes = take(candidates.boxes.detach(), rows)
    kept = greedy_nms(boxes, scores * (boxes[..., 2:] > boxes[..., :2]).all(-1), labels, iou, limit)
    if not torch.compiler.is_exporting():  # an exported graph keeps all of the padding
        kept = kept[:, : max(1, int((kept >= 0).sum(1).max()))]
    return take(rows, kept), take(labels, kept).where(kept >= 0, -1)


def suppress(candidates: Candidates, floor: float, iou: float, limit: int) -> BoxBatch:
    """The best boxes of each image whose class probability is over `floor`."""
    return gather(candidates, *nms_indices(candidates, floor, iou, limit))


def gather(candidates: Candidates, rows: Tensor, labels: Tensor) -> BoxBatch:
    classes = candidates.scores.shape[-1]
    scores = candidates.scores.flatten(1).gather(1, rows * classes + labels.clamp(min=0))
    found = BoxBatch.of(take(candidates.boxes, rows), labels)
    return replace(found, scores=scores.where(labels >= 0, 0), uncertainty=take(candidates.uncertainty, rows))
