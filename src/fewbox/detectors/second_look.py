"""A small head that looks again at the best boxes of a dense detector, to score and place them better.

A location judges a box from around one point. This head pools the whole box, so it can tell a box that
fits from one that does not. B is the number of images, P of dense predictions, R of regions, K of classes.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.batches import BoxBatch, Targets
from fewbox.classes.space import ClassSpace
from fewbox.detectors.base import Loss, Losses
from fewbox.detectors.regions.coding import apply_edge_deltas, edge_deltas
from fewbox.detectors.regions.pooling import BINS, Cells, level_for, roi_align
from fewbox.detectors.regions.sampling import assign
from fewbox.detectors.suppression import Candidates, greedy_nms
from fewbox.geometry import area, boxes_around, centers, clip, iou, sides, take

HIDDEN = 256
CONTEXT = 1.2  # a region is pooled this much larger, so that what lies past its edges is seen
DISTINCT_IOU = 0.7  # boxes that overlap by more are looked at once
RANKED, TRAINED = 5, 1 / 4  # multiples of `regions`: the boxes that go into NMS, and those learnt from
JITTER = 0.35  # sides; the largest standard deviation of the edges of a true box's copies
WORTHLESS_IOU, FOREGROUND_IOU = 0.3, 0.4
DENSE_SHARE = 0.4  # of the score's geometric mean
CLASS_BIAS, BOX_WEIGHT = -3, 0.25


@dataclass(frozen=True)
class RegionMatches:
    regions: Tensor  # (B, R, 4)
    boxes: BoxBatch  # (B, R) the taught box that each overlaps most
    positive: Tensor  # (B, R)
    negative: Tensor  # (B, R) a region in doubt is neither


def fit(overlap: Tensor) -> Tensor:
    """What a region's score is to be, from its IoU with the truth."""
    return ((overlap - WORTHLESS_IOU) / (1 - WORTHLESS_IOU)).clamp(min=0)


def distinct_best(dense: Candidates, count: int) -> Tensor:
    """(B, count) indices of the best boxes that differ, whatever their class, padded with -1."""
    scores, index = dense.scores.amax(-1).topk(torch.sym_min(RANKED * count, dense.scores.shape[1]))
    kept = greedy_nms(take(dense.boxes, index), scores, torch.zeros_like(index), DISTINCT_IOU, count)
    return take(index, kept).where(kept >= 0, -1)


def loose_copies(truth: BoxBatch, count: int) -> Tensor:
    """(B, count, 4) A detector soon knows its few images by heart, and would show the head no bad box."""
    boxes = take(truth.boxes, torch.multinomial(truth.taught * truth.scores + 1e-9, count, replacement=True))
    moved = boxes + JITTER * torch.rand_like(boxes[..., :1]) * torch.randn_like(boxes) * sides(boxes).tile(2)
    return torch.cat([moved[..., :2].minimum(moved[..., 2:]), moved[..., :2].maximum(moved[..., 2:])], -1)


class SecondLook(nn.Module):
    def __init__(self, width: int, strides: tuple[int, ...], regions: int, classes: ClassSpace) -> None:
        super().__init__()
        self.strides, self.regions, self.classes = strides, regions, classes
        self.first, self.second = nn.Linear(BINS * BINS * width, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.box_output = nn.Linear(HIDDEN, 1 + 4)  # fit, deltas
        self.class_output = nn.Linear(HIDDEN, len(classes.names))
        for layer in (self.first, self.second, self.box_output):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)
        nn.init.normal_(self.box_output.weight, std=1e-3)
        nn.init.normal_(self.class_output.weight, std=0.01)
        nn.init.constant_(self.class_output.bias, CLASS_BIAS)

    def forward(self, cells: Cells, regions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits of the fit to any object (B, R, 1) and to each class (B, R, K), and edge deltas."""
        widened = boxes_around(centers(regions), sides(regions).tile(2) * CONTEXT / 2)
        pooled = roi_align(cells, widened, level_for(regions, self.strides, BINS))
        hidden = self.second(self.first(pooled.flatten(2)).relu()).relu()
        any_class, deltas = self.box_output(hidden).float().split([1, 4], -1)
        return any_class, self.class_output(hidden).float(), deltas

    def match(self, dense: Candidates, sizes: Tensor, targets: Targets) -> RegionMatches:
        count = max(1, int(TRAINED * self.regions))
        index = distinct_best(dense, count)
        proposed = take(dense.boxes, index).where(index[..., None] >= 0, 0)
        regions = clip(torch.cat([proposed, loose_copies(targets.boxes, count)], 1), sizes)
        roles, real = assign(regions, targets, FOREGROUND_IOU, FOREGROUND_IOU), area(regions) > 1
        boxes = targets.boxes.take(roles.nearest).where(roles.nearest >= 0)
        return RegionMatches(regions, boxes, roles.positive & real, roles.negative & real)

    def losses(self, cells: Cells, matches: RegionMatches, targets: Targets) -> Losses:
        regions, boxes, positive = matches.regions, matches.boxes, matches.positive
        any_class, each_class, deltas = self(cells, regions)
        trust = targets.trust(boxes)
        wanted = (trust * fit(iou(regions, boxes.boxes)))[..., None]
        present, possible = self.classes.implications(boxes.labels)
        # A class that nobody looked for is left alone, so that the dense score decides about it.
        judged = positive | matches.negative
        known = judged[..., None] & (present | (targets.negatives[:, None] & ~possible))
        object_weights = positive + matches.negative * targets.negatives.float().mean(1, keepdim=True)
        to_any = F.binary_cross_entropy_with_logits(any_class, wanted, reduction="none")[..., 0]
        to_each = F.binary_cross_entropy_with_logits(each_class, wanted * present, reduction="none")
        distance = (deltas - edge_deltas(regions, boxes.boxes).where(positive[..., None], 0)).abs().sum(-1)
        return {
            "class/region": Loss((to_any * object_weights).sum() + (to_each * known).sum(), judged.sum()),
            "box/region": BOX_WEIGHT * Loss((distance * positive * trust).sum(), (positive * trust).sum()),
        }

    def revise(self, cells: Cells, dense: Candidates) -> Candidates:
        """The same P predictions. The best are moved and scored again, and the others score 0."""
        index = distinct_best(dense, self.regions)
        regions = take(dense.boxes, index)
        any_class, each_class, deltas = self(cells, regions)
        opinion = (any_class.sigmoid() * each_class.sigmoid()).sqrt()
        scores = take(dense.scores, index) ** DENSE_SHARE * opinion ** (1 - DENSE_SHARE)

        def in_place(values: Tensor, like: Tensor) -> Tensor:
            rows = index.clamp(min=0)[..., None].expand_as(values)
            return torch.zeros_like(like).scatter_add(1, rows, values * (index[..., None] >= 0))

        shifts = in_place(apply_edge_deltas(regions, deltas) - regions, dense.boxes)
        return replace(dense, boxes=dense.boxes + shifts, scores=in_place(scores, dense.scores))
