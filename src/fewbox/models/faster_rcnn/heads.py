"""The RoI head of Faster R-CNN, and its class loss.

B is the number of images, R of regions per image, D of channels, K of classes, and C of class logits.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.core.batches import Batched
from fewbox.models.layers import TwoLayerHead, init_by_fan_in
from fewbox.models.losses import edge_uncertainty

CBAM_REDUCTION = 16


class Cbam(nn.Module):
    """Attention over the channels, then over the bins, of (..., BINS, BINS, D) features.

    Both gates start at one half, and the result is scaled by 4. So the block starts by changing nothing.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = max(1, width // CBAM_REDUCTION)
        self.mlp = nn.Sequential(nn.Linear(width, narrow), nn.ReLU(), nn.Linear(narrow, width))
        self.conv = nn.Conv2d(2, 1, 7, padding=3)
        for parameter in (*self.mlp[-1].parameters(), *self.conv.parameters()):
            nn.init.zeros_(parameter)

    def channel_gate(self, features: Tensor) -> Tensor:
        """(..., 1, 1, D)"""
        mean, peak = features.mean((-3, -2), keepdim=True), features.amax((-3, -2), keepdim=True)
        return (self.mlp(mean) + self.mlp(peak)).sigmoid()

    def spatial_gate(self, features: Tensor) -> Tensor:
        """(..., BINS, BINS, 1)"""
        summary = torch.stack([features.amax(-1), features.mean(-1)], -3)
        return self.conv(summary.flatten(0, -4)).sigmoid().reshape(*features.shape[:-1], 1)

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.channel_gate(features)
        return features * (4 * self.spatial_gate(features))


@dataclass(frozen=True)
class HeadOutputs(Batched):
    object_logits: Tensor  # (B, R) any class against the background
    class_logits: Tensor  # (B, R, C)
    deltas: Tensor  # (B, R, 4) of the edges, the same for all classes
    uncertainty: Tensor  # (B, R, 4) δ, in `uncertainty_unit`s


class BoxHead(TwoLayerHead):
    def __init__(self, width: int, hidden: int, logits: int) -> None:
        super().__init__(width, hidden)
        self.class_output = nn.Linear(hidden, logits + 1)  # the background comes last
        self.box_output = nn.Linear(hidden, 4 + 4)  # deltas, uncertainty
        init_by_fan_in(*self.children())
        nn.init.normal_(self.class_output.weight, std=0.01)
        nn.init.normal_(self.box_output.weight[:4], std=1e-3)
        nn.init.normal_(self.box_output.weight[4:], std=1e-4)

    def forward(self, pooled: Tensor, classes: ClassSpace) -> HeadOutputs:
        hidden = self.embed(pooled)
        logits, boxes = self.class_output(hidden).float(), self.box_output(hidden).float()
        object_logits = classes.object_logit(logits[..., :-1]) - logits[..., -1]
        return HeadOutputs(object_logits, logits[..., :-1], boxes[..., :4], edge_uncertainty(boxes[..., 4:]))


def softmax_focal_loss(cross_entropy: Tensor, gamma: float) -> Tensor:
    """(1 - p)^γ · -ln p, from -ln p of the true class."""
    return (-torch.expm1(-cross_entropy)).clamp(min=1e-12) ** gamma * cross_entropy


def background_cross_entropy(object_logits: Tensor, log_classes: Tensor, negatives: Tensor) -> Tensor:
    """(B, R) -ln P(background, or a class that nobody looked for), given (B, K) classes known to be absent.

    `log_classes` is (B, R, K) ln P(class | there is an object).
    """
    unknown = log_classes.masked_fill(negatives[:, None], -1e4).logsumexp(-1).clamp(max=0)
    return -torch.logaddexp(F.logsigmoid(-object_logits), F.logsigmoid(object_logits) + unknown)
