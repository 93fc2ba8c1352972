"""Muon (Jordan et al., 2024): momentum whose every direction is given the same length.

A new head learns several times as fast with it as with AdamW alone. torch's own takes only matrices,
and always works in bf16, which is slow on CPUs that lack it.
"""

from collections import defaultdict
from functools import reduce
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
ADAM_STEP_SIZE = 0.2  # the typical root mean square of AdamW's step, so that both take like learning rates


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of (N, rows, columns) matrices near 1, by five Newton-Schulz steps.

    The steps are taken on the small Gram matrices, so the long side is passed over twice and not ten times.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    gram, factors = matrices @ matrices.mT, list[Tensor]()
    for _ in range(5):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315))
        factors[-1].diagonal(dim1=1, dim2=2).add_(3.4445)
    return reduce(torch.bmm, reversed(factors)) @ matrices


class Muon(torch.optim.AdamW):
    """Groups marked "orthogonal" take Muon's step, and the others AdamW's."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
    ) -> None:
        super().__init__(groups, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"] if group["orthogonal"] else ():
                if parameter.grad is not None:
                    alike[parameter.shape].append(parameter)
            for parameters in alike.values():
                self.move(parameters, group["lr"], group["weight_decay"])
        super().step()

    def move(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        directions = []
        for parameter in parameters:
            gradient, parameter.grad = parameter.grad, None  # AdamW passes over it
            assert gradient is not None
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
            momentum = self.state[parameter]["momentum"].lerp_(gradient, 1 - MOMENTUM)
            directions.append(gradient.lerp(momentum, MOMENTUM).flatten(1))  # Nesterov's
        steps = orthogonalize(torch.stack(directions))
        length = ADAM_STEP_SIZE * max(steps.shape[1:]) ** 0.5
        for parameter, step in zip(parameters, steps, strict=True):
            parameter.mul_(1 - lr * weight_decay).sub_(step.reshape(parameter.shape), alpha=lr * length)
