"""One class for each object, except where the labels show that two classes can share a box.

NMS works within a class, since AP gains from a second guess. Someone who counts objects does not.
"""

from collections.abc import Iterable, Sequence

from fewbox.core.boxes import Detections, overlapping
from fewbox.datasets.dataset import Sample

SAME_BOX_IOU = 0.7


def find_overlaps(samples: Iterable[Sample], classes: Sequence[str]) -> list[list[str]]:
    """The pairs of classes that share a box somewhere, as a rider and a motorbike may."""
    pairs = set()
    for sample in samples:
        single = sample.select(~sample.crowd)
        for first, second in single.labels[overlapping(single.boxes, SAME_BOX_IOU)].tolist():
            pairs.add((min(first, second), max(first, second)))
    return [[classes[first], classes[second]] for first, second in sorted(pairs) if first != second]


def one_class_each(found: Detections, overlaps: Sequence[Sequence[str]] | None) -> Detections:
    """Without the second guesses. Where `overlaps` is not known, no box can be taken for one."""
    if overlaps is None:
        return found
    names, allowed = found.names, set(map(frozenset, overlaps))
    pairs = overlapping(found.boxes, SAME_BOX_IOU).tolist()
    return found.without_losers(
        [[a, b] for a, b in pairs if names[a] != names[b] and {names[a], names[b]} not in allowed]
    )
