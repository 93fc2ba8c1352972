"""A detector with all that it needs to run, and its file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewbox.config import Settings
from fewbox.config.parsing import to_settings
from fewbox.core.batches import Images
from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.core.hardware import Hardware
from fewbox.core.stored import model_file, read_facts, read_tensors, write_tensors
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import ValueRange
from fewbox.evaluation.curves import Curves
from fewbox.loading.decoding import View, canvas_for
from fewbox.loading.reader import ImageReader
from fewbox.models import DETECTORS, create_detector
from fewbox.models.base import Detector
from fewbox.models.descent import detect_nodes
from fewbox.predictors.base import Predictor, Result, known_from
from fewbox.predictors.folding import folded

CHUNK = 64  # images that are decoded ahead, and sorted into batches by shape


@dataclass(eq=False)
class Model(Predictor):
    """Its weights never change: training and averaging make new models."""

    detector: Detector
    settings: Settings
    hardware: Hardware
    threshold: float = Predictor.threshold
    value_range: ValueRange | None = None
    trained_on: Sequence[str] = ()
    source_size: int | None = None
    tile_overlap: int | None = None
    overlaps: Sequence[Sequence[str]] | None = None
    curves: Curves | None = None
    reader: ImageReader | None = None  # a run's own, with its cache
    folded: Detector | None = None  # a faster copy of the detector
    descend: bool = False  # name each box by the most specific node of the class tree that is sure enough
    with_features: bool = False  # also give each image's features

    def __post_init__(self) -> None:
        self.classes = self.detector.classes.logit_names if self.descend else self.detector.classes.names
        self.tree = self.detector.classes.tree

    def with_options(self, tile: bool | int = False, descend: bool = False) -> Predictor:
        side = tile if tile is not True else self.source_size or self.settings.image_size
        return Predictor.with_options(replace(self, descend=True) if descend else self, side)

    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        reader, remaining = self.reader or ImageReader(self.hardware, self.value_range), iter(samples)

        def read(sample: Sample) -> tuple[Sample, Any]:
            return sample, reader.read(sample, self.settings.image_size)

        ahead = self.hardware.device.type != "cpu"  # on a CPU, a busy core holds up all of torch's threads
        with reader.workers() as each:
            upcoming = None
            while chunk := list(upcoming or each(read, islice(remaining, CHUNK))):
                upcoming = each(read, islice(remaining, CHUNK)) if ahead else None
                results, done = [view for _, view in chunk], 0
                for batch in sorted(self.batches(results)):
                    yield from results[done : (done := batch[0])]  # all that come before it are ready
                    own, views = zip(*(chunk[at] for at in batch), strict=True)
                    found = self.run(reader.stack(views), own, views, threshold)
                    for at, detections in zip(batch, found, strict=True):
                        results[at] = detections
                yield from results[done:]

    def batches(self, views: Sequence[Any]) -> Iterator[list[int]]:
        """Only images of one padded shape share a batch, so that none changes another's result."""
        by_canvas = defaultdict(list)
        for at, view in enumerate(views):
            if isinstance(view, View):
                by_canvas[canvas_for([view.size])].append(at)
        for (width, height), places in by_canvas.items():
            count = max(1, self.hardware.batch_pixels // (width * height))
            yield from (places[start : start + count] for start in range(0, len(places), count))

    @torch.inference_mode()
    def run(
        self, images: Images, samples: Sequence[Sample], views: Sequence[View], threshold: float
    ) -> list[Detections]:
        detector, maps = self.folded or self.detector, []
        with self.hardware.autocast(), ExitStack() as hooks:
            if self.with_features:
                hook = detector.backbone.register_forward_hook(lambda _, __, output: maps.append(output[-1]))
                hooks.enter_context(hook)
            if self.descend:
                batch = detect_nodes(detector, images, threshold)
            else:
                batch = detector.detect(images, threshold, self.declared(samples))
        features = mean_features(maps[0], images).cpu().numpy() if self.with_features else [None] * len(views)
        boxes, scores, labels = (tensor.cpu().numpy() for tensor in (batch.boxes, batch.scores, batch.labels))
        results = []
        for at, (sample, view) in enumerate(zip(samples, views, strict=True)):
            upright = view.to_source(boxes[at], sample.transform)
            found = Detections(upright, scores[at], labels[at], self.classes, view.source_size, features[at])
            results.append(found[found.labels >= 0])
        return results

    def declared(self, samples: Sequence[Sample]) -> Tensor | None:
        """(B, 1, K) the classes to report, if not all. Where only dogs are labeled, a terrier is a dog."""
        if all(sample.declared is None for sample in samples):
            return None
        rows = [[s.declared is None or at in s.declared for at in range(len(self.classes))] for s in samples]
        return torch.tensor(rows, device=self.hardware.device)[:, None]

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Model":
        """A copy with some other weights. The frozen ones are shared."""
        frozen = {id(each): each for each in self.detector.parameters() if not each.requires_grad}
        detector = deepcopy(self.detector, memo=frozen)
        detector.load_state_dict(weights, strict=False)
        return replace(self, detector=detector, folded=None)

    def weights(self, detector: Detector | None = None) -> dict[str, Tensor]:
        """All but the frozen parameters: its own, or those of a copy of its detector."""
        frozen = {name for name, each in self.detector.named_parameters() if not each.requires_grad}
        return {
            name: each
            for name, each in (detector or self.detector).state_dict().items()
            if name not in frozen
        }

    def facts(self) -> dict[str, Any]:
        values, group = asdict(self.settings), DETECTORS[self.settings.detector].settings_group
        kept = {name: values[name] for name in ("detector", "backbone", "image_size", "network", group)}
        kept["network"]["weights"] = "random"  # the file holds them all
        return super().facts() | {"settings": kept, "classes": self.detector.classes.names}

    def save(self, path: Path) -> None:
        write_tensors(path, "model", self.detector.state_dict(), self.facts())

    @classmethod
    def load(cls, path: Path, hardware: Hardware) -> "Model":
        facts = read_facts(path := model_file(path), "model")
        try:
            settings = to_settings(facts["settings"], path)
            with hardware.own_generators():
                detector = create_detector(settings, facts["classes"], facts["tree"])
            detector.load_state_dict(read_tensors(path))
            known = known_from(facts)
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: its weights and its description do not agree.") from error
        detector = hardware.place(detector).eval().requires_grad_(False)
        return cls(detector, settings, hardware, folded=folded(detector, hardware.dtype), **known)


def mean_features(maps: Tensor, images: Images) -> Tensor:
    """(B, D) the mean of (B, D, h, w) maps over the cells that are not all padding."""
    stride = images.pixels.shape[2] / maps.shape[2]
    rows, columns = (torch.arange(side, device=maps.device) * stride for side in maps.shape[2:])
    inside = (rows < images.sizes[:, 1:])[:, None, :, None] & (columns < images.sizes[:, :1])[:, None, None]
    return (maps.float() * inside).sum((2, 3)) / inside.sum((2, 3))
