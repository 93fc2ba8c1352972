"""Trying the heaviest step before training, to find in how many parts a batch must be accumulated."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from fewbox.core import ranks
from fewbox.core.errors import InputError
from fewbox.core.system_memory import allowed_bytes, free_bytes, used_bytes
from fewbox.training.trainer import Phase, Trainer

log = logging.getLogger(__name__)

OVERHEAD = 1.6  # peak memory over that of the tensors kept for the backward pass
WEIGHT_COPIES = 5  # gradients, two moments, the best weights, and a checkpoint being written


def free_memory(device: torch.device) -> float:
    """Bytes that this rank can still take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the driver counts as taken what torch's allocator keeps for reuse
        return torch.cuda.mem_get_info(device)[0]
    return free_bytes()


def heaviest_image_bytes(trainer: Trainer, phase: Phase) -> float:
    """What one image of each source takes at the largest size.

    Running out of memory kills a process on a CPU, so a whole batch cannot simply be tried.
    """
    longest, loader = (
        round(trainer.settings.image_size * max(trainer.settings.augment.scale)),
        trainer.loader(phase),
    )
    batch = {source: loader.views(source, 0, range(1), longest=longest) for source in phase.sources}
    step = replace(trainer.step_for(batch, 1), sum_over_ranks=lambda tensor: tensor)
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
        trainer.hardware.autocast(),
    ):
        phase.losses(step)
    square = min(longest, trainer.settings.augment.crop or longest) ** 2
    squareness = square / min(views.weak.pixels[0, 0].numel() * views.stride**2 for views in batch.values())
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) * max(1, squareness) * OVERHEAD


def parts_that_fit(trainer: Trainer, phase: Phase) -> int:
    """The number of micro-batches. The trainer is of no use afterwards."""
    batches = [trainer.settings.batch_of(source) / ranks.count() for source in phase.sources]
    if min(batches) < 1:
        raise InputError(
            f"Each of the {ranks.count()} ranks needs an image of each kind. Raise the batch sizes."
        )
    weights = WEIGHT_COPIES * sum(each.nbytes for each in trainer.trained)
    free = planned = free_memory(device := trainer.hardware.device) - weights
    if device.type != "cuda":  # the step shares its memory with other programs, and with a cache yet to fill
        planned = min(free, allowed_bytes() - used_bytes() - trainer.reader.room - weights)
    try:
        per_image = heaviest_image_bytes(trainer, phase)
    except torch.OutOfMemoryError:
        per_image = float("inf")
    if ranks.largest(per_image / max(free, 1)) > 1:
        raise InputError(
            f"One image at a time does not fit in memory. Lower --image-size {trainer.settings.image_size}."
        )
    need = ranks.largest(per_image / max(planned, 1))
    if (parts := min(int(min(batches)), int(need * max(batches)) + 1)) > 1:
        log.info("To fit in memory, gradients are accumulated over %d parts of each batch.", parts)
    return parts
