"""One training step: from batches to new weights for the student and the teacher."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fewbox.batches import to_floats
from fewbox.data.views import Views
from fewbox.detectors.base import Losses
from fewbox.hardware import Hardware
from fewbox.methods.base import Source, Stage, Step
from fewbox.settings import Settings
from fewbox.training import ranks
from fewbox.training.optimization import lr_factor, student_share
from fewbox.training.state import State

Batch = dict[Source, Views]
Sums = dict[str, tuple[float, float]]  # name to (total, count)


class Lesson(nn.Module):
    """All of a method's calls to the student as one forward pass, which is what DDP can follow."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, stage: Stage, step: Step) -> tuple[Tensor, Tensor, list[str]]:
        """This rank's share of the loss, and the (N, 2) totals and counts of each named value."""
        losses: Losses = stage.losses(step)
        pairs = {f"loss/{name}": (loss.total, loss.count) for name, loss in losses.items()} | step.notes
        local = torch.stack([number.float() for pair in pairs.values() for number in pair]).view(-1, 2)
        summed = step.sum_over_ranks(local.detach())
        counts = summed[: len(losses), 1].clamp(min=1)
        shown = torch.cat([summed[: len(losses), 0] / counts, torch.ones_like(counts)]).view(2, -1).T
        return (
            (local[: len(losses), 0] / counts).sum(),
            torch.cat([shown, summed[len(losses) :]]),
            list(pairs),
        )


class Stepper:
    def __init__(self, state: State, settings: Settings, hardware: Hardware, boxes_per_image: Tensor) -> None:
        self.state, self.settings, self.hardware = state, settings, hardware
        self.boxes_per_image = boxes_per_image.to(hardware.device)
        self.trained = [parameter for parameter in state.student.parameters() if parameter.requires_grad]
        self.lesson: nn.Module = Lesson(state.student)
        if ranks.count() > 1:
            self.lesson = DistributedDataParallel(
                self.lesson, find_unused_parameters=True, broadcast_buffers=False
            )
        self.images = {"student_images": 0, "teacher_images": 0}
        for name, network in zip(self.images, (state.student, state.teacher), strict=True):
            network.register_forward_pre_hook(lambda _, inputs, name=name: self.count(name, len(inputs[0])))

    def count(self, name: str, images: int) -> None:
        self.images[name] += images

    def step_for(self, batch: Batch, progress: float) -> Step:
        moved = {source: views.to(self.hardware.device) for source, views in batch.items()}
        views = {
            source: replace(views, weak=to_floats(views.weak, self.hardware.dtype))
            for source, views in moved.items()
        }
        networks = self.state.student, self.state.teacher
        return Step(
            self.settings, *networks, views, progress, self.boxes_per_image, self.state.memory, ranks.add_up
        )

    def gradients(self, stage: Stage, parts: Sequence[Batch], progress: float) -> tuple[Tensor, list[str]]:
        """Leave the gradients of a batch in the student. Gives the totals and counts of its named values."""
        self.state.optimizer.zero_grad()
        tables = []
        for part in parts:
            waits = isinstance(self.lesson, DistributedDataParallel) and part is not parts[-1]
            with self.lesson.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self.hardware.autocast():
                    loss, table, names = self.lesson(stage, self.step_for(part, progress))
                self.state.scaler.scale(loss * ranks.count() / len(parts)).backward()  # DDP takes the mean
            tables.append(table)
        return torch.stack(tables).sum(0), names

    def __call__(
        self, stage: Stage, parts: Sequence[Batch], progress: float, schedule: tuple[float, float]
    ) -> Sums | None:
        """Take a step, or none if its loss or gradient is not finite. `schedule` is progress and advance."""
        state, optimizer, (done, advance) = self.state, self.settings.optimizer, schedule
        self.images = dict.fromkeys(self.images, 0)
        memory, state.student.progress = dict(state.memory), done
        with self.hardware.repeatable():
            table, names = self.gradients(stage, parts, progress)

        state.scaler.unscale_(state.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.trained if p.grad is not None], foreach=None)
        *numbers, gradient_norm = torch.cat([table.flatten(), norm[None]]).tolist()  # one read
        if not all(map(math.isfinite, [*numbers, gradient_norm])):
            state.scaler.update()
            state.average.repair_student()
            state.memory = memory
            return None

        if 0 < optimizer.clip < gradient_norm:
            nn.utils.clip_grads_with_norm_(self.trained, optimizer.clip, norm)
        factor = stage.lr_factor * lr_factor(min(1, done + advance / 2), optimizer, advance)
        for group in state.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        state.optimizer.step()
        state.scaler.update()
        state.average.update(student_share(done + advance, advance, optimizer.ema))

        sums = dict(zip(names, zip(numbers[::2], numbers[1::2], strict=True), strict=True))
        loss = sum(total / count for name, (total, count) in sums.items() if name.startswith("loss/"))
        images = ranks.add_up(torch.tensor(list(self.images.values()))).tolist()
        single = {"loss": loss, "lr": optimizer.lr * factor} | dict(zip(self.images, images, strict=True))
        return {name: (value, 1.0) for name, value in single.items()} | sums
