"""The ground truth and the detections of a data set as columns, so that scoring needs no loop over boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fewbox.core.boxes import Detections, area, iou
from fewbox.datasets.dataset import NO_BOXES, NO_FLAGS, NO_LABELS, Dataset, Sample


@dataclass(frozen=True)
class Rows:
    images: np.ndarray  # (N,) indices into Table.samples
    labels: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 4)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, keep: np.ndarray) -> Self:
        return type(self)(**{name: column[keep] for name, column in vars(self).items()})

    @property
    def cells(self) -> np.ndarray:
        """(N,) one number for each pair of image and class. Boxes can match only within a cell."""
        return self.images << 32 | self.labels


@dataclass(frozen=True)
class TrueRows(Rows):
    areas: np.ndarray
    crowd: np.ndarray
    difficult: np.ndarray


@dataclass(frozen=True)
class FoundRows(Rows):
    scores: np.ndarray


@dataclass(frozen=True)
class Table:
    true: TrueRows
    found: FoundRows
    classes: tuple[str, ...]
    samples: list[Sample]  # by COCO image id, which is how pycocotools settles tied scores

    @cached_property
    def objects(self) -> TrueRows:
        """The boxes that a model must find."""
        return self.true[~(self.true.crowd | self.true.difficult)]


def tabulate(truth: Dataset, found: Sequence[Detections]) -> Table:
    """Gather the boxes. A detection of a class that its image's labellers never looked for is left out."""
    pairs = list(zip(truth.samples, found, strict=True))
    pairs.sort(key=lambda pair: (isinstance(pair[0].id, str), pair[0].id or 0))
    samples = [sample for sample, _ in pairs]
    found = [own if s.declared is None else own[np.isin(own.labels, list(s.declared))] for s, own in pairs]

    def shared_columns(groups: Sequence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            np.repeat(np.arange(len(groups)), [len(group.labels) for group in groups]).astype(np.int64),
            np.concatenate([NO_LABELS, *(group.labels for group in groups)]).astype(np.int64),
            np.concatenate([NO_BOXES, *(group.boxes for group in groups)]),
        )

    true = TrueRows(
        *shared_columns(samples),
        areas=np.concatenate([[], *(area(s.boxes) if s.areas is None else s.areas for s in samples)]),
        crowd=np.concatenate([NO_FLAGS, *(sample.crowd for sample in samples)]),
        difficult=np.concatenate([NO_FLAGS, *(sample.difficult for sample in samples)]),
    )
    scores = np.concatenate([[], *(own.scores for own in found)])
    return Table(true, FoundRows(*shared_columns(found), scores), truth.classes, samples)


def nearest(found: Rows, true: Rows, overlap: Callable = iou, least: float = 0.5) -> np.ndarray:
    """(D,) the true box in each detection's cell that overlaps it most; -1 if none reaches `least`."""
    order = np.argsort(true.cells, kind="stable")
    cells, wanted = true.cells[order], found.cells
    start, stop = np.searchsorted(cells, wanted), np.searchsorted(cells, wanted, side="right")
    best, best_overlap = np.full(len(found), -1), np.zeros(len(found))
    rows = np.flatnonzero(start < stop)
    while len(rows):  # round k tries the k-th box of every cell, so memory stays linear in crowded images
        candidates = order[start[rows]]
        overlaps = overlap(found.boxes[rows], true.boxes[candidates])
        better = overlaps > best_overlap[rows]
        best[rows[better]], best_overlap[rows[better]] = candidates[better], overlaps[better]
        start[rows] += 1
        rows = rows[start[rows] < stop[rows]]
    return np.where(best_overlap >= least, best, -1)
