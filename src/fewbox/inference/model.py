"""A detector with all that it needs to run, and its file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import torch

from fewbox.batches import Images
from fewbox.boxes import Detections
from fewbox.classes.tree_space import class_space
from fewbox.data.images import UnreadableImage
from fewbox.detectors import DETECTORS
from fewbox.detectors.base import Detector
from fewbox.detectors.descent import detect_nodes
from fewbox.errors import InputError
from fewbox.hardware import DTYPES, Hardware
from fewbox.inference import tiles
from fewbox.inference.feeding import Feeder, Picture, Seen, Size
from fewbox.inference.folding import folded
from fewbox.settings import Settings
from fewbox.stored import model_file, read_facts, read_tensors, to_settings, write_tensors

DEFAULT_THRESHOLD = 0.3  # where no images were held out to choose one


class Options(TypedDict, total=False):
    tile: bool | int  # cut each image into tiles as large as the training images were, or of so many pixels
    descend: bool  # name each box by the most specific node of the class tree that is sure enough
    wanted: Sequence[bool] | None  # the classes to report. With a tree, an unwanted terrier may be a dog


@dataclass
class Model:
    detector: Detector
    settings: Settings
    hardware: Hardware
    threshold: float = DEFAULT_THRESHOLD
    white_level: int | None = None  # the value of white in 16-bit images
    trained_on: list[str] = field(default_factory=list)  # content keys of the labeled images
    source_size: int | None = None  # the usual longest side of those images, before they were scaled
    predictor: Detector = field(init=False, repr=False)  # the detector, or a faster copy of it

    def __post_init__(self) -> None:
        self.predictor = self.detector

    @property
    def classes(self) -> tuple[str, ...]:
        return self.detector.classes.names

    @property
    def feeder(self) -> Feeder:
        return Feeder(self.settings.image_size, self.white_level, self.hardware)

    @overload
    def predict(
        self, images: Picture, threshold: float | None = None, **options: Unpack[Options]
    ) -> Detections: ...
    @overload
    def predict(
        self, images: list[Any], threshold: float | None = None, **options: Unpack[Options]
    ) -> list[Detections]: ...
    def predict(
        self, images: Any, threshold: float | None = None, **options: Unpack[Options]
    ) -> Detections | list[Detections]:
        """Find the objects in a path, a PIL image or an RGB array, or in each of a list of them."""
        several = isinstance(images, list | tuple)
        results = []
        for found in self.stream(images if several else [images], threshold, **options):
            if isinstance(found, UnreadableImage):
                raise found
            results.append(found)
        return results if several else results[0]

    def stream(
        self, images: Iterable[Picture], threshold: float | None = None, **options: Unpack[Options]
    ) -> Iterator[Detections | UnreadableImage]:
        """One result for each image, in order. Memory does not grow with their number."""
        for seen in self.survey(images, threshold, **options):
            yield seen if isinstance(seen, UnreadableImage) else seen.found

    def survey(
        self,
        images: Iterable[Picture],
        threshold: float | None = None,
        *,
        tile: bool | int = False,
        **options: Any,
    ) -> Iterator[Seen | UnreadableImage]:
        """Like `stream`, with the size of each image."""
        work = partial(self.run, threshold=self.threshold if threshold is None else threshold, **options)
        if not tile:
            return self.feeder.map(work, images)
        side = (self.source_size or self.settings.image_size) if tile is True else tile
        return (tiles.in_tiles(self.feeder, work, image, side) for image in images)

    def names(self, descend: bool) -> tuple[str, ...]:
        """What labels stand for."""
        return self.detector.classes.logit_names if descend else self.classes

    @torch.inference_mode()
    def run(
        self,
        batch: Images,
        sizes: Sequence[Size],
        threshold: float,
        descend: bool = False,
        wanted: Sequence[bool] | None = None,
    ) -> list[Seen]:
        """`sizes` are those of the originals, in whose pixels the boxes are given."""
        with self.hardware.autocast():
            if descend:
                found = detect_nodes(self.predictor, batch, threshold)
            else:
                mask = None if wanted is None else torch.tensor(wanted, device=self.hardware.device)
                found = self.predictor.detect(batch, threshold, mask)
        scales = torch.tensor(sizes, dtype=torch.float64) / batch.sizes.cpu()
        boxes = found.boxes.cpu() * scales.repeat(1, 2)[:, None]
        rows = zip(boxes.numpy(), found.scores.cpu().numpy(), found.labels.cpu().numpy(), strict=True)
        padded = (Detections(*row, self.names(descend)) for row in rows)
        return [Seen(each[each.labels >= 0], size) for each, size in zip(padded, sizes, strict=True)]

    def save(self, path: Path) -> None:
        values = asdict(self.settings)
        kept = {name: values[name] for name in architecture_keys(self.settings.detector)}
        kept["network"]["weights"] = "random"  # the file holds them all
        facts = {"settings": kept, "classes": self.classes, "threshold": self.threshold}
        facts |= {
            "tree": self.detector.classes.tree,
            "white_level": self.white_level,
            "trained_on": self.trained_on,
            "source_size": self.source_size,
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
            extras = facts["threshold"], facts["white_level"], facts["trained_on"], facts["source_size"]
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: its weights and its description do not agree.") from error
        model = cls(hardware.place(detector).eval().requires_grad_(False), settings, hardware, *extras)
        model.predictor = folded(model.detector, DTYPES[hardware.precision])
        return model


def architecture_keys(detector: str) -> tuple[str, ...]:
    """The settings that a model file keeps."""
    return "detector", "backbone", "image_size", "network", DETECTORS[detector].settings_group


@torch.inference_mode(False)  # a backbone finds its frozen layers by autograd, whatever the caller's mode
def build_detector(settings: Settings, classes: Sequence[str], tree: Any) -> Detector:
    return DETECTORS[settings.detector](settings, class_space(classes, tree))
