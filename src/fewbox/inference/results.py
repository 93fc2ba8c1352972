"""A model's results on many images: progress through them, and the samples that they make."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import rich.progress

from fewbox.boxes import Detections
from fewbox.data.dataset import Kind, Sample
from fewbox.data.images import UnreadableImage
from fewbox.terminal import console

log = logging.getLogger(__name__)

LOG_SECONDS = 30  # between lines, where there is no terminal to draw a bar on
MUCH_LARGER = 2  # than the training images: objects of their size shrink past what training showed
Item = TypeVar("Item")


def tracked(items: Iterable[Item], total: int, activity: str) -> Iterator[Item]:
    if console.is_terminal:
        yield from rich.progress.track(items, activity, total, console=console, transient=True)
        return
    logged = time.monotonic()
    for done, item in enumerate(items, 1):
        if time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            log.info("%s: %d of %d images", activity, done, total)
        yield item


def readable(
    paths: Sequence[str], results: Iterable[Item | UnreadableImage], activity: str, unreadable: list[str]
) -> Iterator[tuple[str, Item]]:
    """Each path with its result. Those without one are named in the log, and added to `unreadable`."""
    for path, result in zip(paths, tracked(results, len(paths), activity), strict=True):
        if isinstance(result, UnreadableImage):
            log.warning("%s", result)
            unreadable.append(path)
        else:
            yield path, result


def as_sample(path: str, found: Detections, size: tuple[int, int]) -> Sample:
    kind, unmarked = Kind.BOXED if len(found) else Kind.EMPTY, np.zeros(len(found), bool)
    return Sample(path, kind, *size, found.boxes, found.labels, unmarked, unmarked, found.scores)


def mention_tiles(samples: Sequence[Sample], source_size: int | None) -> None:
    """An image's size does not tell a sharper photograph from a wider view. Only the user knows."""
    large = [
        each for each in samples if max(each.width, each.height) >= MUCH_LARGER * (source_size or np.inf)
    ]
    if large:
        log.warning(
            f"{len(large)} image(s), such as {large[0].path}, are much larger than the training images "
            f"({source_size} px), and were scaled down whole. That is right for a sharper picture of the "
            "same kind of scene. If they show a wider area, as a mosaic or a scan does, pass --tile."
        )
