"""An RoI head on a dense detector's best boxes, which scores and places them better.

A location judges a box from around one point. This head pools the whole box, so it can predict the box's
IoU. B is the number of images, P of dense predictions, R of regions, K of classes.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.core.batches import BoxBatch, Targets
from fewbox.core.geometry import area, boxes_around, centers, clip, iou, sides, take
from fewbox.models.base import Loss, Losses
from fewbox.models.layers import TwoLayerHead, init_by_fan_in
from fewbox.models.losses import binary_cross_entropy
from fewbox.models.regions.coding import apply_edge_deltas, edge_deltas
from fewbox.models.regions.pooling import BINS, FlatPyramid, level_for, roi_align
from fewbox.models.regions.sampling import REGIONS_PER_OBJECT, assign
from fewbox.models.suppression import PREDICTIONS_PER_OBJECT, Candidates, greedy_nms, top_scores

HIDDEN = 256
CONTEXT = 1.2  # a region is pooled this much larger, so that what lies past its edges is seen
PROPOSAL_NMS_IOU = 0.7
PRE_NMS, TRAINED = 5, 1 / 4  # multiples of `regions`: the boxes that go into NMS, and those learnt from
LOCATIONS_PER_REGION = 20  # at least, of those that are learnt from: a small crop has few objects
JITTER = 0.35  # sides; the largest standard deviation of the edges of a true box's copies
ZERO_SCORE_IOU, FOREGROUND_IOU = 0.3, 0.4
DENSE_WEIGHT = 0.4  # of the score's geometric mean
CLASS_BIAS, BOX_WEIGHT = -3, 0.25


def iou_target(overlap: Tensor) -> Tensor:
    """What a region's score is to be, from its IoU with the truth."""
    return ((overlap - ZERO_SCORE_IOU) / (1 - ZERO_SCORE_IOU)).clamp(min=0)


def select_proposals(dense: Candidates, count: int, most_objects: int = 0) -> Tensor:
    """(B, R) indices of the `count` best boxes that differ, whatever their class, padded with -1.

    With `most_objects`, a crowded image also gets its other likely boxes.
    """
    scores, probabilities = dense.scores.amax(-1), dense.class_scores.amax(-1)
    scores, index = top_scores(scores, probabilities, PRE_NMS * count, PREDICTIONS_PER_OBJECT * most_objects)
    most = max(count, REGIONS_PER_OBJECT * most_objects)
    kept = greedy_nms(take(dense.boxes, index), scores, torch.zeros_like(index), PROPOSAL_NMS_IOU, most)
    index, real = take(index, kept), kept >= 0
    scores, order = top_scores(take(scores, kept) * real, take(probabilities, index) * real, count, most)
    return take(index, order).where(scores > 0, -1)


def jittered_boxes(truth: BoxBatch, count: int) -> Tensor:
    """(B, count, 4) A detector soon knows its few images by heart, and would show the head no bad box."""
    boxes = take(
        truth.boxes, torch.multinomial(truth.is_target * truth.scores + 1e-9, count, replacement=True)
    )
    moved = boxes + JITTER * torch.rand_like(boxes[..., :1]) * torch.randn_like(boxes) * sides(boxes).tile(2)
    return torch.cat([moved[..., :2].minimum(moved[..., 2:]), moved[..., :2].maximum(moved[..., 2:])], -1)


class RoiHead(TwoLayerHead):
    def __init__(self, width: int, strides: tuple[int, ...], regions: int, classes: ClassSpace) -> None:
        super().__init__(width, HIDDEN)
        self.strides, self.regions, self.classes = strides, regions, classes
        self.box_output = nn.Linear(HIDDEN, 1 + 4)  # objectness, deltas
        self.class_output = nn.Linear(HIDDEN, len(classes.names))
        init_by_fan_in(self.first, self.second, self.box_output)
        nn.init.normal_(self.box_output.weight, std=1e-3)
        nn.init.normal_(self.class_output.weight, std=0.01)
        nn.init.constant_(self.class_output.bias, CLASS_BIAS)

    def forward(self, levels: list[Tensor], regions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits of the IoU target for any object (B, R, 1) and each class (B, R, K), and edge deltas."""
        widened = boxes_around(centers(regions), sides(regions).tile(2) * CONTEXT / 2)
        level = level_for(regions, self.strides, BINS)
        hidden = self.embed(roi_align(FlatPyramid.of(levels, self.strides), widened, level))
        object_logits, deltas = self.box_output(hidden).float().split([1, 4], -1)
        return object_logits, self.class_output(hidden).float(), deltas

    @torch.no_grad()
    def sample(self, dense: Candidates, sizes: Tensor, truth: BoxBatch) -> Tensor:
        """(B, R, 4) the regions to learn from: the best boxes, and as many copies of true ones."""
        count = max(1, min(int(TRAINED * self.regions), dense.boxes.shape[1] // LOCATIONS_PER_REGION))
        index = select_proposals(dense, count)
        proposed = take(dense.boxes, index).where(index[..., None] >= 0, 0)
        return clip(torch.cat([proposed, jittered_boxes(truth, count)], 1), sizes)

    def losses(self, levels: list[Tensor], regions: Tensor, targets: Targets) -> Losses:
        assigned, real = assign(regions, targets, FOREGROUND_IOU, FOREGROUND_IOU), area(regions) > 1
        boxes = targets.boxes.take(assigned.matched).where(assigned.matched >= 0)
        positive, learnt = assigned.positive & real, (assigned.positive | assigned.negative) & real
        object_logits, class_logits, deltas = self(levels, regions)
        trust = targets.trust(boxes)
        soft_targets = (trust * iou_target(iou(regions, boxes.boxes)))[..., None]
        present, possible = self.classes.implications(boxes.labels)
        # A class that nobody looked for is left alone, so that the dense score decides about it.
        known = learnt[..., None] & (present | (targets.negatives[:, None] & ~possible))
        object_weights = assigned.objectness_weights(targets) * real
        object_loss = (binary_cross_entropy(object_logits, soft_targets)[..., 0] * object_weights).sum()
        class_loss = (binary_cross_entropy(class_logits, soft_targets * present) * known).sum()
        distance = (deltas - edge_deltas(regions, boxes.boxes).where(positive[..., None], 0)).abs().sum(-1)
        return {
            "class/region": Loss(object_loss + class_loss, learnt.sum()),
            "box/region": BOX_WEIGHT * Loss((distance * positive * trust).sum(), (positive * trust).sum()),
        }

    def refine(self, levels: list[Tensor], dense: Candidates, most_objects: int) -> Candidates:
        """The same P predictions. The best are moved and scored again, and the others score 0."""
        index = select_proposals(dense, self.regions, most_objects)
        regions = take(dense.boxes, index)
        object_logits, class_logits, deltas = self(levels, regions)
        roi_scores = (object_logits.sigmoid() * class_logits.sigmoid()).sqrt()
        scores = take(dense.scores, index) ** DENSE_WEIGHT * roi_scores ** (1 - DENSE_WEIGHT)

        def in_place(values: Tensor, like: Tensor) -> Tensor:
            rows = index.clamp(min=0)[..., None].expand_as(values)
            return torch.zeros_like(like).scatter_add(1, rows, values * (index[..., None] >= 0))

        shifts = in_place(apply_edge_deltas(regions, deltas) - regions, dense.boxes)
        return replace(dense, boxes=dense.boxes + shifts, scores=in_place(scores, dense.scores))
