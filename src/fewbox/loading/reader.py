"""From samples to the padded batch that a network takes in."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fewbox.config.common import AugmentSettings
from fewbox.core.batches import PADDING_BYTE, Images
from fewbox.core.boxes import Transform
from fewbox.core.hardware import Hardware
from fewbox.core.system_memory import cache_bytes
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage, ValueRange
from fewbox.loading.decoding import Decoder, View, canvas_for

log = logging.getLogger(__name__)

IMAGE_CACHE_BYTES = cache_bytes(768 * 2**20)  # in training, however many images there are
Mapper = Callable[..., Iterable[Any]]  # `map`, or that of a pool of threads


class ImageReader(Decoder):
    stride = 1  # pixels for each entry of a view

    def __init__(
        self, hardware: Hardware, value_range: ValueRange | None, longest: int = 0, room: int = 0
    ) -> None:
        super().__init__(value_range, longest, room)
        self.hardware = hardware
        self.unreadable: set[str] = set()

    def skip(self, sample: Sample, error: UnreadableImage) -> None:
        if sample.path not in self.unreadable:
            self.unreadable.add(sample.path)
            log.warning("Skipped: %s", error)

    def capacity(self, labeled: Sequence[Sample]) -> float:
        """How many more images a run can train on, beside the labeled ones."""
        return math.inf

    def random_transform(
        self, sample: Sample, augment: AugmentSettings, random: np.random.Generator
    ) -> Transform:
        zoom = math.exp(random.uniform(*np.log(augment.zoom)))
        stretch = (1 + augment.stretch) ** random.uniform(-0.5, 0.5)
        flips = random.random() < augment.flip, random.random() < augment.upside_down
        return Transform(zoom, stretch, *flips, augment.transpose > 0 and random.random() < augment.transpose)

    def canvases(self, count: int, width: int, height: int) -> np.ndarray:
        """(count, h, w, C) blank entries, for images of that size in pixels."""
        return np.full((count, height, width, 3), PADDING_BYTE, np.uint8)

    def to_floats(self, images: Images) -> Images:
        """It is done on the device, since bytes are less to copy."""
        return replace(images, pixels=images.pixels.float().div_(255))

    @contextmanager
    def workers(self) -> Iterator[Mapper]:
        """Threads, since Pillow releases the interpreter while it works."""
        with ThreadPoolExecutor(self.hardware.loaders) as pool:
            yield pool.map

    def stack(self, views: Sequence[View]) -> Images:
        """One padded batch on the device."""
        canvases = self.canvases(len(views), *canvas_for([view.size for view in views]))
        for canvas, view in zip(canvases, views, strict=True):
            canvas[: view.array.shape[0], : view.array.shape[1]] = view.array
        sizes = torch.tensor([view.size for view in views]).float()
        return self.to_floats(
            Images(torch.from_numpy(canvases).permute(0, 3, 1, 2), sizes).to(self.hardware.device)
        )
