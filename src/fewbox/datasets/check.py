"""What a data set holds, and everything that is wrong with it."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from fewbox.core.boxes import area
from fewbox.core.system_cpu import usable_cores
from fewbox.datasets.dataset import NO_BOXES, Dataset, Kind, Problem
from fewbox.datasets.duplicates import find_copies
from fewbox.datasets.formats.unread import NoAnnotations
from fewbox.datasets.groups import source_of
from fewbox.datasets.images import UnreadableImage, load_image
from fewbox.datasets.prepare import too_many_empty, with_classes
from fewbox.datasets.read import read_dataset
from fewbox.datasets.tags import has_class_folders, read_tags
from fewbox.datasets.video import FRAME_MARK

SIZE_LIMITS = (32, 96)  # COCO's sides between small, medium and large


@dataclass(frozen=True)
class CheckResult:
    format: str
    images: int
    boxed: int
    empty: int
    tagged: int
    unlabeled: int
    boxes: int
    classes: dict[str, int]  # to their number of boxes; of tagged images where there are no boxes
    box_sizes: dict[str, float]  # counts of small, medium and large; then the root of the area in pixels
    splits: dict[str, int]  # to their number of images
    split_classes: dict[str, dict[str, int]]  # `classes`, for each split
    problems: list[Problem]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check(path: str | Path, *, images: Path | None = None, split: str | None = None) -> CheckResult:
    """Read a data set, with boxes or with tags, and decode each of its images."""
    try:
        dataset = read_dataset(path, images=images, split=split, need_images=False)
    except NoAnnotations:
        is_table = str(path).lower().endswith((".csv", ".tsv"))
        if not (is_table or (os.path.isdir(path) and has_class_folders(Path(path)))):
            raise
        dataset = read_tags(path, images=images, split=split or "train")
    names = dataset.splits if len(dataset.splits) > 1 else ()
    parts = {name: read_dataset(path, images=images, split=name, need_images=False) for name in names}
    leaks = _leaks(parts)
    problems = dataset.problems + _image_problems(dataset, leaks, str(path)) + leaks
    if doubt := too_many_empty(dataset.of_kind(Kind.BOXED, Kind.EMPTY)):
        problems.append(Problem(str(path), doubt))

    kinds = Counter(each.kind for each in dataset.samples)
    boxes = np.concatenate([NO_BOXES, *(each.boxes for each in dataset.samples)])
    return CheckResult(
        dataset.format,
        len(dataset.samples),
        boxed=kinds[Kind.BOXED],
        empty=kinds[Kind.EMPTY],
        tagged=kinds[Kind.TAGGED],
        unlabeled=kinds[Kind.UNLABELED],
        boxes=len(boxes),
        classes=_class_counts(dataset),
        box_sizes=_box_sizes(boxes),
        splits={name: len(part.samples) for name, part in parts.items()},
        split_classes={
            name: _class_counts(with_classes(part, dataset.classes)) for name, part in parts.items()
        },
        problems=list(dict.fromkeys(problems)),
    )


def _class_counts(dataset: Dataset) -> dict[str, int]:
    counts = Counter(label for each in dataset.samples for label in each.labels.tolist())
    counts = counts or Counter(tag for each in dataset.samples for tag in each.tags)
    return {name: counts[at] for at, name in enumerate(dataset.classes)}


def _box_sizes(boxes: np.ndarray) -> dict[str, float]:
    if not len(boxes):
        return {}
    sides = np.sqrt(area(boxes))
    counts = np.bincount(np.digitize(sides, SIZE_LIMITS), minlength=3).tolist()
    spread = np.quantile(sides, [0, 0.5, 1]).round(1).tolist()
    return dict(zip(("small", "medium", "large", "min", "median", "max"), counts + spread, strict=True))


def _pixel_digest(path: str) -> bytes | UnreadableImage:
    try:
        image = load_image(path, longest=256)
    except UnreadableImage as error:
        return UnreadableImage(str(error))  # without the traceback, which holds the pixels
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def _image_problems(dataset: Dataset, leaks: list[Problem], source: str) -> list[Problem]:
    """Missing and corrupt images, and copies that are not already among the `leaks`."""
    paths = [each.path for each in dataset.samples]
    present = [
        path for path in paths if os.path.isabs(path) and os.path.lexists(path.partition(FRAME_MARK)[0])
    ]
    if paths and not present:
        return [Problem(source, f"No image was found, such as {paths[0]}. Give their folder with --images.")]
    missing = sorted(set(paths) - set(present))
    problems = [Problem(path, "The image was not found. Give its folder with --images.") for path in missing]
    copies: dict[bytes, list[str]] = {}
    with ThreadPoolExecutor(usable_cores()) as pool:
        for path, digest in zip(present, pool.map(_pixel_digest, present), strict=True):
            if isinstance(digest, bytes):
                copies.setdefault(digest, []).append(path)
            else:
                problems.append(Problem(path, str(digest)))
    leaked = {each.file for each in leaks}
    for first, *others in (group for group in copies.values() if leaked.isdisjoint(group)):
        problems += [Problem(path, f"The image is a duplicate of {first}. Remove one.") for path in others]
    return problems


def _leaks(parts: dict[str, Dataset]) -> list[Problem]:
    """The pictures that are in two splits, in any size or quality, and the videos that are."""
    splits = {name: [each.path for each in part.samples if each.is_annotated] for name, part in parts.items()}
    problems: dict[str, str] = {}
    for first, second in combinations(splits, 2):
        if {first, second} in ({"train", "trainval"}, {"val", "trainval"}):  # VOC's union of the two
            continue
        both = f"is in both {first} and {second}"
        own = [path for path in splits[second] if os.path.isabs(path)]  # a mere name may recur by chance
        copies = find_copies(own, splits[first])
        for path, original in copies.items():
            same = "" if path == original else f" It is a duplicate of {original}."
            problems.setdefault(path, f"the image {both}.{same} Remove it from one.")
        sources = {source_of(path): path for path in splits[first]}
        shared: dict[Hashable, list[str]] = {}
        for path in splits[second]:
            if (source := source_of(path)) and source in sources and path not in copies:
                shared.setdefault(source, []).append(path)
        for source, paths in shared.items():
            problems.setdefault(
                paths[0],
                f"one video or photo {both}. By their names, {len(paths)} image(s) of {second} come from the "
                f"same one as {sources[source]}. Move them to one split.",
            )
    return [Problem(path, f"A leak between splits: {message}") for path, message in problems.items()]
