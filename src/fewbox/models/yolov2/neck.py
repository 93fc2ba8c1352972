"""The layers between a backbone and the output layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.config.yolo import YoloV2Settings
from fewbox.models.darknet import conv_block
from fewbox.models.pyramid import resample

PASSTHROUGH_FILTERS = 64


class Neck(nn.Module):
    """Two convolutions on the coarsest map, then one on that and the passthrough of the finer maps.

    The passthrough takes the map of half the grid's stride, and any between it and the coarsest.
    """

    def __init__(
        self, strides: Sequence[int], channels: Sequence[int], width: int, settings: YoloV2Settings
    ) -> None:
        super().__init__()
        self.strides, self.stride, norm = strides, settings.stride, settings.norm
        self.channels = channels[-1]
        self.main, self.join, self.narrowers = nn.Sequential(), nn.Sequential(), nn.ModuleDict()
        if settings.head == "linear":
            return
        self.main.extend(conv_block(inputs, width, 3, norm=norm) for inputs in (channels[-1], width))
        joined = self.channels = width
        for index, stride in enumerate(strides if settings.passthrough != "none" else ()):
            if self.stride // 2 <= stride < max(self.stride, strides[-1]):
                narrow = settings.passthrough == "narrow"
                filters = PASSTHROUGH_FILTERS if narrow else channels[index]
                narrower = conv_block(channels[index], filters, 1, norm=norm) if narrow else nn.Identity()
                self.narrowers[str(index)] = narrower
                joined += filters * (4 if stride < self.stride else 1)
        self.join.append(conv_block(joined, width, 3, norm=norm))

    def forward(self, features: list[Tensor]) -> Tensor:
        coarsest = max(self.stride, self.strides[-1])
        main = resample(self.main(resample(features[-1], self.strides[-1], coarsest)), coarsest, self.stride)
        finer = [
            self.on_grid(narrower(features[int(index)]), self.strides[int(index)])
            for index, narrower in self.narrowers.items()
        ]
        return self.join(torch.cat([*finer, main], 1))

    def on_grid(self, maps: Tensor, stride: int) -> Tensor:
        """A finer map is stacked into channels, so that it keeps all of its detail."""
        return F.pixel_unshuffle(maps, 2) if stride < self.stride else resample(maps, stride, self.stride)
