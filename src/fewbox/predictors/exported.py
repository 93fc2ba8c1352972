"""A file that `export` wrote, as a predictor. Needs no torch."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fewbox.classes.nodes import Tree
from fewbox.core.boxes import Detections, area
from fewbox.core.errors import InputError
from fewbox.core.stored import check_format, upgraded
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage
from fewbox.loading.decoding import Decoder, Size, View
from fewbox.predictors.base import Predictor, Result, as_sample, known_from
from fewbox.predictors.runtimes import RUNTIMES, Runtime

MOST_CANDIDATES = 2000  # that go into NMS, for a graph that has none


class ExportedModel(Predictor):
    """It decodes and scales images as the model does, so the graph has none of that left to do."""

    def __init__(self, runtime: Runtime, name: str | Path = "The export") -> None:
        self.runtime, facts = runtime, {key: json.loads(value) for key, value in runtime.metadata.items()}
        check_format(facts.setdefault("format", 1), "model", Path(name))
        self.stored = upgraded(facts)
        vars(self).update(known_from(facts))
        self.classes, self.tree, self.image_size = (
            tuple(facts["classes"]),
            facts.get("tree"),
            facts["image_size"],
        )
        sides: Any = runtime.shape[2:0:-1]  # width and height
        self.fixed_size: Size | None = tuple(sides) if isinstance(sides[0], int) else None

    @classmethod
    def load(cls, path: Path) -> "ExportedModel":
        if not path.is_file():
            raise InputError(f"There is no model at {path}. Check the path.")
        weights = path.with_suffix(".bin")
        if path.suffix.lower() == ".xml" and not weights.is_file():
            raise InputError(f"{path} needs its weights, and {weights} is missing. Keep the two together.")
        try:
            return cls(RUNTIMES[path.suffix.lower()](path), path)
        except InputError:
            raise
        except Exception as error:  # onnxruntime's have no common base class
            raise InputError(f"{path} is not a file that `fewbox export` wrote, or is damaged.") from error

    def facts(self) -> dict[str, Any]:
        return self.stored | super().facts()

    def with_options(self, tile: bool | int = False, descend: bool = False) -> Predictor:
        if descend:
            raise InputError("An exported file cannot --descend. Give the model that it was made from.")
        return super().with_options(tile if tile is not True else self.source_size or self.image_size)

    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        decoder = Decoder(self.value_range)
        for sample in samples:
            view = self.read(decoder, sample)
            if not isinstance(view, View):
                yield view
                continue
            found = self.run(view, threshold)
            boxes = view.to_source(found.boxes.clip(0, np.tile(view.size, 2)), sample.transform)
            found = replace(found, boxes=boxes, size=view.source_size)
            yield found if sample.declared is None else self.as_declared(found, sample.declared)

    def inputs(self, paths: Iterable[str]) -> Iterator[np.ndarray]:
        """What the graph is given for each image that can be read."""
        views = (self.read(Decoder(self.value_range), as_sample(path)) for path in paths)
        return (view.array[None] for view in views if isinstance(view, View))

    def read(self, decoder: Decoder, sample: Sample) -> View | UnreadableImage:
        """For a graph of fixed size, the view is as large as fits, on a canvas of that size."""
        if not self.fixed_size:
            return decoder.read(sample, self.image_size)
        width, height = self.fixed_size
        sample = replace(sample, transform=replace(sample.transform, zoom=1, stretch=1))
        view = decoder.read(sample, max(width, height))
        if isinstance(view, View) and (excess := max(np.divide(view.size, self.fixed_size))) > 1:
            view = decoder.read(sample, int(max(width, height) / excess))
        if not isinstance(view, View):
            return view
        canvas, part = (
            np.full((height, width, 3), self.stored["padding"], np.uint8),
            view.array[:height, :width],
        )
        canvas[: part.shape[0], : part.shape[1]] = part
        return view._replace(array=canvas)

    def run(self, view: View, threshold: float) -> Detections:
        outputs = [each[0] for each in self.runtime.run(view.array[None])]
        if len(outputs) == 2:
            return self.suppress(outputs[0], outputs[1], threshold)
        found = Detections(outputs[0], outputs[1], outputs[2], self.classes)
        return found[(found.labels >= 0) & (found.scores >= threshold)]

    def suppress(self, boxes: np.ndarray, scores: np.ndarray, threshold: float) -> Detections:
        """NMS on the (P, 4) boxes and (P, K) scores of a graph that has none."""
        network = self.stored["settings"]["network"]
        rows, labels = np.nonzero(
            (scores >= max(threshold, network["score_floor"])) & (area(boxes)[:, None] > 0)
        )
        every = Detections(boxes[rows], scores[rows, labels], labels, self.classes)
        best = every[np.argsort(-every.scores, kind="stable")[:MOST_CANDIDATES]]
        return best.suppressed(network["nms_iou"])[: network["max_detections"]]

    def as_declared(self, found: Detections, declared: frozenset[int]) -> Detections:
        """Only these classes. Where only dogs are labeled, a terrier is a dog."""
        if self.tree:
            tree, labels = Tree(**self.tree), found.labels.copy()
            by_node = {tree.nodes[self.classes[label]]: label for label in declared}
            for row, name in enumerate(found.names):
                above = (by_node[node] for node in tree.upwards(tree.nodes[name]) if node in by_node)
                labels[row] = next(above, labels[row])
            found = replace(found, labels=labels).suppressed(self.stored["settings"]["network"]["nms_iou"])
        return found[np.isin(found.labels, list(declared))]
