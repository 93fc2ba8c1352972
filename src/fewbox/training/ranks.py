"""The processes of a run that torchrun started. With one process, each of these does nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fewbox.errors import InputError

Value = TypeVar("Value")


@contextmanager
def joined() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_writer() -> bool:
    return index() == 0


def add_up(tensor: Tensor) -> Tensor:
    if count() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def largest(*values: float) -> list[float]:
    """The largest of each value over the ranks, so that all take the same decision."""
    if count() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def gather(value: Value) -> list[Value]:
    """Each rank's value, in the order of the ranks."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def map_shared(work: Callable[[Sequence[Any]], list[Value]], items: Sequence[Any]) -> list[Value]:
    """One result for each item, in order. Each rank does its share of the work."""
    shares = gather(work(items[index() :: count()]))
    return [shares[place % count()][place // count()] for place in range(len(items))]


def on_writer(action: Callable[[], Value]) -> Value:
    """Do something on the rank that writes. All ranks get its result, or its error."""
    outcome: Any = None
    if is_writer():
        try:
            outcome = action()
        except InputError as error:
            outcome = error
    if isinstance(outcome := gather(outcome)[0], InputError):
        raise outcome
    return outcome


def share(total: int, part: int = 0, parts: int = 1) -> range:
    """This rank's slots in a batch, or in one part of it."""
    piece, pieces = index() * parts + part, count() * parts
    return range(total * piece // pieces, total * (piece + 1) // pieces)
