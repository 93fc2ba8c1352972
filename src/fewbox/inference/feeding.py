"""From any number of pictures to batches at a model's size, and back to one result for each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from fewbox.batches import Images, stack_images, to_floats
from fewbox.boxes import Detections
from fewbox.data.images import UnreadableImage, as_rgb, image_size, load_image
from fewbox.data.video import split_frame
from fewbox.data.views import as_bytes, canvas_for, fitted
from fewbox.errors import InputError
from fewbox.hardware import Hardware

CHUNK = 64  # images that are decoded ahead, and sorted into batches by shape
Picture = str | Path | Image.Image | np.ndarray
Size = tuple[int, int]  # width and height
Result = TypeVar("Result")
Work = Callable[[Images, Sequence[Size]], Sequence[Result]]  # takes a batch and the sizes of its originals


class Prepared(NamedTuple):
    pixels: Tensor  # (h, w, 3) bytes at the model's size
    size: Size  # of the original


class Seen(NamedTuple):
    found: Detections  # in the pixels of the original
    size: Size  # of the original


@dataclass(frozen=True)
class Feeder:
    longest: int
    white_level: int | None
    hardware: Hardware

    def map(self, work: Work[Result], pictures: Iterable[Picture]) -> Iterator[Result | UnreadableImage]:
        """One result for each picture, in order. On a GPU, the next chunk is decoded during the work."""
        remaining = iter(pictures)
        ahead = self.hardware.device.type != "cpu"  # on a CPU, a busy core holds up all of torch's threads
        with ThreadPoolExecutor(self.hardware.loaders) as pool:
            upcoming = None
            while chunk := list(upcoming or pool.map(self.prepare, islice(remaining, CHUNK))):
                upcoming = pool.map(self.prepare, islice(remaining, CHUNK)) if ahead else None
                results = iter(self.in_batches(work, [item for item in chunk if isinstance(item, Prepared)]))
                yield from (next(results) if isinstance(item, Prepared) else item for item in chunk)

    def open(self, picture: Picture, longest: int | None = None) -> Image.Image:
        if isinstance(picture, str | Path):
            return load_image(picture, longest=longest, white_level=self.white_level)
        if not isinstance(picture, Image.Image | np.ndarray):
            raise InputError(f"Give a path, a PIL image or an RGB array, not a {type(picture).__name__}.")
        return as_rgb(picture, self.white_level)

    def prepare(self, picture: Picture) -> Prepared | UnreadableImage:
        try:
            image = self.open(picture, self.longest)
            size = image.size
            if isinstance(picture, str | Path) and not split_frame(str(picture)):
                size = image_size(picture)  # a JPEG may have been decoded smaller
        except UnreadableImage as error:
            return error
        small = image.resize(fitted(*size, self.longest), Image.Resampling.BILINEAR, reducing_gap=2)
        return Prepared(as_bytes(small), size)

    def in_batches(self, work: Work[Result], images: Sequence[Prepared]) -> list[Result]:
        """Only images of one padded shape share a batch, so that none changes another's result."""
        by_canvas = defaultdict(list)
        for index, image in enumerate(images):
            by_canvas[canvas_for([(image.pixels.shape[1], image.pixels.shape[0])])].append(index)
        results: dict[int, Result] = {}
        for (width, height), indices in by_canvas.items():
            count = max(1, self.hardware.batch_pixels // (width * height))
            for chosen in (indices[start : start + count] for start in range(0, len(indices), count)):
                pixels, sizes = zip(*(images[index] for index in chosen), strict=True)
                batch = to_floats(stack_images(pixels, width, height).to(self.hardware.device))
                results.update(zip(chosen, work(batch, sizes), strict=True))
        return [results[index] for index in range(len(images))]
