"""The feature pyramid."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.detectors.backbones import Backbone

COARSEST_LATERAL = 32  # stride; coarser levels are made from the level below them


class FeaturePyramid(nn.Module):
    """Maps a backbone's features to maps of one width at the given strides, finest first.

    A stride that the backbone lacks, as a plain ViT does, is resampled from its nearest one.
    """

    def __init__(self, backbone: Backbone, strides: Sequence[int], width: int) -> None:
        super().__init__()
        self.strides = [stride for stride in strides if stride <= COARSEST_LATERAL]
        self.source_strides = backbone.strides
        self.sources = [
            min(range(len(backbone.strides)), key=lambda index: abs(backbone.strides[index] - stride))
            for stride in self.strides
        ]
        self.laterals = nn.ModuleList(nn.Conv2d(backbone.channels[index], width, 1) for index in self.sources)
        self.smoothers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in self.strides)
        self.extras = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in strides[len(self.strides) :])
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.kaiming_uniform_(module.weight, a=1)
                nn.init.zeros_(module.bias)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = [
            resample(lateral(features[source]), self.source_strides[source], stride)
            for lateral, source, stride in zip(self.laterals, self.sources, self.strides, strict=True)
        ]
        for fine in reversed(range(len(levels) - 1)):
            levels[fine] = levels[fine] + F.interpolate(levels[fine + 1], levels[fine].shape[2:])
        levels = [smoother(level) for smoother, level in zip(self.smoothers, levels, strict=True)]
        for index, extra in enumerate(self.extras):
            levels.append(extra(levels[-1].relu() if index else levels[-1]))
        return levels


def resample(maps: Tensor, stride: int, wanted: int) -> Tensor:
    if wanted < stride:
        return F.interpolate(maps, scale_factor=stride // wanted, mode="bilinear")
    return F.avg_pool2d(maps, wanted // stride) if wanted > stride else maps
