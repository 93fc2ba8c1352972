"""Endless streams of batches. A batch depends only on the seed, the stage and the step."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from PIL import Image

from fewbox.batches import BoxBatch, Targets, stack_images
from fewbox.data.dataset import Kind, Sample
from fewbox.data.images import UnreadableImage, image_size, load_image
from fewbox.data.views import LEAST_VISIBLE, SIZE_MULTIPLE, Views, as_bytes, canvas_for, fitted, weak_view
from fewbox.settings import Settings

log = logging.getLogger(__name__)

CACHE_BYTES = 768 * 2**20  # of decoded images, however many there are
GROUPED_BATCHES = 6  # so many batches at a time are sorted by aspect ratio, to save padding


class ImageStore:
    """Decodes images no larger than training needs them, and keeps the most recent."""

    def __init__(self, settings: Settings, white_level: int | None) -> None:
        augment = settings.augment
        self.longest = math.ceil(settings.image_size * max(augment.scale) * max(augment.zoom))
        self.white_level = white_level
        self.unreadable: set[str] = set()
        self.load = lru_cache(CACHE_BYTES // (4 * self.longest**2))(self._load)  # Pillow has 4 bytes a pixel
        self.size = lru_cache(2**16)(self._size)

    def _load(self, path: str) -> Image.Image | None:
        try:
            image = load_image(path, longest=self.longest, white_level=self.white_level)
        except UnreadableImage as error:
            if path not in self.unreadable:
                self.unreadable.add(path)
                log.warning("Skipped: %s", error)
            return None
        if max(image.size) > self.longest:
            return image.resize(fitted(*image.size, self.longest), Image.Resampling.BILINEAR, reducing_gap=2)
        return image

    def _size(self, path: str) -> tuple[int, int]:
        try:
            return image_size(path)
        except UnreadableImage:  # named when it is loaded
            return 1, 1


class Stream:
    """Batches of views of some images, in a new order for each pass. Bare paths are unlabeled images."""

    def __init__(
        self,
        samples: Sequence[Sample | str],
        batch: int,
        key: tuple[int, ...],
        classes: int,
        settings: Settings,
        store: ImageStore,
    ) -> None:
        self.samples, self.batch, self.key, self.classes = samples, batch, (settings.seed, *key), classes
        self.settings, self.store = settings, store
        self.order = lru_cache(4)(lambda epoch: self.random(0, epoch).permutation(len(samples)))
        self.group = lru_cache(4)(self._group)

    def random(self, purpose: int, *place: int) -> np.random.Generator:
        return np.random.default_rng([*self.key, purpose, *place])

    def size(self, sample: Sample) -> tuple[int, int]:
        return (sample.width, sample.height) if sample.width else self.store.size(sample.path)

    def _group(self, number: int) -> list[list[Sample]]:
        count = GROUPED_BATCHES * self.batch
        places = (divmod(place, len(self.samples)) for place in range(number * count, (number + 1) * count))
        drawn = (self.samples[self.order(epoch)[offset]] for epoch, offset in places)
        samples = [Sample(item, Kind.UNLABELED) if isinstance(item, str) else item for item in drawn]
        samples.sort(key=lambda sample: round(4 * math.log(self.size(sample)[0] / self.size(sample)[1])))
        starts = self.random(1, number).permutation(GROUPED_BATCHES) * self.batch
        return [samples[start : start + self.batch] for start in starts]

    def longest(self, step: int) -> int:
        """The size of a step. All streams of a stage agree on it, so their batches can often be joined."""
        augment = self.settings.augment
        scale = np.random.default_rng([*self.key[:-1], step // augment.scale_every]).uniform(*augment.scale)
        if augment.scale[0] == augment.scale[1]:
            return round(self.settings.image_size * scale)
        return max(1, round(self.settings.image_size * scale / SIZE_MULTIPLE)) * SIZE_MULTIPLE

    def views(self, step: int, slots: range | None = None, longest: int | None = None) -> Views:
        """The batch of a step, or some slots of it, with its pixels still in bytes."""
        samples = self.group(step // GROUPED_BATCHES)[step % GROUPED_BATCHES]
        longest = longest or self.longest(step)
        canvas = canvas_for([fitted(*self.size(sample), longest) for sample in samples])
        slots = range(self.batch) if slots is None else slots

        count = max(1, *(len(samples[slot].boxes) for slot in slots))
        boxes, labels = np.zeros((len(slots), count, 4), np.float32), np.full((len(slots), count), -1)
        scores = np.ones(labels.shape, np.float32)
        ignored, readable = np.zeros(labels.shape, bool), np.zeros(len(slots), bool)
        negatives, tags = np.zeros((2, len(slots), self.classes), bool)
        arrays, seeds = [], []
        for row, slot in enumerate(slots):
            sample, random = samples[slot], self.random(2, step, slot)
            seeds.append(int(random.integers(2**62)))
            image = self.store.load(sample.path)
            if image is None:
                arrays.append(torch.zeros(1, 1, 3, dtype=torch.uint8))
                continue
            shares = sample.boxes / np.tile(self.size(sample), 2)
            view, moved, visible = weak_view(image, shares, longest, canvas, self.settings.augment, random)
            arrays.append(as_bytes(view))
            boxes[row, : len(moved)] = moved
            labels[row, : len(moved)] = np.where(visible > 0, sample.labels, -1)
            ignored[row, : len(moved)] = sample.ignored | (visible < LEAST_VISIBLE)
            if sample.scores is not None:
                scores[row, : len(moved)] = sample.scores
            if sample.kind in (Kind.BOXED, Kind.EMPTY):
                negatives[row, slice(None) if sample.declared is None else list(sample.declared)] = True
            tags[row, list(sample.tags)] = readable[row] = True

        truth = BoxBatch.of(torch.from_numpy(boxes), torch.from_numpy(labels), torch.from_numpy(ignored))
        return Views(
            weak=stack_images(arrays, *canvas),
            targets=Targets(replace(truth, scores=torch.from_numpy(scores)), torch.from_numpy(negatives)),
            tags=torch.from_numpy(tags),
            readable=torch.from_numpy(readable),
            seeds=seeds,
            sizes=[(array.shape[1], array.shape[0]) for array in arrays],
            augment=self.settings.augment,
        )
