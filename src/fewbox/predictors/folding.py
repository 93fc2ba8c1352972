"""A copy of a detector that only predicts, with the work on its weights done once and not in every pass."""

from copy import deepcopy

import torch
from torch import nn

from fewbox.models.base import Detector
from fewbox.models.convnext import ScaledKernelBlock
from fewbox.models.frozen_norm import ConvWithFrozenNorm


@torch.no_grad()
def folded(detector: Detector, dtype: torch.dtype) -> Detector:
    """Under autocast to `dtype`, the copy gives the same results but for rounding."""
    copy = deepcopy(detector)
    for name, module in list(copy.named_modules()):
        if isinstance(module, ConvWithFrozenNorm):
            module.conv.weight *= module.scale.view(-1, 1, 1, 1)
            module.conv.bias = nn.Parameter(module.shift)
            copy.set_submodule(name, module.conv)
        if isinstance(module, ScaledKernelBlock):
            module.mlp.fc2.weight.data, module.mlp.fc2.bias.data = module.last_layer()
            module.gamma = None
        match list(module.children()) if isinstance(module, nn.Sequential) else None:
            case [nn.Conv2d() as conv, nn.BatchNorm2d() as norm, activation]:  # darknet's block
                copy.set_submodule(name, nn.Sequential(nn.utils.fuse_conv_bn_eval(conv, norm), activation))
    for module in copy.modules():
        if type(module) in (nn.Conv2d, nn.Linear):
            module.to(dtype)
    return copy.requires_grad_(False)
