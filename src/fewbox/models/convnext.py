"""A faster block for timm's small ConvNeXts, with the same weights and results."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn


class ScaledKernelBlock(nn.Module):
    """The layer scale multiplies the last kernel instead of its output. That saves passes over the maps,
    and keeps them in 16 bits under mixed precision."""

    gamma: Tensor | None  # None once it is folded in for good

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.gamma, self.conv_dw, self.norm, self.mlp = block.gamma, block.conv_dw, block.norm, block.mlp

    def last_layer(self) -> tuple[Tensor, Tensor]:
        weight, bias = self.mlp.fc2.weight, self.mlp.fc2.bias
        return (
            (weight, bias)
            if self.gamma is None
            else (weight * self.gamma.view(-1, 1, 1, 1), bias * self.gamma)
        )

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.mlp.fc1(self.norm(self.conv_dw(maps)))
        if torch.compiler.is_exporting():  # a runtime would make a copy for each permutation
            hidden = self.mlp.act(hidden)
        else:  # on a CPU, GELU is quick only on a contiguous tensor, which the channels-last view is
            hidden = self.mlp.act(hidden.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return maps + F.conv2d(hidden, *self.last_layer())


def replace_convnext_blocks(model: nn.Module) -> None:
    for name, block in list(model.named_modules()):
        if type(block) is ConvNeXtBlock and block.use_conv_mlp and type(block.mlp) is Mlp:
            plain = type(block.shortcut) is type(block.drop_path) is nn.Identity
            if plain and block.gamma is not None and block.mlp.fc2.bias is not None:
                model.set_submodule(name, ScaledKernelBlock(block))
