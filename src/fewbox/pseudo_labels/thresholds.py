"""Count-matched thresholds: each class passes a set number of boxes per image. K is the number of classes."""

import torch
from torch import Tensor

SCORE_BINS = 100


def score_histogram(labels: Tensor, scores: Tensor, classes: int, bins: int = SCORE_BINS) -> Tensor:
    """(K, bins) boxes by class and by score from 0 to 1. The label -1 is padding."""
    places = labels.clamp(min=0) * bins + (scores * bins).long().clamp(0, bins - 1)
    counts = torch.zeros(classes * bins, device=labels.device)
    return counts.index_add_(0, places.flatten(), (labels >= 0).flatten().float()).view(classes, bins)


def count_matched(histogram: Tensor, counts: Tensor) -> Tensor:
    """(K,) the lowest scores that let no more than the (K,) counts through."""
    at_or_above = histogram.flip(1).cumsum(1).flip(1)
    return (at_or_above > counts[:, None]).sum(1) / histogram.shape[1]
