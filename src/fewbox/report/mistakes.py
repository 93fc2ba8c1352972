"""What a model gets right and wrong at its threshold, with a match at IoU 0.5."""

from dataclasses import dataclass, replace

import numpy as np

from fewbox.evaluation.coco import IOUS, evaluator, verdicts
from fewbox.evaluation.table import Table
from fewbox.evaluation.threshold import count_reaching

MOST_CONFUSED_CLASSES = 20


@dataclass(frozen=True)
class Tally:
    """Counts, as numbers or as arrays of one shape."""

    objects: np.ndarray
    hits: np.ndarray
    false_alarms: np.ndarray

    def __getitem__(self, index: int) -> "Tally":
        return Tally(self.objects[index], self.hits[index], self.false_alarms[index])

    @property
    def misses(self) -> np.ndarray:
        return self.objects - self.hits

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self.hits, self.hits + self.false_alarms)

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self.hits, self.objects)

    @property
    def f1(self) -> np.ndarray:
        return _ratio(2 * self.hits, self.hits + self.false_alarms + self.objects)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


class Mistakes:
    def __init__(self, table: Table, threshold: float) -> None:
        self.table, self.threshold = table, threshold
        self.objects = table.true[table.true.counted]
        (self.right,), (self.wrong,) = verdicts(table, IOUS[:1], most=len(table.found))
        self.shown = table.found.scores >= threshold

    def at(self, thresholds: np.ndarray) -> Tally:
        """The counts over all images and classes, at each of some other thresholds."""
        scores = self.table.found.scores
        hits, false_alarms = (count_reaching(scores[rows], thresholds) for rows in (self.right, self.wrong))
        return Tally(np.full(len(thresholds), len(self.objects)), hits, false_alarms)

    def per_class(self) -> Tally:
        return self._tally(self.objects.labels, self.table.found.labels, len(self.table.classes))

    def per_image(self) -> Tally:
        return self._tally(self.objects.images, self.table.found.images, len(self.table.image_order))

    def _tally(self, true: np.ndarray, found: np.ndarray, groups: int) -> Tally:
        members = true, found[self.right & self.shown], found[self.wrong & self.shown]
        return Tally(*(np.bincount(each, minlength=groups) for each in members))

    def kinds(self) -> dict[str, int]:
        """How many mistakes are of each of TIDE's six kinds (Bolya et al., 2020)."""
        run = evaluator(self._judged())
        run.params.max_dets = [len(self.table.found)]
        run.evaluate()
        return run.tide_errors()["counts"]

    def confusions(self) -> tuple[list[str], np.ndarray]:
        """The classes most often mistaken, and their counts as (true, found); the last of each is nothing."""
        table = self._judged()
        present = np.union1d(table.true.labels, table.found.labels)
        run = evaluator(table)
        run.params.cat_ids = present.tolist()
        matrix = run.confusion_matrix(max_det=len(table.found))["matrix"].astype(int)
        errors = (matrix.sum(0) + matrix.sum(1) - 2 * matrix.diagonal())[:-1]
        chosen = np.sort(np.argsort(-errors, kind="stable")[:MOST_CONFUSED_CLASSES])
        rows = np.r_[chosen, -1]
        return [table.classes[label] for label in present[chosen]], matrix[np.ix_(rows, rows)]

    def _judged(self) -> Table:
        found = self.table.found[self.shown & (self.right | self.wrong)]
        return replace(self.table, true=self.objects, found=found)
