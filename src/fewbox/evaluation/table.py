"""The true and the found boxes of a whole data set as columns, so that scoring needs no loop over boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fewbox.boxes import Detections, area, intersection, iou
from fewbox.data.dataset import NO_BOXES, NO_FLAGS, NO_LABELS, Dataset


@dataclass(frozen=True)
class Rows:
    images: np.ndarray  # (N,) indices into Dataset.samples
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

    @property
    def counted(self) -> np.ndarray:
        """(N,) the boxes that a model must find."""
        return ~(self.crowd | self.difficult)


@dataclass(frozen=True)
class FoundRows(Rows):
    scores: np.ndarray


@dataclass(frozen=True)
class Table:
    true: TrueRows
    found: FoundRows  # in the order that settles tied scores
    classes: tuple[str, ...]
    image_order: list[int]  # the samples by COCO image id, which is how pycocotools settles ties


def tabulate(truth: Dataset, found: Sequence[Detections]) -> Table:
    """Gather the boxes. A detection of a class that its image's labellers never looked for is left out."""
    pairs = list(zip(truth.samples, found, strict=True))
    ids = [(isinstance(sample.id, str), sample.id or 0) for sample in truth.samples]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    samples = [truth.samples[index] for index in order]
    judged = [
        seen if sample.declared is None else seen[np.isin(seen.labels, list(sample.declared))]
        for sample, seen in (pairs[index] for index in order)
    ]

    def shared_columns(groups: Sequence) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            np.repeat(order, [len(group.labels) for group in groups]).astype(np.int64),
            np.concatenate([NO_LABELS, *(group.labels for group in groups)]).astype(np.int64),
            np.concatenate([NO_BOXES, *(group.boxes for group in groups)]),
        )

    true = TrueRows(
        *shared_columns(samples),
        areas=np.concatenate([[], *(area(s.boxes) if s.areas is None else s.areas for s in samples)]),
        crowd=np.concatenate([NO_FLAGS, *(sample.crowd for sample in samples)]),
        difficult=np.concatenate([NO_FLAGS, *(sample.difficult for sample in samples)]),
    )
    scores = np.concatenate([[], *(seen.scores for seen in judged)])
    return Table(true, FoundRows(*shared_columns(judged), scores), truth.classes, order)


def coverage(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """(N,) the share of each box that lies inside the region of the same row."""
    return intersection(boxes, regions) / np.maximum(area(boxes), 1e-9)


def nearest(
    found: Rows, true: Rows, overlap: Callable[[np.ndarray, np.ndarray], np.ndarray] = iou
) -> np.ndarray:
    """(D,) the true box in each detection's cell that overlaps it most; -1 if none reaches one half."""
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
    return np.where(best_overlap >= 0.5, best, -1)
