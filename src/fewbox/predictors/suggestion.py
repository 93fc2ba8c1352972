"""Which images are most worth labelling next.

An image is worth the model's doubt about its boxes, more so for classes with few labels, times its distance
from all images that are labeled or already picked. N is the number of images, K of classes, D of features.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.names import class_key
from fewbox.predictors.base import Predictor
from fewbox.predictors.results import readable

DOUBT_FROM = 0.5  # of the threshold. Every image has boxes with lower scores, so they tell nothing
SAME_PICTURE = 1e-3  # the distance within which two images are copies
LEAST_DOUBT = 1e-3  # so that distance alone decides among images in which nothing was found
ROWS_AT_ONCE = 1024


def most_useful(
    model: Predictor,
    candidates: list[str],
    known: list[str],
    labeled: Dataset,
    count: int,
    unreadable: list[str],
) -> list[Sample]:
    """The picks among the `candidates` with their boxes, best first. They are unlike the `known` images."""
    least = DOUBT_FROM * model.threshold
    if not (seen := list(readable(model, candidates, least, "Looking", unreadable))):
        return []
    found, features = [each for _, each in seen], None
    if found[0].features is not None:
        others = (each for _, each in readable(model, known, least, "Comparing", []))
        features = np.array([each.features for each in chain(found, others)])
    best = (seen[at] for at in pick(found, features, model.threshold, box_counts(labeled, model), count))
    return [sample.with_detections(every[every.scores >= model.threshold]) for sample, every in best]


def box_counts(labeled: Dataset, model: Predictor) -> np.ndarray:
    """(K,) the number of boxes of each of the model's classes."""
    key = class_key([labeled.classes, model.classes])
    counts = Counter(key(labeled.classes[label]) for sample in labeled.samples for label in sample.labels)
    return np.array([counts[key(name)] for name in model.classes])


def doubt(scores: np.ndarray, threshold: float) -> np.ndarray:
    """1 at the threshold, falling to 0 at a score of 1 and at DOUBT_FROM times the threshold."""
    return np.interp(scores, [DOUBT_FROM * threshold, threshold, 1], [0, 1, 0])


def directions(features: np.ndarray) -> np.ndarray:
    """(N, D) unit vectors, from the mean image. No feature drowns the rest, and none is blown up."""
    spread = features.std(0)
    standard = (features - features.mean(0)) / (spread + spread.mean() + 1e-6) + 1e-6
    return standard / np.linalg.norm(standard, axis=1, keepdims=True)


def distance_to_nearest(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(N,) the cosine distance of unit vectors, up to 1: unrelated is as far as can be."""
    blocks = np.split(points, range(ROWS_AT_ONCE, len(points), ROWS_AT_ONCE))
    return 1 - np.concatenate([(block @ others.T).max(1, initial=0) for block in blocks])


def pick(
    found: Sequence[Detections],
    features: np.ndarray | None,
    threshold: float,
    boxes_per_class: np.ndarray,
    count: int,
) -> list[int]:
    """Up to `count` indices into `found`, best first. Each pick takes time linear in N.

    `features` has a row for each of `found`, then one for each labeled image. Without them, doubt alone
    decides. `boxes_per_class` is (K,).
    """
    points, labeled = np.split(
        np.zeros((len(found), 1)) if features is None else directions(features), [len(found)]
    )
    distance = distance_to_nearest(points, labeled)
    images = np.repeat(np.arange(len(found)), [len(each) for each in found])
    labels = np.concatenate([each.labels for each in found])
    doubts = doubt(np.concatenate([each.scores for each in found]), threshold)
    known, picked = boxes_per_class + 1.0, list[int]()
    while len(picked) < count and (distance > SAME_PICTURE).any():
        rarity = known.mean() / known
        # The root, as the tenth box of an image teaches less than the first.
        need = np.sqrt(np.bincount(images, doubts * rarity[labels], len(found))) + LEAST_DOUBT
        best = int(np.where(distance > SAME_PICTURE, need * distance, 0).argmax())
        picked.append(best)
        np.add.at(known, found[best].labels[found[best].scores >= threshold], 1)
        distance = np.minimum(distance, 1 - points @ points[best])
        distance[best] = 0
    return picked
