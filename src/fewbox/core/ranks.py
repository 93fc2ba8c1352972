"""The processes of a run that torchrun started. With one process, these do nothing and load no torch."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from fewbox.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_count() -> int:
    """Those on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def is_writer() -> bool:
    return index() == 0


def distributed() -> Any:
    import torch.distributed

    return torch.distributed


@contextmanager
def joined() -> Iterator[None]:
    if count() == 1 or distributed().is_initialized():
        yield
        return
    from torch import cuda

    if cards := cuda.device_count() if cuda.is_available() else 0:
        cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
    store, *_ = next(distributed().rendezvous("env://"))
    store = distributed().PrefixStore(name_of_attempt(store), store)
    # NCCL needs Linux, and a card for each rank.
    backend = "cpu:gloo,cuda:nccl" if distributed().is_nccl_available() and cards >= local_count() else "gloo"
    distributed().init_process_group(backend, store=store, rank=index(), world_size=count())
    try:
        yield
        # If gloo frees a tensor while Python exits, the process aborts. So its last job has none.
        distributed().barrier()
    finally:
        distributed().destroy_process_group()


def name_of_attempt(store: Any) -> str:
    """A name that only the living ranks share.

    torchrun's store outlives a restart, and under an old name a rank would dial a dead one.
    """
    own = uuid.uuid4().hex
    if not is_writer():
        store.set(f"asks/{index()}", own)
        name = store.get(f"answer/{own}").decode()
        store.add(f"answered/{name}", 1)
        return name
    while store.add(f"answered/{own}", 0) < count() - 1:
        for rank in range(1, count()):
            store.set(f"answer/{store.get(f'asks/{rank}').decode()}", own)
        time.sleep(0.05)
    return own


def add_up(tensor: "Tensor") -> "Tensor":
    if count() > 1:
        tensor = tensor.clone()
        distributed().all_reduce(tensor)
    return tensor


def largest(value: float) -> float:
    """The largest value of any rank, so that all take the same decision."""
    if count() == 1:
        return value
    import torch

    tensor = torch.tensor(value, dtype=torch.float64)
    distributed().all_reduce(tensor, distributed().ReduceOp.MAX)
    return tensor.item()


def gather(value: Value) -> list[Value]:
    """Each rank's value, in the order of the ranks."""
    values = [value] * count()
    if count() > 1:
        distributed().all_gather_object(values, value)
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
