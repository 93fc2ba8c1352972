"""A detector with all that it needs to run, and its file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewbox.batches import stack_images, to_floats
from fewbox.boxes import Detections
from fewbox.classes.tree_space import class_space
from fewbox.data.images import UnreadableImage, as_rgb, image_size, load_image
from fewbox.data.views import as_bytes, canvas_for, fitted
from fewbox.detectors import DETECTORS
from fewbox.detectors.base import Detector
from fewbox.errors import InputError
from fewbox.hardware import Hardware
from fewbox.settings import Settings
from fewbox.stored import model_file, read_facts, read_tensors, to_settings, write_tensors

DEFAULT_THRESHOLD = 0.3  # where no images were held out to choose one
CHUNK = 64  # images that are decoded ahead, and sorted into batches by shape
Picture = str | Path | Image.Image | np.ndarray


@dataclass(frozen=True)
class Prepared:
    pixels: Tensor  # (h, w, 3) bytes at the model's size
    size: tuple[int, int]  # of the original


@dataclass
class Model:
    detector: Detector
    settings: Settings
    hardware: Hardware
    threshold: float = DEFAULT_THRESHOLD
    white_level: int | None = None  # the value of white in 16-bit images
    trained_on: list[str] = field(default_factory=list)  # content keys of the labeled images

    @property
    def classes(self) -> tuple[str, ...]:
        return self.detector.classes.names

    @overload
    def predict(self, images: Picture, threshold: float | None = None) -> Detections: ...
    @overload
    def predict(self, images: list[Any], threshold: float | None = None) -> list[Detections]: ...
    def predict(self, images: Any, threshold: float | None = None) -> Detections | list[Detections]:
        """Find the objects in a path, a PIL image or an RGB array, or in each of a list of them."""
        threshold = self.threshold if threshold is None else threshold
        if not isinstance(images, list | tuple):
            return self.run([self.prepare(images)], threshold)[0]
        results = []
        for found in self.stream(images, threshold):
            if isinstance(found, UnreadableImage):
                raise found
            results.append(found)
        return results

    def stream(self, images: Iterable[Picture], threshold: float) -> Iterator[Detections | UnreadableImage]:
        """One result for each image, in order. Memory does not grow with their number."""

        def attempt(image: Picture) -> Prepared | UnreadableImage:
            try:
                return self.prepare(image)
            except UnreadableImage as error:
                return error

        remaining = iter(images)
        with ThreadPoolExecutor(self.hardware.loaders) as pool:
            upcoming = pool.map(attempt, islice(remaining, CHUNK))
            while chunk := list(upcoming):
                upcoming = pool.map(attempt, islice(remaining, CHUNK))
                found = iter(self.run([item for item in chunk if isinstance(item, Prepared)], threshold))
                yield from (next(found) if isinstance(item, Prepared) else item for item in chunk)

    def prepare(self, picture: Picture) -> Prepared:
        longest = self.settings.image_size
        if isinstance(picture, str | Path):
            size, image = (
                image_size(str(picture)),
                load_image(str(picture), longest=longest, white_level=self.white_level),
            )
        else:
            image = as_rgb(picture, self.white_level)
            size = image.size
        return Prepared(
            as_bytes(image.resize(fitted(*size, longest), Image.Resampling.BILINEAR, reducing_gap=2)), size
        )

    @torch.no_grad()
    def run(self, images: Sequence[Prepared], threshold: float) -> list[Detections]:
        """Only images of one padded shape share a batch, so that none changes another's result."""
        by_canvas = defaultdict(list)
        for index, image in enumerate(images):
            by_canvas[canvas_for([(image.pixels.shape[1], image.pixels.shape[0])])].append(index)
        results = {}
        for (width, height), indices in by_canvas.items():
            count = max(1, self.hardware.batch_pixels // (width * height))
            for batch in (indices[start : start + count] for start in range(0, len(indices), count)):
                inputs = stack_images([images[index].pixels for index in batch], width, height)
                with self.hardware.autocast():
                    found = self.detector.detect(to_floats(inputs.to(self.hardware.device)), threshold)
                found = found.to(torch.device("cpu"))
                for row, index in enumerate(batch):
                    one, scale = found[row], np.divide(images[index].size, inputs.sizes[row].numpy())
                    boxes = one.boxes.numpy() * np.tile(scale, 2)
                    every = Detections(boxes, one.scores.numpy(), one.labels.numpy(), self.classes)
                    results[index] = every[every.labels >= 0]
        return [results[index] for index in range(len(images))]

    def save(self, path: Path) -> None:
        values = asdict(self.settings)
        kept = {name: values[name] for name in architecture_keys(self.settings.detector)}
        kept["network"]["weights"] = "random"  # the file holds them all
        facts = {"settings": kept, "classes": self.classes, "threshold": self.threshold}
        facts |= {
            "tree": self.detector.classes.tree,
            "white_level": self.white_level,
            "trained_on": self.trained_on,
        }
        write_tensors(path, "model", self.detector.state_dict(), facts)

    @classmethod
    def load(cls, path: Path, hardware: Hardware) -> "Model":
        path = model_file(path)
        facts = read_facts(path, "model")
        try:
            settings = to_settings(facts["settings"], path)
            detector = build_detector(settings, facts["classes"], facts["tree"])
            detector.load_state_dict(read_tensors(path))
            extras = facts["threshold"], facts["white_level"], facts["trained_on"]
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: its weights and its description do not agree.") from error
        return cls(hardware.place(detector).eval().requires_grad_(False), settings, hardware, *extras)


def architecture_keys(detector: str) -> tuple[str, ...]:
    """The settings that a model file keeps."""
    return "detector", "backbone", "image_size", "network", DETECTORS[detector].settings_group


def build_detector(settings: Settings, classes: Sequence[str], tree: Any) -> Detector:
    return DETECTORS[settings.detector](settings, class_space(classes, tree))
