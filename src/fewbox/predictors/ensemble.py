"""Fusing the detections of several predictors, or of one under test-time augmentation (TTA)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee

import numpy as np

from fewbox.core.boxes import Detections, Transform, iou
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Sample
from fewbox.predictors.base import Predictor, Result

FUSING_IOU = 0.55
VOTING_FLOOR = 0.25  # of the threshold: a member's box under the threshold still counts towards the mean


class Ensemble(Predictor):
    """Predictors with the same classes, under weighted boxes fusion."""

    def __init__(self, members: Sequence[Predictor]) -> None:
        if len({member.classes for member in members}) != 1:
            raise InputError("An ensemble needs one or more predictors, all with the same list of classes.")
        self.members = members
        self.describe_as(members[0])
        self.curves = None  # fused scores are not a member's
        self.threshold = float(np.mean([member.threshold for member in members]))
        self.trained_on = sorted({key for member in members for key in member.trained_on})

    def predictions(self, samples: Iterable[Sample], threshold: float) -> list[Iterator[Result]]:
        copies = zip(self.members, tee(samples, len(self.members)), strict=True)
        return [member.detect(own, threshold) for member, own in copies]

    def detect(self, samples: Iterable[Sample], threshold: float = 0) -> Iterator[Result]:
        for results in zip(*self.predictions(samples, VOTING_FLOOR * threshold), strict=True):
            if errors := [each for each in results if not isinstance(each, Detections)]:
                yield errors[0]
            else:
                found = fuse(results)
                yield found[found.scores >= threshold]


class TTA(Ensemble):
    """One predictor that sees each image under several transforms; by default, as it is and mirrored."""

    def __init__(
        self, predictor: Predictor, transforms: Sequence[Transform] = (Transform(), Transform(mirrored=True))
    ) -> None:
        super().__init__([predictor])
        self.transforms = transforms

    def predictions(self, samples: Iterable[Sample], threshold: float) -> list[Iterator[Result]]:
        def under(transform: Transform, own: Iterable[Sample]) -> Iterator[Result]:
            return self.members[0].detect((replace(each, transform=transform) for each in own), threshold)

        return list(map(under, self.transforms, tee(samples, len(self.transforms))))


def fuse(predictions: Sequence[Detections]) -> Detections:
    """Weighted boxes fusion (Solovyev et al., 2021): a box's score is its mean over the predictions.

    Each box joins the best one of its class that it overlaps, and moves it by the square of its score.
    """
    if len(predictions) == 1:
        return predictions[0]
    boxes, scores, labels = map(
        np.concatenate, zip(*((o.boxes, o.scores, o.labels) for o in predictions), strict=True)
    )
    order = np.argsort(-scores, kind="stable")
    every = replace(predictions[0], boxes=boxes, scores=scores, labels=labels)[order]
    sources = np.repeat(np.arange(len(predictions)), list(map(len, predictions)))[order]
    leaders, clusters = every.suppressed(FUSING_IOU), np.zeros(len(every), int)
    for label in np.unique(labels):
        rows, own = np.flatnonzero(every.labels == label), np.flatnonzero(leaders.labels == label)
        clusters[rows] = own[(iou(every.boxes[rows, None], leaders.boxes[own]) > FUSING_IOU).argmax(1)]

    votes, sums = np.zeros((len(leaders), len(predictions))), np.zeros((len(leaders), 5))
    np.maximum.at(votes, (clusters, sources), every.scores)
    np.add.at(sums, clusters, np.c_[every.boxes, np.ones(len(every))] * (every.scores[:, None] ** 2 + 1e-12))
    fused = replace(leaders, boxes=sums[:, :4] / sums[:, 4:], scores=votes.mean(1))
    return fused[np.argsort(-fused.scores, kind="stable")]
