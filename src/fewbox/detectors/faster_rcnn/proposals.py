"""The region proposal network.

B is the number of images, A of anchors over all levels, R of proposals, and S of sampled anchors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.batches import Targets
from fewbox.detectors.base import Loss, Losses
from fewbox.detectors.regions.coding import apply_center_deltas, center_deltas
from fewbox.detectors.regions.pooling import Cells, neighbourhoods
from fewbox.detectors.regions.sampling import assign, draw
from fewbox.detectors.suppression import greedy_nms
from fewbox.geometry import boxes_around, clip, sides, take
from fewbox.settings.two_stage import FasterRcnnSettings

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
        objectness = F.binary_cross_entropy_with_logits(self.logits, self.positive.float(), reduction="none")
        distance = (self.deltas - self.target_deltas).abs().sum(-1)
        count = torch.ones_like(self.logits).sum()
        return {
            "class/rpn": Loss((objectness * self.weights).sum(), count),
            "box/rpn": Loss((distance * self.positive).sum(), count),
        }


def anchors_on(level: Tensor, stride: int, size: float, ratios: Sequence[float]) -> Tensor:
    """(cells · ratios, 4) anchors of one area, around the centre of each cell."""
    rows, columns = ((torch.arange(side, device=level.device) + 0.5) * stride for side in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    half = torch.tensor([[ratio**-0.5, ratio**0.5] * 2 for ratio in ratios]) * (size * stride / 2)
    half = half.to(level.device, non_blocking=level.is_cuda)
    return boxes_around(torch.stack([x, y], -1).view(-1, 1, 2), half).flatten(0, 1)


def best_proposals(
    anchors: Sequence[Tensor], predictions: Sequence[Tensor], sizes: Tensor, candidates: int, count: int
) -> Tensor:
    """(B, count, 4) best first, padded with zeros. Each level's (B, anchors, 5) go through NMS alone."""
    boxes, scores, levels = [], [], []
    for level, (own, predicted) in enumerate(zip(anchors, predictions, strict=True)):
        logits, index = predicted[..., 0].topk(torch.sym_min(candidates, predicted.shape[1]))
        moved = clip(apply_center_deltas(own[index], take(predicted, index)[..., 1:]), sizes)
        boxes.append(moved)
        scores.append((logits / 8).sigmoid().where((sides(moved) > 0).all(-1), 0))  # only the order matters
        levels.append(torch.full_like(index, level))
    found = torch.cat(boxes, 1)
    kept = greedy_nms(found, torch.cat(scores, 1), torch.cat(levels, 1), PROPOSAL_NMS_IOU, count)
    return take(found, kept.clamp(min=0)).where(kept[..., None] >= 0, 0)


class ProposalNetwork(nn.Module):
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

    def predict_at(self, cells: Cells, index: Tensor) -> Tensor:
        """(B, S, 5) the same for some anchors."""
        ratios = len(self.settings.anchor_ratios)
        patches = neighbourhoods(cells, index // ratios).flatten(2)
        hidden = F.linear(patches, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu_()
        predicted = self.output(hidden).float().unflatten(-1, (ratios, 5))
        return predicted.take_along_dim((index % ratios)[..., None, None], 2)[:, :, 0]

    def forward(self, levels: Sequence[Tensor], sizes: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, A, 4) anchors and the (B, R, 4) proposals."""
        settings = self.settings
        anchors = [
            anchors_on(level, stride, settings.anchor_size, settings.anchor_ratios)
            for level, stride in zip(levels, self.strides, strict=True)
        ]
        # Not under no_grad, where autocast would cache 16-bit weights that no gradient can pass through.
        predictions = [self.predict(level).detach() for level in levels]
        proposals = best_proposals(anchors, predictions, sizes, settings.candidates, settings.proposals)
        return torch.cat(anchors).expand(sizes.shape[0], -1, -1), proposals

    def match(self, cells: Cells, anchors: Tensor, targets: Targets) -> AnchorMatches:
        roles = assign(anchors, targets, BACKGROUND_IOU, self.settings.anchor_iou, rescue=True)
        index = draw(roles, SAMPLED_ANCHORS)
        roles = roles.map(lambda values: take(values, index))
        nearest, predicted = targets.boxes.take(roles.nearest), self.predict_at(cells, index)
        # Objectness knows no classes, so background counts by the share of them that is known to be absent.
        weights = roles.positive + roles.negative * targets.negatives.float().mean(1, keepdim=True)
        return AnchorMatches(
            predicted[..., 0],
            predicted[..., 1:],
            roles.positive,
            center_deltas(take(anchors, index), nearest.boxes),
            weights * nearest.scores.where(roles.nearest >= 0, 1),
        )
