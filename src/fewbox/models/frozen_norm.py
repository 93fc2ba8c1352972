"""Frozen batch norm, folded into the convolution before it.

Batches are too small to estimate statistics from. Scaling the kernel instead of the feature map gives
the same outputs and gradients, and saves several passes over the largest tensors of the network.
"""

from collections.abc import Callable

import torch
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn


class ConvWithFrozenNorm(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        self.conv = conv
        scale = norm.weight.detach() * (norm.running_var + norm.eps).rsqrt()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", norm.bias.detach() - norm.running_mean * scale)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv._conv_forward(maps, self.conv.weight * self.scale.view(-1, 1, 1, 1), self.shift)


def freeze_batch_norm(model: nn.Module, run: Callable[[], object]) -> None:
    """Freeze each batch norm of `model` in place. `run` makes one forward pass, which shows the pairs."""
    names = {module: name for name, module in model.named_modules()}
    made_by: dict[Tensor, nn.Conv2d] = {}
    pairs: dict[nn.BatchNorm2d, nn.Conv2d] = {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d and module.bias is None:
            made_by[output] = module
        elif isinstance(module, nn.BatchNorm2d) and module.affine and inputs[0] in made_by:
            pairs[module] = made_by[inputs[0]]

    hooks = [m.register_forward_hook(watch) for m in names if isinstance(m, nn.Conv2d | nn.BatchNorm2d)]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()

    for norm, conv in pairs.items():
        model.set_submodule(names[conv], ConvWithFrozenNorm(conv, norm))
        activation = getattr(norm, "act", nn.Identity())  # timm's norms hold theirs
        model.set_submodule(names[norm], activation)
    freeze_batch_norm_2d(model)  # those that follow no convolution
