"""Error analysis at a model's threshold and IoU 0.5. All counts come from one matching, so they add up."""

from dataclasses import replace

import numpy as np

from fewbox.evaluation.coco import FALSE_POSITIVE, IOUS, match
from fewbox.evaluation.table import Rows, Table, nearest

MAX_CLASSES = 20  # named in the confusion matrix
BACKGROUND_IOU = 0.1


class Errors:
    def __init__(self, table: Table, threshold: float) -> None:
        self.table, self.kept = table, table.found.scores >= threshold
        (self.matches,) = match(table, IOUS[:1], len(table.found))
        matched = self.matches[self.kept & (self.matches >= 0)]
        self.tp, self.fn = table.objects[matched], _without(table.objects, matched)
        fp = table.found[self.kept & (self.matches == FALSE_POSITIVE)]
        self.fp = fp[np.argsort(-fp.scores, kind="stable")]
        # A classification error pairs an object that was not found with the best false positive on it.
        targets, first = np.unique(nearest(_classless(self.fp), _classless(self.fn)), return_index=True)
        self.misclassified_fp, self.misclassified_fn = first[targets >= 0], targets[targets >= 0]

    def counts(self, column: str, groups: int) -> np.ndarray:
        """(groups, 3) TP, FP and FN, by "labels" or by "images"."""
        counts = [np.bincount(getattr(own, column), minlength=groups) for own in (self.tp, self.fp, self.fn)]
        return np.stack(counts, axis=1)

    def types(self) -> dict[str, tuple[int, int]]:
        """The false positives and the false negatives of each type, after TIDE (Bolya et al., 2020)."""
        fp, fn = _without(self.fp, self.misclassified_fp), _without(self.fn, self.misclassified_fn)
        any_class = _classless(fp), _classless(self.table.objects)
        duplicate, near = nearest(*any_class) >= 0, nearest(*any_class, least=BACKGROUND_IOU) >= 0
        loose = ~duplicate & (nearest(fp, self.table.objects, least=BACKGROUND_IOU) >= 0)
        missed = nearest(fn, fp[loose], least=BACKGROUND_IOU) < 0
        return {
            "Classification": (len(self.misclassified_fp), len(self.misclassified_fn)),
            "Localization": (loose.sum(), (~missed).sum()),
            "Both": ((near & ~duplicate & ~loose).sum(), 0),
            "Duplicate": (duplicate.sum(), 0),
            "Background": ((~near).sum(), 0),
            "Missed": (0, missed.sum()),
        }

    def confusion_matrix(self) -> tuple[list[str], np.ndarray]:
        """The classes with the most errors, and the counts as (true, predicted).

        After those classes come all others as one, if there are any, and last the background.
        """
        counts = self.counts("labels", len(self.table.classes))
        present = np.flatnonzero(counts.any(1))
        named = np.sort(present[np.argsort(-counts[present, 1:].sum(1), kind="stable")[:MAX_CLASSES]])
        index = np.full(len(counts), len(named))
        index[named] = np.arange(len(named))
        tp, fp, fn = (index[own.labels] for own in (self.tp, self.fp, self.fn))
        predicted = np.full(len(fn), -1)
        predicted[self.misclassified_fn] = fp[self.misclassified_fp]
        matrix = np.zeros((index[present].max() + 2,) * 2, int)
        for row, column in (tp, tp), (fn, predicted), (-1, np.delete(fp, self.misclassified_fp)):
            np.add.at(matrix, (row, column), 1)  # type: ignore[arg-type]
        return [self.table.classes[label] for label in named], matrix


def _without(rows: Rows, indices: np.ndarray) -> Rows:
    return rows[np.delete(np.arange(len(rows)), indices)]


def _classless(rows: Rows) -> Rows:
    return replace(rows, labels=np.zeros_like(rows.labels))
