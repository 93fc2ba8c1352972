"""Trying the heaviest step before training, to find in how many parts a batch must be accumulated."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fewbox.data.streams import Stream
from fewbox.errors import InputError
from fewbox.methods.base import Source, Stage
from fewbox.system_memory import free_bytes
from fewbox.training import ranks
from fewbox.training.step import Lesson, Stepper

log = logging.getLogger(__name__)

OVERHEAD = 1.6  # peak memory over that of the tensors kept for the backward pass
WEIGHT_COPIES = 5  # gradients, two moments, the best weights, and a checkpoint being written


def free_memory(device: torch.device) -> float:
    """Bytes that this rank may still take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_bytes() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def heaviest_image_bytes(stepper: Stepper, stage: Stage, streams: Mapping[Source, Stream]) -> float:
    """What one image of each source takes at the largest size. It is measured on a copy of the student.

    Running out of memory kills a process on a CPU, so a whole batch cannot simply be tried.
    """
    settings = streams["labeled"].settings
    longest = round(settings.image_size * max(settings.augment.scale))
    batch = {source: stream.views(0, range(1), longest) for source, stream in streams.items()}
    student = copy.deepcopy(stepper.state.student)
    step = replace(
        stepper.step_for(batch, 1), student=student, memory={}, sum_over_ranks=lambda tensor: tensor
    )
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
        stepper.hardware.autocast(),
    ):
        Lesson(student)(stage, step)
    squareness = longest**2 / min(
        batch[s].weak.pixels[0, 0].numel() * streams[s].store.cell ** 2 for s in batch
    )
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) * max(1, squareness) * OVERHEAD


def parts_that_fit(stepper: Stepper, stage: Stage, streams: Mapping[Source, Stream]) -> int:
    batches = [stream.batch / ranks.count() for stream in streams.values()]
    if min(batches) < 1:
        raise InputError(
            f"Each of the {ranks.count()} ranks needs an image of each kind. Raise the batch sizes."
        )
    weights = sum(parameter.nbytes for parameter in stepper.trained) * WEIGHT_COPIES
    room = free_memory(stepper.hardware.device) - weights
    try:
        per_image = heaviest_image_bytes(stepper, stage, streams)
    except torch.OutOfMemoryError:
        per_image = float("inf")
    need = ranks.largest(per_image / max(room, 1))
    if need > 1:
        raise InputError(
            f"One image at a time does not fit in memory. Lower --image-size {stepper.settings.image_size}."
        )
    parts = min(int(min(batches)), int(need * max(batches)) + 1)
    if parts > 1:
        log.info("To fit in memory, a batch of the stage %r is accumulated in %d parts.", stage.name, parts)
    return parts
