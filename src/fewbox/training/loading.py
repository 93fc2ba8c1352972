"""The batches of a stage: made between its steps on a CPU, and ahead of them on a GPU.

Threads do the work, since Pillow and torch release the interpreter while they do. So no worker can
outlive the run, and the list of images is in memory once.
"""

from collections import deque
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from fewbox.data.streams import Mapper, Stream
from fewbox.data.views import Views
from fewbox.hardware import Hardware
from fewbox.methods.base import Source
from fewbox.training import ranks
from fewbox.training.step import Batch


def load_step(
    streams: Mapping[Source, Stream], step: int, parts: int, each: Mapper = map, pin: bool = False
) -> list[Batch]:
    """This rank's images for a step, in parts whose gradients are accumulated."""

    def load(stream: Stream, part: int) -> Views:
        views = stream.views(step, ranks.share(stream.batch, part, parts), each=each)
        return views.map(lambda tensor: tensor.pin_memory()) if pin else views

    return [{source: load(stream, part) for source, stream in streams.items()} for part in range(parts)]


def batches_from(
    streams: Mapping[Source, Stream], first_step: int, parts: int, hardware: Hardware
) -> Generator[list[Batch], None, None]:
    pool, steps = ThreadPoolExecutor(hardware.loaders), count(first_step)
    try:
        if streams["labeled"].store.encodes:  # its backbone already uses every core
            yield from (load_step(streams, step, parts) for step in steps)
        elif hardware.device.type == "cpu":  # between steps: a busy core holds up all of torch's threads
            yield from (load_step(streams, step, parts, pool.map) for step in steps)
        else:
            pin = hardware.device.type == "cuda"
            jobs = (pool.submit(load_step, streams, step, parts, pin=pin) for step in steps)
            waiting = deque(next(jobs) for _ in range(hardware.loaders))
            for job in jobs:
                waiting.append(job)
                yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
