"""How far a copy of a model, such as one in int8, finds what the original does. It needs no labels."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Dataset
from fewbox.evaluation.coco import IOUS, match
from fewbox.evaluation.scores import score
from fewbox.evaluation.table import tabulate
from fewbox.predictors.base import Predictor, as_sample
from fewbox.predictors.overlaps import one_class_each


@dataclass(frozen=True)
class Agreement:
    images: int
    boxes: int  # of the original, at its threshold
    kept: int  # of those, which the copy has too: of the same class, at IoU 0.5
    added: int  # the copy's other boxes
    AP: float  # of the copy, with the original's boxes as the truth; -1 if there are none
    seconds: float  # that the copy takes for an image
    original_seconds: float

    def __str__(self) -> str:
        new, old = 1000 * self.seconds, 1000 * self.original_seconds
        speed = f"An image takes {new:.0f} ms, against {old:.0f} ms in fp32."
        if not self.boxes:
            return f"The original finds nothing in {self.images} images, so agreement is not known.\n{speed}"
        return (
            f"On {self.images} images it agrees on {self.kept} of the original's {self.boxes} boxes "
            f"({self.kept / self.boxes:.1%}), and adds {self.added}.\n"
            f"With the original's boxes as the truth, its mAP is {100 * self.AP:.1f}.\n{speed}"
        )


def agreement(original: Predictor, copy: Predictor, paths: Sequence[str]) -> Agreement:
    (wanted, original_seconds), (found, seconds) = timed(original, paths), timed(copy, paths)
    wanted, shown = (
        [one_class_each(each[each.scores >= original.threshold], original.overlaps) for each in own]
        for own in (wanted, found)
    )
    truth = Dataset(
        original.classes, [as_sample(p).with_detections(w) for p, w in zip(paths, wanted, strict=True)]
    )
    table = tabulate(truth, shown)
    kept = int((match(table, IOUS[:1], len(table.found)) >= 0).sum())
    counts = len(paths), len(table.objects), kept, len(table.found) - kept
    return Agreement(*counts, score(truth, found).AP, seconds, original_seconds)


def timed(predictor: Predictor, paths: Sequence[str]) -> tuple[list[Detections], float]:
    """All that it finds in each image, and the median seconds from a file to that."""
    found, seconds = [], []
    for path in paths:
        started = time.perf_counter()
        found.append(predictor.predict(path, 0))
        seconds.append(time.perf_counter() - started)
    return found, median(seconds[1:] or seconds)  # the first also compiles
