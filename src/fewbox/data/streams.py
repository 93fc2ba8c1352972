"""Endless streams of batches. A batch depends only on the seed, the stage and the step."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import torch

from fewbox.batches import BoxBatch, Images, Targets
from fewbox.data.dataset import Kind, Sample
from fewbox.data.stores import ImageStore
from fewbox.data.views import SIZE_MULTIPLE, Views, canvas_for, fitted, mosaic_windows, paste, place_boxes
from fewbox.settings import Settings

GROUPED_BATCHES = 6  # so many batches at a time are sorted by aspect ratio, to save padding
LEAST_VISIBLE = 0.25  # a box with less of its area left after a crop is ignored
# A size that changes on every step takes seven even places in its range in turn, from the middle outwards.
# Each new shape costs new kernels, and so even a few steps are centred on the image size.
SIZE_ORDER = (3, 2, 4, 1, 5, 0, 6)
Mapper = Callable[..., Iterable[Any]]  # `map`, or that of a pool of threads


class Stream:
    """Batches of views of some images, in a new order for each pass. Bare paths are unlabeled images."""

    def __init__(
        self,
        samples: Sequence[Sample | str],
        batch: int,
        key: tuple[int, int],
        classes: int,
        settings: Settings,
        store: ImageStore,
    ) -> None:
        """`key` is the number of the stage, and of this stream in it."""
        self.samples, self.batch, self.key, self.classes = samples, batch, (settings.seed, *key), classes
        self.settings, self.store = settings, store
        self.order = lru_cache(4)(lambda epoch: self.random(0, epoch).permutation(len(samples)))
        self.group = lru_cache(4)(self._group)

    def random(self, purpose: int, *place: int) -> np.random.Generator:
        return np.random.default_rng([*self.key, purpose, *place])

    def sample(self, index: int) -> Sample:
        item = self.samples[index]
        return Sample(item, Kind.UNLABELED) if isinstance(item, str) else item

    def _group(self, number: int) -> list[list[Sample]]:
        count = GROUPED_BATCHES * self.batch
        places = (divmod(place, len(self.samples)) for place in range(number * count, (number + 1) * count))
        samples = [self.sample(self.order(epoch)[offset]) for epoch, offset in places]
        samples.sort(key=lambda sample: round(4 * math.log(np.divide(*self.store.size(sample)))))
        starts = self.random(1, number).permutation(GROUPED_BATCHES) * self.batch
        return [samples[start : start + self.batch] for start in starts]

    def longest(self, step: int) -> int:
        """The size of a step, on which all streams of a stage agree. One size a batch needs no padding."""
        size, augment = self.settings.image_size, self.settings.augment
        (low, high), every = augment.scale, augment.scale_every
        if low == high:
            return round(size * low)
        if every == 1:
            place = (SIZE_ORDER[step % len(SIZE_ORDER)] + 0.5) / len(SIZE_ORDER)
        else:
            place = np.random.default_rng([*self.key[:-1], step // every]).random()
        return max(1, round(size * (low + (high - low) * place) / SIZE_MULTIPLE)) * SIZE_MULTIPLE

    def views(
        self, step: int, slots: range | None = None, longest: int | None = None, each: Mapper = map
    ) -> Views:
        """The batch of a step, or some slots of it, with its pixels still in bytes."""
        samples = self.group(step // GROUPED_BATCHES)[step % GROUPED_BATCHES]
        longest = longest or self.longest(step)
        width, height = canvas_for([fitted(*self.store.size(sample), longest) for sample in samples])
        slots = range(self.batch) if slots is None else slots

        canvases = self.store.canvases(len(slots), width, height)
        randoms = [self.random(2, step, slot) for slot in slots]
        seeds = [int(random.integers(2**62)) for random in randoms]
        firsts = [samples[slot] for slot in slots]
        tables, sizes, sources = zip(
            *each(self.compose, canvases, firsts, repeat(longest), randoms), strict=True
        )
        negatives, tags = np.zeros((2, len(slots), self.classes), bool)
        for row, shown in enumerate(sources):
            tags[row, [tag for sample in shown for tag in sample.tags]] = True
            negatives[row] = bool(shown) and np.all([self.looked_for(sample) for sample in shown], 0)

        return Views(
            weak=Images(
                torch.from_numpy(canvases).permute(0, 3, 1, 2), torch.tensor(sizes).float().clamp(min=1)
            ),
            targets=Targets(box_batch(tables), torch.from_numpy(negatives)),
            tags=torch.from_numpy(tags),
            readable=torch.tensor([size != (0, 0) for size in sizes]),
            seeds=seeds,
            sizes=[(max(1, width), max(1, height)) for width, height in sizes],
            augment=self.settings.augment,
            cell=self.store.cell,
        )

    def compose(
        self, canvas: np.ndarray, first: Sample, longest: int, random: np.random.Generator
    ) -> tuple[np.ndarray, tuple[int, int], list[Sample]]:
        """Fill a canvas with one image or a mosaic. Gives its boxes, the size used, and the images shown."""
        height, width, _ = canvas.shape
        samples, windows = [first], [np.array([0, 0, width, height])]
        # A crop may lose what a tag speaks of.
        if first.kind != Kind.TAGGED and random.random() < self.settings.augment.mosaic:
            samples += [self.sample(index) for index in random.integers(len(self.samples), size=3)]
            windows = mosaic_windows(width, height, random)
        tables, used, shown = [np.zeros((0, 7))], np.zeros(2, int), []
        for sample, window in zip(samples, windows, strict=True):
            pose = self.store.draw_pose(sample, random)
            pose = replace(pose, zoom=min(1, pose.zoom)) if sample.kind == Kind.TAGGED else pose
            if rendition := self.store.render(sample.path, longest, pose):
                whole, part = paste(canvas, window, rendition, self.store.cell, random)
                boxes, visible = place_boxes(
                    pose.flip(sample.boxes / np.tile(self.store.size(sample), 2)), whole, part
                )
                scores = np.ones(len(boxes)) if sample.scores is None else sample.scores
                table = np.column_stack(
                    [boxes, sample.labels, scores, sample.ignored | (visible < LEAST_VISIBLE)]
                )
                tables.append(table[visible > 0])
                used = np.maximum(used, part[2:])
                shown.append(sample)
        return np.concatenate(tables), (int(used[0]), int(used[1])), shown

    def looked_for(self, sample: Sample) -> np.ndarray:
        """(K,) the classes of which every object in the image has a box."""
        if sample.declared is None:
            return np.full(self.classes, sample.kind in (Kind.BOXED, Kind.EMPTY))
        return np.isin(np.arange(self.classes), list(sample.declared))


def box_batch(tables: Sequence[np.ndarray]) -> BoxBatch:
    """From each image's rows of box, label, score and whether it is ignored."""
    padded = np.zeros((len(tables), max(1, *map(len, tables)), 7), np.float32)
    padded[..., 4] = -1
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    corners, labels, scores, ignored = torch.from_numpy(padded).split([4, 1, 1, 1], -1)
    boxes = BoxBatch.of(corners.contiguous(), labels[..., 0].long(), ignored[..., 0].bool())
    return replace(boxes, scores=scores[..., 0].contiguous())
