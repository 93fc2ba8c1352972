"""All that a labelling pass, `eval`, `predict` and `suggest` know of a model. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.images import UnreadableImage, ValueRange, list_images

Picture = str | Path | Image.Image | np.ndarray
Result = Detections | UnreadableImage


class Predictor(ABC):
    """Maps samples to detections. A subclass sets `classes` and writes `detect`."""

    classes: tuple[str, ...]
    threshold = 0.3  # the least score that is worth showing, where no held-out images chose one
    value_range: ValueRange | None = None  # of images with over 8 bits
    source_size: int | None = None  # the usual longest side of the training images, before they were scaled
    trained_on: Sequence[str] = ()  # content keys of the labeled images

    @abstractmethod
    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        """One result for each sample, in order and in its own pixels, of the classes that it declares."""

    def with_options(self, tile: bool | int = False, descend: bool = False) -> "Predictor":
        """`tile` is True for tiles as large as the training images were, or their side in pixels."""
        from fewbox.predictors.tiles import Tiles

        if descend:
            raise InputError("--descend needs a model with a class tree. Leave it out, or train with --tree.")
        return Tiles(self, None if tile is True else tile) if tile else self

    def stream(
        self, images: Iterable[Picture] | Path, threshold: float | None = None, **options: Any
    ) -> Iterator[Result]:
        """For each image its detections, or why it cannot be read. One path may be a folder or a video."""
        pictures = list_images([images], stride=1) if isinstance(images, str | Path) else images
        least = self.threshold if threshold is None else threshold
        return self.with_options(**options).detect(map(as_sample, pictures), least)

    @overload
    def predict(self, images: Picture, threshold: float | None = None, **options: Any) -> Detections: ...
    @overload
    def predict(
        self, images: list[Any], threshold: float | None = None, **options: Any
    ) -> list[Detections]: ...
    def predict(self, images: Any, threshold: float | None = None, **options: Any) -> Any:
        """Find the objects in a path, a PIL image or an RGB array, or in each of a list of them."""
        several = isinstance(images, list | tuple)
        results = list(map(or_raise, self.stream(images if several else [images], threshold, **options)))
        return results if several else results[0]

    def describe_as(self, other: "Predictor") -> None:
        """Take over what is known of a predictor that this one wraps."""
        self.classes, self.threshold, self.trained_on = other.classes, other.threshold, other.trained_on
        self.value_range, self.source_size = other.value_range, other.source_size


def as_sample(picture: Picture) -> Sample:
    if isinstance(picture, str | Path):
        return Sample(str(picture), Kind.UNLABELED)
    if not isinstance(picture, Image.Image | np.ndarray):
        raise InputError(f"Give a path, a PIL image or an RGB array, not a {type(picture).__name__}.")
    return Sample("", Kind.UNLABELED, image=picture)


def or_raise(result: Result) -> Detections:
    if isinstance(result, UnreadableImage):
        raise result
    return result
