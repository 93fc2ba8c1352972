"""The optimizer, its learning rate, and the teacher's EMA."""

import math

import torch
from torch import nn

from fewbox.config.common import OptimizerSettings
from fewbox.core import ranks
from fewbox.models.base import Detector
from fewbox.training.muon import Muon

FIRST_LR_FACTOR = 1e-3
LAST_LR_FACTOR = 0.02  # of the cosine
MUON_LR_FACTOR = 3
MUON_SIDES = range(16, 257)  # of a matrix; thinner ones are outputs, and thicker ones cost too much


def create_optimizer(network: Detector, settings: OptimizerSettings) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            in_backbone, is_matrix = name.startswith("backbone."), parameter.ndim > 1
            inner = is_matrix and not in_backbone and name not in network.class_rows()
            orthogonal = settings.name == "muon" and inner and min(parameter.flatten(1).shape) in MUON_SIDES
            factor = settings.backbone_lr_factor if in_backbone else MUON_LR_FACTOR if orthogonal else 1
            key = settings.lr * factor, settings.weight_decay * is_matrix, orthogonal
            groups.setdefault(key, []).append(parameter)
    listed = [
        {"params": parameters, "peak_lr": lr, "weight_decay": decay, "orthogonal": orthogonal}
        for (lr, decay, orthogonal), parameters in groups.items()
    ]
    if settings.name == "sgd":
        return torch.optim.SGD(listed, momentum=0.9, fused=True)
    return Muon(listed)


def lr_factor(progress: float, settings: OptimizerSettings, advance: float = 0) -> float:
    """The share of the peak learning rate, from progress 0 to 1. One step is `advance` of that."""
    warmup = max(settings.warmup, min(1 / 3, settings.warmup_steps * advance))
    rise = min(1, progress / warmup) ** settings.warmup_power if warmup else 1
    match settings.decay:
        case "cosine":
            fall = LAST_LR_FACTOR + (1 - LAST_LR_FACTOR) * (1 + math.cos(math.pi * progress)) / 2
        case "polynomial":
            fall = (1 - progress) ** 4
        case "steps":
            fall = 0.1 ** sum(progress >= drop for drop in settings.drops)
    return max(FIRST_LR_FACTOR, rise) * fall


def ema_weight(progress: float, advance: float, memory: float, ramp: float) -> float:
    """1 - keep rate, for a step that moved the run on by `advance`, to `progress`.

    Early on the memory is at most `ramp` of the run so far, so that the first weights are forgotten.
    """
    span = min(memory, ramp * progress) if ramp else memory
    return min(1, advance / span) if span else 1


class EMA:
    """The exponential moving average: teacher = (1 - share) · teacher + share · student."""

    def __init__(self, student: nn.Module, teacher: nn.Module) -> None:
        self.statistics = running_statistics(student), running_statistics(teacher)
        pairs = zip(student.parameters(), teacher.parameters(), strict=True)
        trained = [(own.detach(), averaged.detach()) for own, averaged in pairs if own.requires_grad]
        self.student = [own for own, _ in trained] + self.statistics[0]
        self.teacher = [averaged for _, averaged in trained] + self.statistics[1]

    def update(self, share: float) -> None:
        for statistic in self.statistics[0]:  # each rank's batch norm saw other images
            statistic.copy_(ranks.add_up(statistic) / ranks.count())
        torch._foreach_lerp_(self.teacher, self.student, share)

    def repair_student(self) -> None:
        """Batch norm learns in the forward pass, so a non-finite step has already reached it."""
        for own, averaged in zip(*self.statistics, strict=True):
            own.copy_(averaged)


def running_statistics(network: nn.Module) -> list[torch.Tensor]:
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    return [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
