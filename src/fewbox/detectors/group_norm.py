"""Group norm with a backward pass of a few whole-tensor operations.

On channels-last maps on a CPU, torch's own takes four times as long, and is the largest cost of a head
after its convolutions. B is the number of images, C of channels, and G of groups.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.requires_grad and input.is_contiguous(memory_format=torch.channels_last):
            return WithQuickBackward.apply(input, self.weight, self.bias, self.num_groups, self.eps)
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class WithQuickBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        images, channels, height, width = maps.shape
        result, *statistics = torch.native_group_norm(
            maps, weight, bias, images, channels, height * width, groups, eps
        )
        context.save_for_backward(maps, weight, *statistics)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, mean, inverse_std = context.saved_tensors
        mean, inverse_std = mean[..., None], inverse_std[..., None]  # (B, G, 1)
        by_group = (len(maps), mean.shape[1], -1)  # (B, G, C / G)
        scale = weight.view(by_group[1:]) * inverse_std

        bias_gradient = gradient.sum((2, 3)).float().view(by_group)
        weight_gradient = (
            (gradient * maps).sum((2, 3)).float().view(by_group) - mean * bias_gradient
        ) * inverse_std
        cells = maps.shape[2] * maps.shape[3]
        slope = -(scale * weight_gradient).mean(2, keepdim=True) * inverse_std / cells
        offset = -(scale * bias_gradient).mean(2, keepdim=True) / cells - slope * mean

        scale, slope, offset = (
            each.expand_as(scale).reshape(len(maps), -1, 1, 1).to(maps.dtype)
            for each in (scale, slope, offset)
        )
        result = (maps * slope).add_(offset).addcmul_(gradient, scale)
        return result, weight_gradient.sum(0).flatten(), bias_gradient.sum(0).flatten(), None, None
