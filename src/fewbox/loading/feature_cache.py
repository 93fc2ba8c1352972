"""The feature cache: a frozen ViT sees each image once under each of a few transforms.

Its features stand in for pixels in training, so mosaics, crops and masks are cut from them.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewbox.config import Settings
from fewbox.config.common import AugmentSettings
from fewbox.core.batches import Images
from fewbox.core.boxes import Transform
from fewbox.core.errors import InputError
from fewbox.core.system_memory import cache_bytes
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage
from fewbox.loading.decoding import View, fitted
from fewbox.loading.reader import ImageReader, Mapper

FEATURE_CACHE_BYTES = cache_bytes(3000 * 2**20)
MOST_TRANSFORMS = 8
MEAN_VIEW_AREA = 1.25  # in images, at most: zooming in adds more than zooming out saves


def views_that_fit(samples: Sequence[Sample], size: int, channels: int) -> float:
    """How many images like these the cache holds, with no zoom."""
    cells = [np.ceil(np.divide(fitted(s.width, s.height, size), FeatureCache.stride)).prod() for s in samples]
    return FEATURE_CACHE_BYTES / (float(np.mean(cells)) * (channels + 1))


def pack(features: Tensor) -> Tensor:
    """(..., C) features as (..., C + 1) signed bytes. The last is the others' step, in 1/8 octaves."""
    exponent = (8 * (features.abs().amax(-1, keepdim=True).float() / 127).log2()).ceil().clamp(-127, 127)
    return torch.cat([(features * 2 ** (-exponent / 8)).round(), exponent], -1).to(torch.int8)


class FeatureCache(ImageReader):
    stride = 16

    def __init__(self, images: ImageReader, backbone: Any, settings: Settings) -> None:
        super().__init__(images.hardware, images.value_range, room=FEATURE_CACHE_BYTES)
        if backbone.strides != [self.stride] or any(each.requires_grad for each in backbone.parameters()):
            raise InputError(
                "--augment.cached-poses needs a plain ViT backbone, with --network.frozen-stride 32."
            )
        self.images, self.image_size, self.channels = images, settings.image_size, backbone.channels[0]
        self.backbone = copy.deepcopy(backbone)
        self.backbone.body.to(
            self.hardware.dtype
        )  # once, where autocast would cast its weights for each image

        augment = settings.augment
        (small, large), flip, turn = augment.zoom, augment.flip > 0, augment.upside_down > 0
        choices = [(1, False, False), (1, flip, False), (small, flip, turn), (large, False, turn)]
        choices += [(small, False, False), (large, flip, False), (1, False, turn), (1, flip, turn)]
        swaps = (augment.transpose > 0 and at % 3 == 1 for at in range(len(choices)))
        distinct = dict.fromkeys(
            Transform(zoom, 1, mirrored, turned, swap)
            for (zoom, mirrored, turned), swap in zip(choices, swaps, strict=True)
        )
        self.transforms = list(distinct)[: augment.cached_poses]

    def prepare(self, samples: Iterable[Sample]) -> None:
        self.images.prepare(samples)

    def read(self, sample: Sample, longest: int, part: np.ndarray | None = None) -> View | UnreadableImage:
        view = self.features(sample, longest)
        if part is None or not isinstance(view, View):
            return view
        return view._replace(array=view.array[part[1] : part[3], part[0] : part[2]])

    @torch.no_grad()
    def features(self, sample: Sample, longest: int) -> View | UnreadableImage:
        if cached := self.cache.get(key := (sample.path, sample.window, longest, sample.transform)):
            return cached
        if not isinstance(view := self.images.read(sample, longest), View):
            return view
        columns, rows = (-(-side // self.stride) for side in view.size)
        features = self.backbone.extract(self.images.stack([view]).pixels)[0][0, :, :rows, :columns]
        view = view._replace(array=pack(features.permute(1, 2, 0)).contiguous().cpu().numpy())
        self.keep(sample, key, view, view.array.nbytes)
        return view

    def capacity(self, labeled: Sequence[Sample]) -> float:
        taken = len(labeled) * sum(transform.zoom**2 for transform in self.transforms)
        return max(1, int(views_that_fit(labeled, self.image_size, self.channels) - taken))

    def random_transform(
        self, sample: Sample, augment: AugmentSettings, random: np.random.Generator
    ) -> Transform:
        """Labeled images are few and worth the most, so they alone have more than one."""
        is_labeled = sample.is_annotated and sample.scores is None
        return self.transforms[
            random.integers(len(self.transforms[: augment.cached_poses]) if is_labeled else 1)
        ]

    def canvases(self, count: int, width: int, height: int) -> np.ndarray:
        return np.zeros((count, height // self.stride, width // self.stride, self.channels + 1), np.int8)

    def to_floats(self, images: Images) -> Images:
        values, exponent, dtype = images.pixels[:, :-1], images.pixels[:, -1:], self.hardware.dtype
        return replace(images, pixels=values.to(dtype).mul_((2 ** (exponent / 8)).to(dtype)))

    @contextmanager
    def workers(self) -> Iterator[Mapper]:
        yield map  # the backbone already uses every core
