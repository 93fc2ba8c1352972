"""Where a stream gets an image in a given pose: as pixels, or as the features of a frozen backbone."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from fewbox.batches import PADDING_BYTE
from fewbox.data.dataset import Sample
from fewbox.data.images import UnreadableImage, image_size, load_image
from fewbox.data.views import Pose, Rendition, fitted
from fewbox.settings import Settings
from fewbox.system_memory import total_bytes

log = logging.getLogger(__name__)

# The caches have these bounds, however many images there are.
IMAGE_CACHE_BYTES = 768 * 2**20
FEATURE_CACHE_BYTES = min(3000 * 2**20, total_bytes() // 3)


class ImageStore:
    """Decodes images no larger than training needs them, and keeps the most recent."""

    cell = 1  # pixels for each entry of a rendition
    encodes = False  # whether a new rendition costs a pass through a backbone
    labelling_share = 0.3  # the most that a labelling pass may take of its stage's time

    def __init__(
        self, settings: Settings, white_level: int | None, cache_bytes: int = IMAGE_CACHE_BYTES
    ) -> None:
        self.augment = augment = settings.augment
        self.longest = math.ceil(settings.image_size * max(augment.scale) * max(augment.zoom))
        self.white_level = white_level
        self.unreadable: set[str] = set()
        self.load = lru_cache(cache_bytes // (4 * self.longest**2))(self._load)  # Pillow has 4 bytes a pixel
        self.size_of = lru_cache(2**16)(self._size_of)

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

    def _size_of(self, path: str) -> tuple[int, int]:
        try:
            return image_size(path)
        except UnreadableImage:  # named when it is loaded
            return 1, 1

    def size(self, sample: Sample) -> tuple[int, int]:
        return (sample.width, sample.height) if sample.width else self.size_of(sample.path)

    def canvases(self, count: int, width: int, height: int) -> np.ndarray:
        """(count, h, w, C) blank entries, for images of that size in pixels."""
        return np.full((count, height, width, 3), PADDING_BYTE, np.uint8)

    def capacity(self, labeled: Sequence[Sample]) -> float:
        """How many more images a run can train on, beside the labeled ones."""
        return math.inf

    def draw_pose(self, sample: Sample, random: np.random.Generator) -> Pose:
        augment = self.augment
        zoom = math.exp(random.uniform(*np.log(augment.zoom)))
        stretch = (1 + augment.stretch) ** random.uniform(-0.5, 0.5)
        return Pose(zoom, stretch, random.random() < augment.flip, random.random() < augment.upside_down)

    def render(self, path: str, longest: int, pose: Pose) -> Rendition | None:
        """None if the image cannot be read."""
        if (image := self.load(path)) is None:
            return None
        width, height = fitted(*image.size, longest * pose.zoom)
        size = max(1, round(width * pose.stretch)), max(1, round(height / pose.stretch))
        image = image.resize(size, Image.Resampling.BILINEAR)
        if pose.mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if pose.upside_down:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return Rendition(np.asarray(image), size, pose)


@dataclass(frozen=True)
class Encoder:
    """A frozen backbone, from (h, w, 3) bytes to packed features: see `fewbox.batches.pack_features`."""

    encode: Callable[[np.ndarray], np.ndarray]
    stride: int
    channels: int


class FeatureStore(ImageStore):
    """Each image has only a few poses, so that a frozen backbone sees each of them once."""

    encodes = True
    labelling_share = 0.6  # the pass also fills the cache that training then reads

    def __init__(self, settings: Settings, white_level: int | None, encoder: Encoder) -> None:
        super().__init__(settings, white_level, cache_bytes=0)
        self.encoder, self.cell, self.image_size = encoder, encoder.stride, settings.image_size
        self.features: dict[tuple[str, int, Pose], Rendition] = {}
        self.room = FEATURE_CACHE_BYTES
        (small, large), flip, turn = self.augment.zoom, self.augment.flip > 0, self.augment.upside_down > 0
        poses = [(1, False, False), (1, flip, False), (small, flip, turn), (large, False, turn)]
        poses += [(small, False, False), (large, flip, False), (1, False, turn), (1, flip, turn)]
        self.poses = list(dict.fromkeys(Pose(zoom, 1, *flips) for zoom, *flips in poses))

    def canvases(self, count: int, width: int, height: int) -> np.ndarray:
        return np.zeros((count, height // self.cell, width // self.cell, self.encoder.channels + 1), np.int8)

    def capacity(self, labeled: Sequence[Sample]) -> float:
        cells = np.mean(
            [np.ceil(np.divide(fitted(*self.size(s), self.image_size), self.cell)).prod() for s in labeled]
        )
        taken = len(labeled) * sum(pose.zoom**2 for pose in self.poses[: self.augment.cached_poses])
        return max(1, int(FEATURE_CACHE_BYTES / (cells * (self.encoder.channels + 1)) - taken))

    def draw_pose(self, sample: Sample, random: np.random.Generator) -> Pose:
        """Labeled images are few and worth the most, so they alone have more than one pose."""
        count = self.augment.cached_poses if sample.is_annotated and sample.scores is None else 1
        return self.poses[random.integers(min(count, len(self.poses)))]

    def render(self, path: str, longest: int, pose: Pose) -> Rendition | None:
        if cached := self.features.get((path, longest, pose)):
            return cached
        if (pixels := super().render(path, longest, pose)) is None:
            return None
        rendition = Rendition(self.encoder.encode(pixels.cells), pixels.size, pose)
        if rendition.cells.nbytes <= self.room:  # passes are cyclic, so dropping the oldest would never hit
            self.features[path, longest, pose] = rendition
            self.room -= rendition.cells.nbytes
        return rendition
