"""The layers of FCOS that all levels share, and its binned edge distances."""

import math

import torch
from torch import Tensor, nn

from fewbox.config.common import FcosSettings
from fewbox.models.pyramid import conv_block

BINS = 17  # an edge is 0 to 16 strides away
CLASS_PRIOR = 0.01


def expected_distance(probabilities: Tensor) -> Tensor:
    """The mean of a distribution over (..., BINS) whole numbers of strides."""
    return (probabilities * torch.arange(BINS, device=probabilities.device)).sum(-1)


def bin_loss(log_probabilities: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy on the two bins around each distance, weighted by nearness (distribution focal loss)."""
    distances = distances.clamp(0, BINS - 1.01)[..., None]
    below, rest = distances.long(), distances.frac()
    lower, upper = log_probabilities.gather(-1, torch.cat([below, below + 1], -1)).split(1, -1)
    return -(lower * (1 - rest) + upper * rest)[..., 0]


class FcosHead(nn.Module):
    def __init__(self, width: int, logits: int, settings: FcosSettings) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(*(conv_block(width, width) for _ in range(settings.depth)))
            for _ in range(settings.towers)
        )
        self.class_output = nn.Conv2d(width, logits, 3, padding=1)
        self.box_output = nn.Conv2d(width, 4 * BINS + 1 + 4, 3, padding=1)  # edges, centerness, uncertainty
        with torch.no_grad():
            for module in self.modules():
                if isinstance(module, nn.Conv2d) and module.bias is not None:
                    module.weight.normal_(std=0.01)
                    module.bias.zero_()
            assert self.class_output.bias is not None and self.box_output.bias is not None
            self.class_output.bias.fill_(math.log(CLASS_PRIOR / (1 - CLASS_PRIOR)))
            self.box_output.weight[-4:].normal_(std=1e-4)
            # Even bins mean 8 strides, which is too far for a level with a shorter reach.
            self.box_output.bias[: 4 * BINS] = torch.arange(BINS).repeat(4) * min(0, settings.reach - 8) / 12

    def forward(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Class and box outputs, each (B, channels, h, w)."""
        features = [tower(level) for tower in self.towers]
        return self.class_output(features[0]), self.box_output(features[-1])


class ClassProbe(nn.Conv2d):
    """Class logits as a linear function of the backbone's last layer. The head adds only objectness."""

    def __init__(self, channels: int, logits: int) -> None:
        super().__init__(channels, logits, 1, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        return 0.5 * super().forward(features[:, -self.in_channels :])
