"""Images that belong on one side of a split, and drawing a part of a data set that keeps them together."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np

from fewbox.datasets.conventions import is_layout_folder
from fewbox.datasets.dataset import Sample
from fewbox.datasets.duplicates import ROBOFLOW, Pair, content_key, copy_pairs, near_duplicate_pairs
from fewbox.datasets.files import stem
from fewbox.datasets.video import VIDEO_SUFFIXES, split_frame

log = logging.getLogger(__name__)

_VIDEO = "|".join(suffix[1:] for suffix in VIDEO_SUFFIXES)
FRAME = re.compile(rf"(.+[._](?:{_VIDEO}))[-_]+\d+|(.*)frame[=_ -]?\d+", re.IGNORECASE)
OVERSHOOT = 1.5  # how much larger than asked a part may get, to take a group whole


def source_of(path: str) -> Hashable:
    """The video or photo that an image was made from, where its name says so. Else None."""
    if frame := split_frame(path):
        return frame[0]
    name, folder = stem(path), os.path.dirname(path)
    exported = ROBOFLOW.fullmatch(name)
    if not (saved := FRAME.fullmatch(exported[1] if exported else name)):
        return exported and ("photo", exported[1])
    if not (clip := saved[1] or saved[2]):
        return folder  # only its folder tells one frame_7 from another
    home = () if exported else tuple(part for part in folder.split(os.sep) if not is_layout_folder(part))
    return home, clip


def _source_pairs(paths: Sequence[str]) -> list[Pair]:
    first: dict[Hashable, int] = {}
    return [(at, first.setdefault(each, at)) for at, each in enumerate(map(source_of, paths)) if each]


def _connected_components(order: Sequence[int], pairs: Iterable[Pair]) -> list[list[int]]:
    """The groups that `pairs` link, by union-find. Groups and their members follow `order`."""
    parents = list(range(len(order)))

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    for first, second in pairs:
        parents[root(first)] = root(second)
    groups: dict[int, list[int]] = {}
    for at in order:
        groups.setdefault(root(at), []).append(at)
    return list(groups.values())


def _ends_first(paths: Sequence[str], pairs: Iterable[Pair]) -> list[int]:
    """The last frames of every group first, since a video's end is the part least like the rest.

    The order is by file name alone, so that moving the folders changes nothing.
    """
    names = [re.sub(r"\d+", lambda number: number[0].zfill(20), os.path.basename(path)) for path in paths]
    order = sorted(range(len(paths)), key=names.__getitem__, reverse=True)
    groups = _connected_components(order, pairs)
    depth = {at: place / len(group) for group in groups for place, at in enumerate(group)}
    return sorted(order, key=depth.__getitem__)


def _take_groups(
    groups: list[list[int]], count: int, labels: Sequence[set[int]], barred: Collection[int]
) -> set[int]:
    """About `count` images in whole groups, the first groups first, and none with a `barred` image.

    Each class among the images' `labels` ends on both sides where it can, and always stays with the rest.
    """
    classes = {group[0]: set[int]().union(*(labels[at] for at in group)) for group in groups}
    left = Counter(label for each in classes.values() for label in each)  # the groups that are not drawn
    free = [group for group in groups if not any(at in barred for at in group)]
    total = len(labels) - len(barred)
    drawn, covered = set[int](), set[int]()

    def take(group: list[int], most: float) -> None:
        own = classes[group[0]]
        fits = len(drawn) < count and len(drawn) + len(group) <= min(most, total - 1)
        if fits and group[0] not in drawn and all(left[label] > 1 for label in own):
            drawn.update(group)
            covered.update(own)
            left.subtract(own)

    for label in sorted(left, key=left.__getitem__):
        for group in free:
            if label in classes[group[0]] and label not in covered:
                take(group, OVERSHOOT * count)
    for group in free:
        take(group, OVERSHOOT * count)
    for group in sorted(free, key=len):  # a few long videos: the shortest
        if len(drawn) < count / 2:
            take(group, total / 2)
    return drawn


def group_split(
    paths: Sequence[str],
    count: int,
    seed: int,
    *,
    labels: Sequence[set[int]] = (),
    barred: Collection[int] = (),
    alike: Sequence[Pair] = (),
) -> set[int]:
    """The positions of about `count` random images, by a group shuffle split.

    Copies stay on one side. So do images of one source and `alike` ones, unless that leaves too few.
    """
    copies, sources, labels = copy_pairs(paths), _source_pairs(paths), labels or [set()] * len(paths)
    links, order = [*copies, *sources, *alike], np.random.default_rng(seed).permutation(len(paths)).tolist()
    drawn = apart = _take_groups(_connected_components(order, links), count, labels, barred)
    for pairs in (copies + sources, copies):
        if len(drawn) < count / 2:
            ends = _connected_components(_ends_first(paths, links), pairs)
            drawn = max(drawn, _take_groups(ends, count, labels, barred), key=len)
    if drawn != apart:
        log.warning(
            "The labeled images are much alike, or frames of few videos. Both sides of their split show the "
            "same scenes, so scores on either will flatter. Validate on other scenes, with --val."
        )
    if not count / OVERSHOOT <= len(drawn) <= count * OVERSHOOT:
        log.warning(
            f"{len(drawn)} labeled images are set apart instead of {count}, so that groups of like images "
            "stay whole and the rest keeps every class."
        )
    return drawn


def hold_out(
    samples: Sequence[Sample], count: int, seed: int, *, never: Collection[str] = frozenset()
) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and about `count` to hold out. `never` are content keys not to hold out."""
    paths, labels = [each.path for each in samples], [set(each.labels.tolist()) for each in samples]
    barred = {at for at, path in enumerate(paths) if never and content_key(path) in never}
    count = min(count, (len(samples) - len(barred)) // 3)  # new labels are there to be learned from
    held = group_split(paths, count, seed, labels=labels, barred=barred, alike=near_duplicate_pairs(paths))
    return [s for at, s in enumerate(samples) if at not in held], [samples[at] for at in sorted(held)]
