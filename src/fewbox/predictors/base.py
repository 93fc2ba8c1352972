"""All that a labelling pass, `eval`, `predict` and `suggest` know of a model. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.images import UnreadableImage, ValueRange, list_images
from fewbox.evaluation.curves import Curves

Picture = str | Path | Image.Image | np.ndarray
Result = Detections | UnreadableImage

# What is known of a model beside its classes and its network. Its file keeps them, and so does an export.
FACTS = ("threshold", "value_range", "trained_on", "source_size", "tile_overlap", "overlaps", "curves")


class Predictor(ABC):
    """Maps samples to detections. A subclass sets `classes` and writes `detect`."""

    classes: tuple[str, ...]
    threshold = 0.3  # the least score that is worth showing, where no held-out images chose one
    value_range: ValueRange | None = None  # of images with over 8 bits
    source_size: int | None = None  # the usual longest side of the training images, before they were scaled
    tile_overlap: int | None = (
        None  # in pixels, if those were tiles of larger images; so it predicts in tiles
    )
    trained_on: Sequence[str] = ()  # content keys of the labeled images
    overlaps: Sequence[Sequence[str]] | None = None  # the pairs of classes that share a box in those images
    curves: Curves | None = None  # how it did on the held-out images, at each threshold
    tree: dict[str, Any] | None = None  # a class tree, as JSON

    @abstractmethod
    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        """One result for each sample, in order and in its own pixels, of the classes that it declares."""

    def with_options(self, tile: bool | int = False, descend: bool = False) -> "Predictor":
        """`tile` is True for tiles as large as the training images were, or their side in pixels."""
        from fewbox.predictors.tiles import Tiles

        if descend:
            raise InputError("--descend needs a model with a class tree. Leave it out, or train with --tree.")
        return Tiles(self, None if tile is True else tile) if tile or self.tile_overlap else self

    def stream(
        self,
        images: Iterable[Picture] | Path,
        threshold: float | None = None,
        *,
        classes: Sequence[str] | None = None,
        class_thresholds: Mapping[str, float] | None = None,
        min_recall: float | None = None,
        min_precision: float | None = None,
        track: bool = False,
        video_stride: int = 1,
        **options: Any,
    ) -> Iterator[Result]:
        """For each image its detections, or why it cannot be read. One path may be a folder or a video.

        The keywords are the flags of `fewbox predict`.
        """
        from fewbox.predictors.reporting import Reporter, Selection

        predictor = self.with_options(**options)
        selection = Selection(threshold, classes, class_thresholds, min_recall, min_precision)
        pictures = list_images([images], stride=video_stride) if isinstance(images, str | Path) else images
        return Reporter(predictor, selection, track).stream(pictures)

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

    def facts(self) -> dict[str, Any]:
        """All that is known of it, as a model file keeps it."""
        return {key: getattr(self, key) for key in ("classes", "tree", *FACTS)}

    def describe_as(self, other: "Predictor") -> None:
        """Take over what is known of a predictor that this one wraps."""
        vars(self).update(Predictor.facts(other))


def known_from(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The FACTS among those of a file. An earlier release stored fewer."""
    return {key: facts[key] for key in FACTS if key in facts}


def as_sample(picture: Picture | Sample) -> Sample:
    if isinstance(picture, Sample):
        return picture
    if isinstance(picture, str | Path):
        return Sample(str(picture), Kind.UNLABELED)
    if not isinstance(picture, Image.Image | np.ndarray):
        raise InputError(f"Give a path, a PIL image or an RGB array, not a {type(picture).__name__}.")
    return Sample("", Kind.UNLABELED, image=picture)


def or_raise(result: Result) -> Detections:
    if isinstance(result, UnreadableImage):
        raise result
    return result
