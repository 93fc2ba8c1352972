"""The feature pyramid."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.models.backbones import Backbone
from fewbox.models.layers import init_by_fan_in

COARSEST_LATERAL = 32  # stride; coarser levels are made from the level below them


class GroupNorm(nn.GroupNorm):
    """In fp32, which on a CPU takes under half the time of bf16, casts included."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.float()).to(input.dtype)


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2),
        GroupNorm(math.gcd(32, max(1, outputs // 8)), outputs),
        nn.ReLU(inplace=True),
    )


class FeaturePyramid(nn.Module):
    """Maps a backbone's features to maps of one width at the given strides, finest first."""

    def __init__(self, backbone: Backbone, strides: Sequence[int], width: int) -> None:
        super().__init__()
        build = PlainPyramid if len(backbone.strides) == 1 else LateralPyramid
        self.levels = build(backbone, strides, width)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return self.levels(features)


class LateralPyramid(nn.Module):
    """FPN. A stride that the backbone lacks is resampled from its nearest one."""

    def __init__(self, backbone: Backbone, strides: Sequence[int], width: int) -> None:
        super().__init__()
        self.strides = [stride for stride in strides if stride <= max(COARSEST_LATERAL, strides[0])]
        self.source_strides = backbone.strides
        self.sources = [
            min(range(len(backbone.strides)), key=lambda index: abs(backbone.strides[index] - stride))
            for stride in self.strides
        ]
        self.laterals = nn.ModuleList(nn.Conv2d(backbone.channels[index], width, 1) for index in self.sources)
        self.smoothers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in self.strides)
        self.extras = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in strides[len(self.strides) :])
        init_by_fan_in(*self.laterals, *self.smoothers, *self.extras)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = [
            resample(lateral(features[source]), self.source_strides[source], stride)
            for lateral, source, stride in zip(self.laterals, self.sources, self.strides, strict=True)
        ]
        levels = [smoother(level) for smoother, level in zip(self.smoothers, top_down(levels), strict=True)]
        for index, extra in enumerate(self.extras):
            levels.append(extra(levels[-1].relu() if index else levels[-1]))
        return levels


class PlainPyramid(nn.Module):
    """For a plain ViT, which has one stride: coarser levels are learnt, and finer ones interpolated."""

    def __init__(self, backbone: Backbone, strides: Sequence[int], width: int) -> None:
        super().__init__()
        self.strides, self.own = strides, backbone.strides[0]
        self.project = conv_block(backbone.channels[0], width, kernel=1)
        self.coarser = nn.ModuleList(
            nn.Sequential(conv_block(width, width, stride=2), conv_block(width, width))
            for _ in range(int(math.log2(max(1, strides[-1] // self.own))))
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = [self.project(features[0])]
        for block in self.coarser:
            levels.append(block(levels[-1]))
        made = {self.own << index: level for index, level in enumerate(top_down(levels))}
        return [made[s] if s in made else resample(made[self.own], self.own, s) for s in self.strides]


def top_down(levels: list[Tensor]) -> list[Tensor]:
    """Add to each level what the coarser ones see."""
    merged = [levels[-1]]
    for level in reversed(levels[:-1]):
        merged.insert(0, level + F.interpolate(merged[0], level.shape[2:]))
    return merged


def resample(maps: Tensor, stride: int, wanted: int) -> Tensor:
    if wanted < stride:
        return F.interpolate(maps, scale_factor=stride // wanted, mode="bilinear")
    return F.avg_pool2d(maps, wanted // stride) if wanted > stride else maps
