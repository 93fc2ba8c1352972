"""The data loader: endless batches, each of which depends only on the seed, the phase and the step."""

import math
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count, repeat

import numpy as np
import torch

from fewbox.config import Settings
from fewbox.core import ranks
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.core.boxes import clip_to
from fewbox.datasets.dataset import LEAST_VISIBLE, Kind, Sample
from fewbox.loading.decoding import SIZE_MULTIPLE, View, canvas_for, fitted, scaled
from fewbox.loading.reader import ImageReader, Mapper
from fewbox.loading.views import Views

GROUPED_BATCHES = 6  # so many batches at a time are sorted by aspect ratio, to save padding
# A size that changes on every step takes seven even places in its range in turn, from the middle outwards.
# Each new shape costs new kernels, and so even a few steps are centred on the image size.
SIZE_ORDER = (3, 2, 4, 1, 5, 0, 6)
AROUND_OBJECTS = 0.75  # the share of crops that are placed on a box; the others lie anywhere
Sources = Mapping[str, Sequence[Sample | str]]  # "labeled", "unlabeled" or "tagged"; a bare path has no label
Batch = dict[str, Views]  # by source


class DataLoader:
    """Each step has a batch of each source, in a new order for each epoch."""

    def __init__(
        self, sources: Sources, seed: int, classes: int, settings: Settings, reader: ImageReader
    ) -> None:
        self.sources, self.seed, self.classes = sources, (settings.seed, seed), classes
        self.settings, self.reader = settings, reader
        self.orders: dict[str, tuple[int, np.ndarray]] = {}  # each source's latest epoch, and its order
        self.groups: dict[str, tuple[int, list[list[Sample]]]] = {}  # and its latest group of batches

    def steps(self, first: int) -> Generator[list[Batch], None, None]:
        """Threads do the work, so no worker outlives the run, and the list of images is in memory once."""
        reader, steps = self.reader, count(first)
        if reader.hardware.device.type == "cpu":  # between steps: a busy core holds up all of torch's threads
            with reader.workers() as each:
                yield from (self.micro_batches(step, each) for step in steps)
        with ThreadPoolExecutor(reader.hardware.loaders) as pool:
            jobs = (pool.submit(self.micro_batches, step) for step in steps)
            waiting = deque(next(jobs) for _ in range(reader.hardware.loaders))
            for job in jobs:
                waiting.append(job)
                yield waiting.popleft().result()

    def micro_batches(self, step: int, each: Mapper = map) -> list[Batch]:
        """This rank's images for a step, in parts whose gradients are accumulated."""
        parts, pins = self.settings.parts or 1, self.reader.hardware.device.type == "cuda"

        def load(source: str, part: int) -> Views:
            views = self.views(source, step, ranks.share(self.settings.batch_of(source), part, parts), each)
            return views.map(lambda tensor: tensor.pin_memory()) if pins else views

        return [{source: load(source, part) for source in self.sources} for part in range(parts)]

    def random(self, source: str, *place: int) -> np.random.Generator:
        return np.random.default_rng([*self.seed, list(self.sources).index(source), *place])

    def sample(self, source: str, index: int) -> Sample:
        item = self.sources[source][index]
        return Sample(item, Kind.UNLABELED) if isinstance(item, str) else item

    def order(self, source: str, epoch: int) -> np.ndarray:
        latest, order = self.orders.get(source, (-1, np.zeros(0)))
        if latest != epoch:
            order = self.random(source, 0, epoch).permutation(len(self.sources[source]))
            self.orders[source] = epoch, order
        return order

    def group(self, source: str, number: int) -> list[list[Sample]]:
        latest, batches = self.groups.get(source, (-1, []))
        if latest == number:
            return batches
        batch = self.settings.batch_of(source)
        draws = range(number * GROUPED_BATCHES * batch, (number + 1) * GROUPED_BATCHES * batch)
        places = (divmod(draw, len(self.sources[source])) for draw in draws)
        samples = [self.sample(source, self.order(source, epoch)[offset]) for epoch, offset in places]
        samples.sort(key=lambda sample: round(4 * math.log(np.divide(*self.reader.size(sample)))))
        starts = self.random(source, 1, number).permutation(GROUPED_BATCHES) * batch
        batches = [samples[start : start + batch] for start in starts]
        self.groups[source] = number, batches
        return batches

    def longest(self, step: int) -> int:
        """The size of a step's images. One size a batch needs no padding."""
        size, augment = self.settings.image_size, self.settings.augment
        (low, high), every = augment.scale, augment.scale_every
        if low == high:
            return round(size * low)
        if every == 1:
            place = (SIZE_ORDER[step % len(SIZE_ORDER)] + 0.5) / len(SIZE_ORDER)
        else:
            place = np.random.default_rng([*self.seed, step // every]).random()
        return max(1, round(size * (low + (high - low) * place) / SIZE_MULTIPLE)) * SIZE_MULTIPLE

    def following(self, source: str, step: int, slots: Sequence[int], longest: int, most: int) -> Views:
        """The slots after these, around the batch, on the device."""
        batch = self.settings.batch_of(source)
        after = [(slots[-1] + 1 + place) % batch for place in range(min(most, batch - len(slots)))]
        views = self.views(source, step, after, longest=longest).to(self.reader.hardware.device)
        return replace(views, weak=self.reader.to_floats(views.weak))

    def views(
        self, source: str, step: int, slots: Sequence[int], each: Mapper = map, longest: int = 0
    ) -> Views:
        """Some slots of a source's batch, with their pixels still in bytes."""
        samples = self.group(source, step // GROUPED_BATCHES)[step % GROUPED_BATCHES]
        longest = longest or self.longest(step)
        shape = canvas_for([fitted(*self.reader.size(sample), longest) for sample in samples])
        if (crop := self.settings.augment.crop) and all(sample.kind != Kind.TAGGED for sample in samples):
            shape = canvas_for([(min(shape[0], crop), min(shape[1], crop))])
        canvases = self.reader.canvases(len(slots), *shape)
        randoms = [self.random(source, 2, step, slot) for slot in slots]
        seeds = [int(random.integers(2**62)) for random in randoms]
        firsts = [samples[slot] for slot in slots]
        tables, sizes, contents = zip(
            *each(self.compose, repeat(source), canvases, firsts, repeat(longest), randoms), strict=True
        )
        negatives, tags = np.zeros((2, len(slots), self.classes), bool)
        for row, shown in enumerate(contents):
            tags[row, [tag for sample in shown for tag in sample.tags]] = True
            negatives[row] = bool(shown) and np.all([self.looked_for(sample) for sample in shown], 0)
        return Views(
            weak=Images(torch.from_numpy(canvases).permute(0, 3, 1, 2), torch.tensor(sizes).float()),
            targets=Targets(box_batch(tables), torch.from_numpy(negatives)),
            tags=torch.from_numpy(tags),
            readable=torch.tensor([bool(shown) for shown in contents]),
            seeds=seeds,
            sizes=list(sizes),
            augment=self.settings.augment,
            stride=self.reader.stride,
            following=partial(self.following, source, step, slots, longest)
            if len(slots) < len(samples)
            else None,
        )

    def compose(
        self, source: str, canvas: np.ndarray, first: Sample, longest: int, random: np.random.Generator
    ) -> tuple[np.ndarray, tuple[int, int], list[Sample]]:
        """Fill a canvas with one image or a mosaic. Gives its boxes, the size used, and the images shown."""
        (height, width, _), reader, augment = canvas.shape, self.reader, self.settings.augment
        samples, windows = [first], np.array([(0, 0, width, height)])
        # A crop may lose a tag's object, and a teacher labels whole images best.
        if first.is_annotated and random.random() < augment.mosaic:
            samples += [self.sample(source, at) for at in random.integers(len(self.sources[source]), size=3)]
            x, y = np.round(random.uniform(0.3, 0.7, 2) * (width, height)).astype(int)
            windows = np.array([(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)])
        tables, used, shown = [np.zeros((0, 7))], np.ones(2, int), []
        for sample, window in zip(samples, windows, strict=True):
            transform = reader.random_transform(sample, augment, random)
            if sample.kind == Kind.TAGGED:
                transform = replace(transform, zoom=min(1, transform.zoom), transposed=False)
            size = scaled(reader.size(sample), longest, transform)
            boxes = transform.to_view(sample.boxes, reader.size(sample), size)
            entries = -(-np.array(size) // reader.stride)
            width, height = sides = np.minimum(entries, window[2:] - window[:2])
            corner = random.integers(entries - sides + 1)
            if augment.crop and not sample.ignored.all() and random.random() < AROUND_OBJECTS:
                box = boxes[random.choice(np.flatnonzero(~sample.ignored))] / reader.stride
                corner = corner_around(box, sides, random).clip(0, entries - sides)
            view = reader.read(replace(sample, transform=transform), longest, np.r_[corner, corner + sides])
            if not isinstance(view, View):
                reader.skip(sample, view)
                continue
            canvas[window[1] : window[1] + height, window[0] : window[0] + width] = view.array
            origin = (window[:2] - corner) * reader.stride  # where the whole view's corner would lie
            part = np.r_[
                window[:2] * reader.stride, np.minimum(origin + size, (window[:2] + sides) * reader.stride)
            ]
            boxes, visible = clip_to(boxes + np.tile(origin, 2), part)
            scores = np.ones(len(boxes)) if sample.scores is None else sample.scores
            ignored = sample.ignored | (visible < LEAST_VISIBLE)
            tables.append(np.column_stack([boxes, sample.labels, scores, ignored])[visible > 0])
            used = np.maximum(used, part[2:])
            shown.append(sample)
        return np.concatenate(tables), (int(used[0]), int(used[1])), shown

    def looked_for(self, sample: Sample) -> np.ndarray:
        """(K,) the classes of which every object in the image has a box."""
        if sample.declared is None:
            return np.full(self.classes, sample.kind in (Kind.BOXED, Kind.EMPTY))
        return np.isin(np.arange(self.classes), list(sample.declared))


def corner_around(box: np.ndarray, sides: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The top left of a random crop that holds the box or, along a side that is too short, lies within it."""
    return np.round(box[:2] + random.random(2) * (box[2:] - box[:2] - sides)).astype(int)


def box_batch(tables: Sequence[np.ndarray]) -> BoxBatch:
    """From each image's rows of box, label, score and whether it is ignored."""
    padded = np.zeros((len(tables), max(1, *map(len, tables)), 7), np.float32)
    padded[..., 4] = -1
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    corners, labels, scores, ignored = torch.from_numpy(padded).split([4, 1, 1, 1], -1)
    boxes = BoxBatch.of(corners.contiguous(), labels[..., 0].long(), ignored[..., 0].bool())
    return replace(boxes, scores=scores[..., 0].contiguous())
