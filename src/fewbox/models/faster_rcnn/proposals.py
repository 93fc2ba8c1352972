"""The region proposal network.

B is the number of images, A of anchors over all levels, R of proposals, and S of sampled anchors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.config.two_stage import FasterRcnnSettings
from fewbox.core.batches import Batched, Targets
from fewbox.core.geometry import boxes_around, clip, sides, take
from fewbox.models.base import Loss, Losses
from fewbox.models.layers import cell_centers
from fewbox.models.losses import binary_cross_entropy
from fewbox.models.regions.coding import apply_center_deltas, center_deltas
from fewbox.models.regions.pooling import FlatPyramid, conv_patches
from fewbox.models.regions.sampling import Assignment, assign, sample_balanced
from fewbox.models.suppression import greedy_nms

SAMPLED_ANCHORS = 256  # per image
BACKGROUND_IOU = 0.3
PROPOSAL_NMS_IOU = 0.7


@dataclass(frozen=True)
class AnchorMatches:
    logits: Tensor  # (B, S) objectness
    deltas: Tensor  # (B, S, 4)
    positive: Tensor  # (B, S)
    target_deltas: Tensor  # (B, S, 4)
    weights: Tensor  # (B, S) of the objectness loss

    def losses(self) -> Losses:
        objectness = binary_cross_entropy(self.logits, self.positive.float())
        distance = (self.deltas - self.target_deltas).abs().sum(-1)
        count = torch.ones_like(self.logits).sum()
        return {
            "class/rpn": Loss((objectness * self.weights).sum(), count),
            "box/rpn": Loss((distance * self.positive).sum(), count),
        }


def anchors_on(level: Tensor, stride: int, size: float, ratios: Sequence[float]) -> Tensor:
    """(cells · ratios, 4) anchors of one area, around the centre of each cell."""
    half = torch.tensor([[ratio**-0.5, ratio**0.5] * 2 for ratio in ratios]) * (size * stride / 2)
    half = half.to(level.device, non_blocking=level.is_cuda)
    return boxes_around(cell_centers(level, stride)[:, None], half).flatten(0, 1)


@dataclass(frozen=True)
class RpnOutputs(Batched):
    anchors: list[Tensor]  # (B, anchors, 4) for each level
    predictions: list[Tensor]  # (B, anchors, 5) objectness logit and deltas, for each level
    sizes: Tensor  # (B, 2) of the images


def best_proposals(rpn: RpnOutputs, candidates: int, count: int, floor: Tensor | float = -math.inf) -> Tensor:
    """(B, count, 4) best first, padded with zeros.

    Each level's best `candidates` go through NMS alone, if their logits are over the (B, 1) `floor`.
    """
    boxes, scores, levels = [], [], []
    for level, (own, predicted) in enumerate(zip(rpn.anchors, rpn.predictions, strict=True)):
        logits, index = predicted[..., 0].topk(torch.sym_min(candidates, predicted.shape[1]))
        moved = clip(apply_center_deltas(take(own, index), take(predicted, index)[..., 1:]), rpn.sizes)
        boxes.append(moved)
        usable = (sides(moved) > 0).all(-1) & (logits > floor)
        scores.append((logits / 8).sigmoid().where(usable, 0))  # only the order matters
        levels.append(torch.full_like(index, level))
    found = torch.cat(boxes, 1)
    kept = greedy_nms(found, torch.cat(scores, 1), torch.cat(levels, 1), PROPOSAL_NMS_IOU, count)
    return take(found, kept.clamp(min=0)).where(kept[..., None] >= 0, 0)


class Rpn(nn.Module):
    """A 3×3 convolution and a linear layer, which give each anchor an objectness and four deltas.

    Only the sampled anchors have a gradient. So the pass over all cells keeps nothing for the backward
    pass, and `match` computes those few again: the same gradients, for a third of the work.
    """

    def __init__(self, width: int, strides: Sequence[int], settings: FasterRcnnSettings) -> None:
        super().__init__()
        self.strides, self.settings = strides, settings
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.output = nn.Linear(width, 5 * len(settings.anchor_ratios))
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)

    def predict(self, level: Tensor) -> Tensor:
        """(B, anchors, 5)"""
        hidden = self.conv(level).relu_().permute(0, 2, 3, 1).flatten(1, 2)
        return self.output(hidden).float().unflatten(-1, (-1, 5)).flatten(1, 2)

    def predict_at(self, features: FlatPyramid, index: Tensor) -> Tensor:
        """(B, S, 5) the same for some anchors."""
        ratios = len(self.settings.anchor_ratios)
        patches = conv_patches(features, index // ratios).flatten(2)
        hidden = F.linear(patches, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu_()
        predicted = self.output(hidden).float().unflatten(-1, (ratios, 5))
        return predicted.take_along_dim((index % ratios)[..., None, None], 2)[:, :, 0]

    def forward(self, levels: Sequence[Tensor], sizes: Tensor) -> RpnOutputs:
        settings = self.settings
        anchors = [
            anchors_on(level, stride, settings.anchor_size, settings.anchor_ratios)
            for level, stride in zip(levels, self.strides, strict=True)
        ]
        # Not under no_grad, where autocast would cache 16-bit weights that no gradient can pass through.
        predictions = [self.predict(level).detach() for level in levels]
        return RpnOutputs([own.expand(sizes.shape[0], -1, -1) for own in anchors], predictions, sizes)

    def match(self, features: FlatPyramid, outputs: RpnOutputs, targets: Targets) -> AnchorMatches:
        anchors = torch.cat(outputs.anchors, 1)
        # Image by image, since (B, M, A) is gigabytes for large images.
        images = (slice(image, image + 1) for image in range(len(anchors)))
        ious = BACKGROUND_IOU, self.settings.anchor_iou
        assigned = Assignment.cat(
            *(assign(anchors[image], targets[image], *ious, rescue=True) for image in images)
        )
        index = sample_balanced(assigned, SAMPLED_ANCHORS)
        assigned = assigned.map(lambda values: take(values, index))
        matched, predicted = targets.boxes.take(assigned.matched), self.predict_at(features, index)
        return AnchorMatches(
            predicted[..., 0],
            predicted[..., 1:],
            assigned.positive,
            center_deltas(take(anchors, index), matched.boxes),
            assigned.objectness_weights(targets) * matched.scores.where(assigned.matched >= 0, 1),
        )
