"""The one training loop: from batches to new weights for a student and its EMA, the teacher."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fewbox.core import ranks
from fewbox.loading.loader import Batch, DataLoader, Sources
from fewbox.loading.reader import ImageReader
from fewbox.methods.base import Step
from fewbox.models.base import Losses
from fewbox.predictors.model import Model
from fewbox.training.optimization import EMA, create_optimizer, ema_weight, lr_factor

GRADIENT_FLOOR = 1e-15  # keeps the optimizer's moments from denormal numbers, which slow a CPU tenfold
Sums = dict[str, tuple[float, float]]  # name to (total, count)


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one loss."""

    name: str
    losses: Callable[[Step], Losses]
    sources: Sources
    until: float = 1  # the share of the run's budget at which it ends

    @property
    def seed(self) -> int:
        return crc32(self.name.encode())


class Position(NamedTuple):
    """Where a step stands, in shares from 0 to 1."""

    phase: float
    schedule: float  # of the learning rate, which spans all phases of one fit
    advance: float  # how much of the schedule the step takes


class LossModule(nn.Module):
    """All of a method's calls to the student as one forward pass, which is what DDP can follow."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, phase: Phase, step: Step) -> tuple[Tensor, Tensor, list[str]]:
        """This rank's share of the loss, and the (N, 2) totals and counts of each named value."""
        losses = phase.losses(step)
        pairs = {f"loss/{name}": (loss.total, loss.count) for name, loss in losses.items()} | step.logged
        local = torch.stack([number.float() for pair in pairs.values() for number in pair]).view(-1, 2)
        summed = step.sum_over_ranks(local.detach())
        counts = summed[: len(losses), 1].clamp(min=1)
        shown = torch.stack([summed[: len(losses), 0] / counts, torch.ones_like(counts)], 1)
        return (
            (local[: len(losses), 0] / counts).sum(),
            torch.cat([shown, summed[len(losses) :]]),
            list(pairs),
        )


