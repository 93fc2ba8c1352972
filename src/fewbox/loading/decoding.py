"""From a sample to its pixels: decoded, cropped, scaled and flipped. Needs no torch."""

import io
import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fewbox.core.boxes import Transform
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage, ValueRange, as_rgb, image_size, load_image
from fewbox.datasets.video import split_frame

SIZE_MULTIPLE = 32  # of the sides of a batch, as backbones need
TILE_QUALITY = 95
Size = tuple[int, int]  # width and height


class View(NamedTuple):
    array: np.ndarray  # (h, w, C) entries, each of which stands for a square of the reader's stride
    size: Size  # in pixels
    source_size: Size  # of the sample, before it was scaled

    def to_source(self, boxes: np.ndarray, transform: Transform) -> np.ndarray:
        """(N, 4) boxes in the sample's own pixels, from those of this view of it."""
        return transform.to_source(boxes, self.source_size, self.size)


class Decoder:
    """Decodes images no larger than they are needed, and keeps as many as it has room for."""

    def __init__(self, value_range: ValueRange | None, longest: int = 0, room: int = 0) -> None:
        """`longest` is the size to keep images at, in pixels, and `room` that of the cache, in bytes."""
        self.value_range, self.longest, self.room = value_range, longest, room
        self.cache: dict[Hashable, Any] = {}
        self.header_size = lru_cache(2**16)(image_size)
        self.whole = lru_cache(1)(lambda path: load_image(path, value_range=value_range))  # for its windows
        self.lock = Lock()  # or each thread would decode that image for itself
        self.tiles: dict[Hashable, bytes] = {}

    def prepare(self, samples: Iterable[Sample]) -> None:
        """Keep the windows that will be read in any order as JPEGs, so that each scan is decoded once."""
        wanted = {(each.path, each.window): each for each in samples if each.path and each.window}
        for key in sorted(wanted.keys() - self.tiles.keys()):
            with suppress(UnreadableImage), io.BytesIO() as file:
                self.cut(wanted[key]).save(file, "JPEG", quality=TILE_QUALITY, subsampling="4:4:4")
                self.tiles[key] = file.getvalue()

    def cut(self, sample: Sample) -> Image.Image:
        """All of the sample's pixels."""
        if tile := self.tiles.get((sample.path, sample.window)):
            return Image.open(io.BytesIO(tile)).convert("RGB")
        with self.lock if sample.window else nullcontext():
            whole = (
                self.whole(sample.path) if sample.image is None else as_rgb(sample.image, self.value_range)
            )
        return whole.crop(sample.window) if sample.window else whole

    def read(self, sample: Sample, longest: int, part: np.ndarray | None = None) -> View | UnreadableImage:
        """The sample under its transform, or a box of that view's entries. See `scaled` for its size."""
        transform = sample.transform
        try:
            image, source_size = self.decode(sample, max(self.longest, math.ceil(longest * transform.zoom)))
        except UnreadableImage as error:
            return error
        size = scaled(self.size(sample) if part is not None else source_size, longest, transform)
        part = np.array([0, 0, *size]) if part is None else part
        box, sides = transform.to_source(part[None], image.size, size)[0], (part[2:] - part[:2]).tolist()
        image = image.resize(transform.swap(tuple(sides)), Image.Resampling.BILINEAR, tuple(box.tolist()))
        if transform.transposed:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        if transform.mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if transform.upside_down:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return View(np.asarray(image), size, source_size)

    def decode(self, sample: Sample, longest: int) -> tuple[Image.Image, Size]:
        """The sample's pixels at no more than `longest`, and the size that they had."""
        if cached := self.cache.get(key := (sample.path, sample.window, longest)):
            return cached
        if sample.image is not None or sample.window or split_frame(sample.path):
            image = self.cut(sample)
            size = image.size
        else:  # a JPEG is quicker to decode small
            image = load_image(sample.path, longest=longest, value_range=self.value_range)
            size = image_size(sample.path)
        if max(image.size) > longest:
            image = image.resize(fitted(*size, longest), Image.Resampling.BILINEAR, reducing_gap=2)
        if (
            not sample.window or (sample.path, sample.window) in self.tiles
        ):  # else `prepare` may yet change it
            self.keep(
                sample, key, (image, size), 4 * image.width * image.height
            )  # Pillow has 4 bytes a pixel
        return image, size

    def keep(self, sample: Sample, key: Hashable, value: Any, size: int) -> None:
        """Epochs are cyclic, so a cache that dropped its oldest would never hit."""
        if sample.path and size <= self.room:
            self.cache[key], self.room = value, self.room - size

    def size(self, sample: Sample) -> Size:
        try:
            return (sample.width, sample.height) if sample.width else self.header_size(sample.path)
        except UnreadableImage:  # named when it is read
            return 1, 1


def fitted(width: int, height: int, longest: float) -> Size:
    """The size of an image when its longest side is scaled to `longest`."""
    scale = longest / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def scaled(size: Size, longest: int, transform: Transform) -> Size:
    """The same under a transform."""
    width, height = fitted(*transform.swap(size), longest * transform.zoom)
    return max(1, round(width * transform.stretch)), max(1, round(height / transform.stretch))


def canvas_for(sizes: Sequence[Size]) -> Size:
    """The smallest width and height of a batch that holds images of these sizes."""
    width, height = (
        math.ceil(max(sides) / SIZE_MULTIPLE) * SIZE_MULTIPLE for sides in zip(*sizes, strict=True)
    )
    return width, height
