"""Which boxes of a labelling pass are taught, judged over all of its images together."""

from dataclasses import replace

import numpy as np

from fewbox.boxes import iou
from fewbox.data.dataset import Kind, Sample

TAUGHT_RATE = 1.5  # boxes per image that are taught, as a multiple of the labeled set's
LEAST_TAUGHT_SCORE = 0.1  # the other images may hold far fewer objects than the labeled ones
CERTAIN_SCORE = 0.7  # a score is an expected fit, so from here on nearly all boxes are right
BOXES_PER_TAG = 1.3  # assumed for a class that has no true box
UNTAGGED_DOUBT = 0.5  # multiplies the scores of classes that a tagged image is not tagged with
SAME_OBJECT_IOU = 0.5


def thresholds_for_counts(labels: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(K,) for each class, the score that as many of its boxes exceed as `counts` says."""
    order = np.lexsort((-scores, labels))
    sizes = np.bincount(labels, minlength=len(counts))
    first_left_out = np.cumsum(sizes) - sizes + np.round(counts).astype(int)
    return np.where(
        np.round(counts) < sizes, np.append(scores[order], 0).take(first_left_out, mode="clip"), 0
    )


def heed_tags(sample: Sample) -> Sample:
    """The best box of each tagged class is certain, and takes the place of other classes' boxes on it."""
    assert sample.scores is not None
    is_tagged = np.isin(sample.labels, sample.tags)
    scores = np.where(is_tagged, sample.scores, UNTAGGED_DOUBT * sample.scores)
    best = [np.argmax(scores * (sample.labels == tag)) for tag in sample.tags if tag in sample.labels]
    on_best = iou(sample.boxes[:, None], sample.boxes[best]).max(1, initial=0) > SAME_OBJECT_IOU
    scores[on_best & ~is_tagged] = 0
    scores[best] = 1
    return replace(sample, scores=scores)


def sift(labelled: list[Sample], boxes_per_image: np.ndarray) -> list[Sample]:
    """Each class keeps somewhat more boxes per image than the labeled set has, with the chance of each.

    An image that is left with no box is dropped: a teacher that finds nothing has not shown it to be empty.
    """
    labelled = [heed_tags(sample) if sample.tags else sample for sample in labelled]
    tags = np.bincount([tag for sample in labelled for tag in sample.tags], minlength=len(boxes_per_image))
    expected = np.maximum(boxes_per_image * len(labelled), BOXES_PER_TAG * tags)
    labels = np.concatenate([sample.labels for sample in labelled])
    scores = np.concatenate([sample.scores for sample in labelled if sample.scores is not None])
    lowest = thresholds_for_counts(labels, scores, TAUGHT_RATE * expected).clip(LEAST_TAUGHT_SCORE, 0.99)
    # Nothing is known about a class that the teacher is not expected to find in these images.
    declared = None if expected.all() else frozenset(np.flatnonzero(expected).tolist())

    sifted = []
    for sample in labelled:
        assert sample.scores is not None
        keep = sample.scores > lowest[sample.labels]
        if keep.any() and set(sample.tags) <= set(sample.labels[keep]):
            boxes = {name: getattr(sample, name)[keep] for name in ("boxes", "labels", "crowd", "difficult")}
            chances = np.minimum(1, sample.scores[keep] / CERTAIN_SCORE)
            sifted.append(replace(sample, kind=Kind.BOXED, **boxes, scores=chances, declared=declared))
    return sifted
