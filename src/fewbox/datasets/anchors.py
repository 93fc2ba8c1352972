"""YOLOv2's dimension clusters: k-means on the sizes of boxes, with the distance 1 - IoU."""

import numpy as np

RESTARTS = 8
MAX_ITERATIONS = 100
MAX_BOXES = 20_000  # a sample of this many is clustered; more would not move the means


def centered_iou(sizes: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """(k, N) from (N, 2) and (k, 2) widths and heights, as if all the boxes had one centre."""
    (width, height), (prior_width, prior_height) = sizes.T, priors.T[..., None]
    shared = np.minimum(width, prior_width) * np.minimum(height, prior_height)
    return shared / (width * height + prior_width * prior_height - shared)


def mean_iou(sizes: np.ndarray, priors: np.ndarray) -> float:
    """Of each box with its closest prior."""
    parts = np.array_split(sizes, len(sizes) // MAX_BOXES + 1)
    return sum(float(centered_iou(part, priors).max(0).sum()) for part in parts) / len(sizes)


def kmeans_plus_plus(sizes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Each further prior is a box, drawn in proportion to its squared distance from the others."""
    priors = sizes[random.integers(len(sizes), size=1)]
    for _ in range(count - 1):
        chances = (1 - centered_iou(sizes, priors).max(0)) ** 2 + 1e-12
        priors = np.vstack([priors, random.choice(sizes, p=chances / chances.sum())])
    return priors


def cluster(sizes: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """(count, 2) priors for (N, 2) sizes, smallest first. There are fewer if the boxes have fewer sizes.

    Moving each prior to the mean of its boxes need not raise the IoU, so the best of all iterations is kept.
    """
    random = np.random.default_rng(seed)
    sizes = random.permutation(sizes)[:MAX_BOXES]
    count = min(count, len(np.unique(sizes, axis=0)))
    best, best_iou = sizes[:count], 0.0
    for _ in range(RESTARTS):
        priors = kmeans_plus_plus(sizes, count, random)
        for _ in range(MAX_ITERATIONS):
            overlaps = centered_iou(sizes, priors)
            if (reached := overlaps.max(0).mean()) > best_iou:
                best, best_iou = priors, reached
            assignment = overlaps.argmax(0)
            members = np.bincount(assignment, minlength=count)[:, None]
            sums = np.stack([np.bincount(assignment, side, count) for side in sizes.T], 1)
            priors, before = np.where(members, sums / members.clip(min=1), priors), priors
            if np.allclose(priors, before, rtol=1e-3):
                break
    return best[best.prod(1).argsort()]