class Trainer:
    def __init__(self, model: Model, boxes_per_image: Tensor) -> None:
        """`model` is the one to start from, and `boxes_per_image` is (K,), of the labeled set."""
        self.model, self.settings, self.hardware = model, model.settings, model.hardware
        self.reader = model.reader or ImageReader(model.hardware, model.value_range)
        self.student = model.with_weights({}).detector.train()
        self.teacher = model.with_weights({}).detector.requires_grad_(False)
        self.ema = EMA(self.student, self.teacher)
        self.trained = [parameter for parameter in self.student.parameters() if parameter.requires_grad]
        self.optimizer = create_optimizer(self.student, self.settings.optimizer)
        self.scaler = torch.GradScaler(
            self.hardware.device.type, 2.0**12, enabled=self.hardware.precision == "fp16"
        )
        self.boxes_per_image = boxes_per_image.to(self.hardware.device)
        self.memory: dict[str, Tensor] = {}  # the method's
        self.images: dict[str, int] = {"student_images": 0, "teacher_images": 0}
        for name, network in zip(self.images, (self.student, self.teacher), strict=True):
            network.register_forward_pre_hook(
                lambda _, inputs, name=name, seen=self.images: count(seen, name, inputs)
            )

    @cached_property
    def loss_module(self) -> nn.Module:
        module = LossModule(self.student)
        if ranks.count() == 1:
            return module
        return DistributedDataParallel(module, find_unused_parameters=True, broadcast_buffers=False)

    def loader(self, phase: Phase) -> DataLoader:
        return DataLoader(phase.sources, phase.seed, len(self.boxes_per_image), self.settings, self.reader)

    def train(
        self, phase: Phase, first: int, positions: Iterable[Position]
    ) -> Generator[Sums | None, None, None]:
        """Take a step for each position, from step number `first` on, and yield what it measured."""
        with closing(self.loader(phase).steps(first)) as batches:
            for number, position in enumerate(positions, first):
                self.hardware.seed(hash((self.settings.seed, phase.seed, number, ranks.index())))
                yield self.step(phase, next(batches), position)

    def step(self, phase: Phase, micro_batches: Sequence[Batch], position: Position) -> Sums | None:
        """Gives None, and changes nothing, if the loss or the gradient is not finite."""
        settings, (_, done, advance) = self.settings.optimizer, position
        self.images.update(dict.fromkeys(self.images, 0))
        memory, self.student.progress = dict(self.memory), done
        with self.hardware.repeatable():
            table, names = self.gradients(phase, micro_batches, position.phase)

        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.trained if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=None)
        *numbers, gradient_norm = torch.cat([table.flatten(), norm[None]]).tolist()  # one read
        if not all(map(math.isfinite, [*numbers, gradient_norm])):
            self.scaler.update()
            self.ema.repair_student()
            self.memory = memory
            return None

        if 0 < settings.clip < gradient_norm:
            nn.utils.clip_grads_with_norm_(self.trained, settings.clip, norm)
        torch._foreach_add_(gradients, GRADIENT_FLOOR)
        factor = lr_factor(min(1, done + advance / 2), settings, advance)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.optimizer.step()
        self.scaler.update()
        self.ema.update(ema_weight(done + advance, advance, settings.ema, settings.ema_ramp))

        sums = dict(zip(names, zip(numbers[::2], numbers[1::2], strict=True), strict=True))
        loss = sum(total / count for name, (total, count) in sums.items() if name.startswith("loss/"))
        images = ranks.add_up(torch.tensor(list(self.images.values()))).tolist()
        single = {"loss": loss, "lr": settings.lr * factor} | dict(zip(self.images, images, strict=True))
        return {name: (value, 1.0) for name, value in single.items()} | sums

    def gradients(
        self, phase: Phase, micro_batches: Sequence[Batch], progress: float
    ) -> tuple[Tensor, list[str]]:
        """Leave the gradients of a batch in the student. Gives the totals and counts of its named values."""
        self.optimizer.zero_grad()
        tables = []
        for batch in micro_batches:
            waits = ranks.count() > 1 and batch is not micro_batches[-1]
            with self.loss_module.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self.hardware.autocast():
                    loss, table, names = self.loss_module(phase, self.step_for(batch, progress))
                self.scaler.scale(loss * ranks.count() / len(micro_batches)).backward()  # DDP takes the mean
            tables.append(table)
        return torch.stack(tables).sum(0), names

    def step_for(self, batch: Batch, progress: float) -> Step:
        moved = {source: views.to(self.hardware.device) for source, views in batch.items()}
        views = {source: replace(own, weak=self.reader.to_floats(own.weak)) for source, own in moved.items()}
        networks = self.student, self.teacher
        return Step(
            self.settings, *networks, views, progress, self.boxes_per_image, self.memory, ranks.add_up
        )

    def state_dict(self) -> dict[str, Tensor]:
        """All that training changes."""
        groups = {name: self.model.weights(getattr(self, name)) for name in ("student", "teacher")}
        groups |= {f"optimizer/{index}": own for index, own in self.optimizer.state_dict()["state"].items()}
        scaler = {name: torch.tensor(value) for name, value in self.scaler.state_dict().items()}
        groups |= {"memory": self.memory, "scaler": scaler}
        return {f"{group}/{name}": value for group in groups for name, value in groups[group].items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        def group(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
            }

        self.student.load_state_dict(group("student/"), strict=False)
        self.teacher.load_state_dict(group("teacher/"), strict=False)
        self.memory = {
            name: value.to(self.hardware.device, copy=True) for name, value in group("memory/").items()
        }
        if scaler := group("scaler/"):
            self.scaler.load_state_dict({name: value.item() for name, value in scaler.items()})
        parameters = [parameter for own in self.optimizer.param_groups for parameter in own["params"]]
        for index, parameter in enumerate(parameters):
            for name, value in group(f"optimizer/{index}/").items():
                # Fused optimizers need moments laid out in memory as their parameter is.
                like = value.to(parameter.device) if name == "step" else parameter
                self.optimizer.state[parameter][name] = torch.empty_like(like).copy_(value)


def count(seen: dict[str, int], name: str, inputs: tuple[Sequence[object]]) -> None:
    seen[name] += len(inputs[0])
