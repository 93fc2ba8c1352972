"""What a data set holds, and everything that is wrong with it."""

import hashlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from fewbox.boxes import area
from fewbox.data.dataset import NO_BOXES, NO_LABELS, Dataset, Kind, Problem
from fewbox.data.images import UnreadableImage, load_image
from fewbox.data.layout import NoAnnotations
from fewbox.data.prepare import MAX_EMPTY_SHARE
from fewbox.data.read import read_dataset
from fewbox.data.tags import has_class_folders, read_tags
from fewbox.data.video import FRAME_MARK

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
    members = {
        name: {each.path for each in part.samples if each.is_annotated} for name, part in parts.items()
    }
    problems = (
        dataset.problems + _image_problems(dataset, members, str(path)) + _label_problems(dataset, str(path))
    )

    kinds = Counter(each.kind for each in dataset.samples)
    boxes = np.concatenate([NO_BOXES, *(each.boxes for each in dataset.samples)])
    labels = np.concatenate([NO_LABELS, *(each.labels for each in dataset.samples)])
    counted = labels if len(labels) else np.array([tag for each in dataset.samples for tag in each.tags], int)
    counts = np.bincount(counted, minlength=len(dataset.classes)).tolist()
    return CheckResult(
        dataset.format,
        len(dataset.samples),
        boxed=kinds[Kind.BOXED],
        empty=kinds[Kind.EMPTY],
        tagged=kinds[Kind.TAGGED],
        unlabeled=kinds[Kind.UNLABELED],
        boxes=len(boxes),
        classes=dict(zip(dataset.classes, counts, strict=True)),
        box_sizes=_box_sizes(boxes),
        splits={name: len(part.samples) for name, part in parts.items()},
        problems=list(dict.fromkeys(problems)),
    )


def _box_sizes(boxes: np.ndarray) -> dict[str, float]:
    if not len(boxes):
        return {}
    sides = np.sqrt(area(boxes))
    counts = np.bincount(np.digitize(sides, SIZE_LIMITS), minlength=3).tolist()
    spread = np.quantile(sides, [0, 0.5, 1]).round(1).tolist()
    return dict(zip(("small", "medium", "large", "min", "median", "max"), counts + spread, strict=True))


def _label_problems(dataset: Dataset, path: str) -> list[Problem]:
    empty, labeled = len(dataset.of_kind(Kind.EMPTY)), len(dataset.of_kind(Kind.BOXED, Kind.EMPTY))
    if empty <= MAX_EMPTY_SHARE * labeled:
        return []
    message = f"{empty} of the {labeled} labeled images have no boxes, and may never have been looked at."
    return [Problem(path, f"{message} Train with --no-boxes empty or --no-boxes unlabeled.")]


def _pixel_digest(path: str) -> bytes | UnreadableImage:
    try:
        image = load_image(path, longest=256)
    except UnreadableImage as error:
        return UnreadableImage(str(error))  # without the traceback, which holds the pixels
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def _image_problems(dataset: Dataset, members: dict[str, set[str]], source: str) -> list[Problem]:
    """Missing and corrupt images, copies, and images that are in two splits."""
    paths = [each.path for each in dataset.samples]
    present = [
        path for path in paths if os.path.isabs(path) and os.path.lexists(path.partition(FRAME_MARK)[0])
    ]
    if paths and not present:
        return [Problem(source, f"No image was found, such as {paths[0]}. Give their folder with --images.")]
    missing = sorted(set(paths) - set(present))
    problems = [Problem(path, "The image was not found. Give its folder with --images.") for path in missing]
    copies: dict[bytes, list[str]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for path, digest in zip(present, pool.map(_pixel_digest, present), strict=True):
            if isinstance(digest, bytes):
                copies.setdefault(digest, []).append(path)
            else:
                problems.append(Problem(path, str(digest)))
    # VOC's trainval is the union of two other splits.
    pairs = [
        pair
        for pair in combinations(members, 2)
        if set(pair) not in ({"train", "trainval"}, {"val", "trainval"})
    ]
    for group in copies.values():
        shared = [pair for pair in pairs if not any(members[name].isdisjoint(group) for name in pair)]
        same = f" It is a duplicate of {group[0]}." if len(group) > 1 else ""
        if shared:
            message = f"A leak between splits: the image is in both {' and '.join(shared[0])}.{same}"
            problems.append(Problem(group[-1], f"{message} Remove it from one."))
        else:
            problems += [
                Problem(path, f"The image is a duplicate of {group[0]}. Remove one.") for path in group[1:]
            ]
    return problems
