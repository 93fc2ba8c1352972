"""A predictor's results on many images, with progress through them."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import rich.progress

from fewbox.core.boxes import Detections
from fewbox.core.terminal import console
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage
from fewbox.predictors.base import Predictor, as_sample
from fewbox.predictors.tiles import Tiles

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
    predictor: Predictor, paths: Sequence[str], threshold: float, activity: str, unreadable: list[str]
) -> Iterator[tuple[Sample, Detections]]:
    """Each image with its detections. Those that cannot be read are logged, and added to `unreadable`."""
    results = tracked(predictor.stream(paths, threshold), len(paths), activity)
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, UnreadableImage):
            log.warning("%s", result)
            unreadable.append(path)
        else:
            yield as_sample(path), result


def mention_tiles(sizes: Counter[tuple[int, int]], predictor: Predictor) -> None:
    """An image's size does not tell a sharper photograph from a wider view. Only the user knows."""
    least = MUCH_LARGER * (predictor.source_size or np.inf)
    if not isinstance(predictor, Tiles) and (
        large := sum(n for size, n in sizes.items() if max(size) >= least)
    ):
        log.warning(
            f"{large} image(s) are much larger than the training images ({predictor.source_size} px), and "
            "were scaled down whole. That is right for a sharper picture of the same kind of scene. If they "
            "show a wider area, as a mosaic or a scan does, pass --tile."
        )
