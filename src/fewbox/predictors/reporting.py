"""From all that a predictor detects to what a user is shown: the wanted boxes, their image and their tracks.

K is the number of classes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fewbox.classes.nodes import Tree
from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets import video
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import as_rgb, load_image
from fewbox.datasets.names import class_key
from fewbox.evaluation.curves import Rate, threshold_for
from fewbox.predictors.base import Picture, Predictor, Result, as_sample
from fewbox.predictors.overlaps import one_class_each
from fewbox.predictors.tracking import Tracker

TRACKING_FLOOR = 0.5  # of the threshold: a box that scores this much can keep a track alive


@dataclass(frozen=True)
class Selection:
    """Which boxes a user wants. The fields are flags of `fewbox predict`."""

    threshold: float | None = None
    classes: Sequence[str] | None = None
    class_thresholds: Mapping[str, float] | None = None
    min_recall: float | None = None
    min_precision: float | None = None

    def __post_init__(self) -> None:
        flags = {"threshold": self.threshold} | {f"min-{rate}": value for rate, value in self.rates.items()}
        if len(given := [flag for flag, value in flags.items() if value is not None]) > 1:
            raise InputError(f"--{given[0]} and --{given[1]} each set the threshold. Give one of them.")
        flags |= {f"class-thresholds {name}": value for name, value in (self.class_thresholds or {}).items()}
        for flag, value in flags.items():
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"--{flag} is {value}. It must be from 0 to 1, such as 0.4.")
        if self.classes is not None and not self.classes:
            raise InputError("--classes names none. Give one or more, or leave it out.")

    @property
    def rates(self) -> dict[Rate, float]:
        asked: dict[Rate, float | None] = {"recall": self.min_recall, "precision": self.min_precision}
        return {rate: value for rate, value in asked.items() if value is not None}

    def by_class(self, facts: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of a model's classes is wanted, and its own threshold or NaN. Both are (K,)."""
        count = len(facts["classes"])
        wanted, thresholds = np.full(count, self.classes is None), np.full(count, np.nan)
        for name in [self.classes] if isinstance(self.classes, str) else self.classes or ():
            wanted |= kinds_of(name, facts)
        own = [(kinds_of(name, facts), value) for name, value in (self.class_thresholds or {}).items()]
        for kinds, value in sorted(own, key=lambda pair: -pair[0].sum()):  # a terrier's beats a dog's
            thresholds[kinds] = value
        return wanted, thresholds


def kinds_of(name: str, facts: Mapping[str, Any]) -> np.ndarray:
    """(K,) the class of that name in any spelling, and in a class tree all that lie below it."""
    lines = [[each] for each in facts["classes"]]
    if facts["tree"]:
        tree = Tree(**facts["tree"])
        lines = [[tree.names[node] for node in tree.upwards(tree.nodes[own])] for (own,) in lines]
    key = class_key([[each for line in lines for each in line]])
    if not (kinds := np.array([key(name) in map(key, line) for line in lines])).any():
        raise InputError(f"The model has no class {name!r}. Choose from: {', '.join(facts['classes'][:30])}.")
    return kinds


class Reporter:
    """Takes what its predictor detects from the score `least` on, image by image and in order."""

    def __init__(self, predictor: Predictor, selection: Selection, track: bool = False) -> None:
        self.predictor, self.tracker = predictor, Tracker() if track else None
        self.wanted, own = selection.by_class(Predictor.facts(predictor))
        for rate, value in selection.rates.items():
            if predictor.curves is None:
                raise InputError(
                    f"--min-{rate} needs scores on labeled images, and this model keeps none. "
                    "Give `fewbox predict` some with --val DATA."
                )
            for label in np.flatnonzero(self.wanted & np.isnan(own)):
                own[label] = threshold_for(predictor.curves, predictor.classes[label], rate, value)
        usual = predictor.threshold if selection.threshold is None else selection.threshold
        self.thresholds = np.where(np.isnan(own), usual, own)  # (K,)
        self.least = float(self.thresholds.min()) * (TRACKING_FLOOR if track else 1)

    def stream(self, pictures: Iterable[Picture]) -> Iterator[Result]:
        """A list is batched. Anything else may be a camera, so each frame is answered before the next."""
        if isinstance(pictures, Sequence):
            results = self.predictor.detect(map(as_sample, pictures), self.least)
            yield from map(self.report, map(as_sample, pictures), results)
            return
        for number, sample in enumerate(map(as_sample, pictures)):
            (result,) = self.predictor.detect([sample], self.least)
            yield self.report(sample, result, number)

    def report(self, sample: Sample, found: Result, number: int | None = None) -> Result:
        """`number` is the sample's place in a stream of frames."""
        if not isinstance(found, Detections):
            return found
        found = self.with_source(found, sample, number)
        if self.thresholds.any():  # at 0, all is reported as `eval` scores it
            floor = TRACKING_FLOOR if self.tracker else 1
            found = one_class_each(found[self.reach(found, floor)], self.predictor.overlaps)
        found = found[self.wanted[found.labels]]
        return self.tracker.update(found, self.reach(found, 1)) if self.tracker else found

    def reach(self, found: Detections, share: float) -> np.ndarray:
        """(N,) the boxes that reach a share of their class's threshold. In 32 bits, as a network's scores."""
        return found.scores.astype(np.float32) >= (share * self.thresholds[found.labels]).astype(np.float32)

    def with_source(self, found: Detections, sample: Sample, number: int | None) -> Detections:
        value_range = self.predictor.value_range
        if sample.image is not None:
            return replace(found, frame=number, load_image=partial(as_rgb, sample.image, value_range))
        if frame := video.split_frame(sample.path):
            read = partial(video.read_frame, *frame, again=True)
            return replace(
                found, path=frame[0], frame=frame[1], seconds=video.seconds(*frame), load_image=read
            )
        read = partial(load_image, sample.path, value_range=value_range)
        return replace(found, path=sample.path, load_image=read)
