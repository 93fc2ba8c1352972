"""Any model's detections, from a file, as a predictor."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.detections import read_detections
from fewbox.predictors.base import Predictor, Result


class DetectionsFile(Predictor):
    """Knows the images of one data set, to which the file's images and classes are matched."""

    def __init__(self, path: str | Path, dataset: Dataset) -> None:
        self.path, self.classes = path, dataset.classes
        self.found = {
            sample.path: replace(found, size=(sample.width, sample.height))
            for sample, found in zip(dataset.samples, read_detections(path, dataset), strict=True)
        }

    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        for sample in samples:
            if (found := self.found.get(sample.path)) is None:
                raise InputError(f"{self.path} says nothing of {sample.path or 'an image in memory'}.")
            if sample.window:
                part = Sample(sample.path, sample.kind).with_detections(found).crop(np.array(sample.window))
                assert part.scores is not None
                found = Detections(
                    part.boxes, part.scores, part.labels, self.classes, (part.width, part.height)
                )
                found = found[~part.ignored]
            yield found[found.scores >= threshold] if threshold else found  # scores may be logits
