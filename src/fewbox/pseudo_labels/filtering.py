"""Which boxes of a labelling pass are taught, judged over all of its images together."""

from dataclasses import replace

import numpy as np
import torch

from fewbox.core.boxes import Detections, iou
from fewbox.datasets.dataset import NO_LABELS, Sample
from fewbox.pseudo_labels.thresholds import count_matched, score_histogram

KEPT_RATE = 1.5  # boxes per image that are taught, as a multiple of the labeled set's
LEAST_KEPT_SCORE = 0.1  # the other images may hold far fewer objects than the labeled ones
CERTAIN_SCORE = 0.7  # a score is an expected fit, so from here on nearly all boxes are right
BOXES_PER_TAG = 1.3  # assumed for a class that has no true box
UNTAGGED_DOUBT = 0.5  # multiplies the scores of classes that a tagged image is not tagged with
SAME_OBJECT_IOU = 0.5
SECOND_GUESS_IOU = 0.4  # two boxes of a class that overlap by more are seldom two objects


def without_second_guesses(sample: Sample) -> Sample:
    assert sample.scores is not None
    found = Detections(sample.boxes, sample.scores, sample.labels, (), (sample.width, sample.height))
    return sample.with_detections(found.suppressed(SECOND_GUESS_IOU))


def apply_tags(sample: Sample) -> Sample:
    """The best box of each tagged class is certain, and takes the place of other classes' boxes on it."""
    assert sample.scores is not None
    is_tagged = np.isin(sample.labels, sample.tags)
    scores = np.where(is_tagged, sample.scores, UNTAGGED_DOUBT * sample.scores)
    best = [np.argmax(scores * (sample.labels == tag)) for tag in sample.tags if tag in sample.labels]
    on_best = iou(sample.boxes[:, None], sample.boxes[best]).max(1, initial=0) > SAME_OBJECT_IOU
    scores[on_best & ~is_tagged] = 0
    scores[best] = 1
    return replace(sample, scores=scores)


def filter_pseudo_labels(
    labelled: list[Sample], boxes_per_image: np.ndarray, threshold: float | None = None
) -> list[Sample]:
    """Each class keeps somewhat more boxes per image than the (K,) labeled set has, with the chance of each.

    An image that is left with no box is dropped: a teacher that finds nothing has not shown it to be empty.
    """
    labelled = [
        apply_tags(sample) if sample.tags else sample for sample in map(without_second_guesses, labelled)
    ]
    tags = np.bincount([tag for sample in labelled for tag in sample.tags], minlength=len(boxes_per_image))
    expected = np.maximum(boxes_per_image * len(labelled), BOXES_PER_TAG * tags)
    labels = torch.from_numpy(np.concatenate([NO_LABELS, *(sample.labels for sample in labelled)]))
    scores = torch.from_numpy(np.concatenate([[], *(s.scores for s in labelled if s.scores is not None)]))
    histogram = score_histogram(labels, scores, len(expected), bins=1000)
    fitted = count_matched(histogram, torch.from_numpy(KEPT_RATE * expected).round()).numpy()
    lowest = fitted.clip(LEAST_KEPT_SCORE, 0.99) if threshold is None else np.full(len(fitted), threshold)
    # Nothing is known about a class that the teacher is not expected to find in these images.
    declared = None if expected.all() else frozenset(np.flatnonzero(expected).tolist())

    kept = []
    for sample in labelled:
        assert sample.scores is not None
        chances = np.minimum(1, sample.scores / CERTAIN_SCORE)
        taught = replace(sample, scores=chances, declared=declared).select(
            sample.scores >= lowest[sample.labels]
        )
        if len(taught.boxes) and set(sample.tags) <= set(taught.labels):
            kept.append(taught)
    return kept
