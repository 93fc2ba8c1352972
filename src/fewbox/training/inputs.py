"""The images of a run: read, joined, and divided into those it trains on and those that guide it."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewbox.classes.tree import tree_for
from fewbox.data.dataset import Dataset, Kind, Sample
from fewbox.data.images import find_white_level, list_images
from fewbox.data.prepare import hold_out, join, read_tags, remove_leaks, resolve_no_boxes, with_classes
from fewbox.data.read import read_dataset, splits_of
from fewbox.errors import InputError
from fewbox.settings import Settings

log = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 500
SHOWN_PROBLEMS = 5


@dataclass(frozen=True)
class Inputs:
    classes: tuple[str, ...]
    labeled: list[Sample]
    val: list[Sample]
    held_out: bool  # whether `val` was taken from the labeled images
    unlabeled: list[str]
    tagged: list[Sample]
    white_level: int | None
    tree: Any  # as a model file keeps it, or None
    seen_before: Collection[str]  # content keys of the images that the first weights were trained on

    def boxes_per_image(self) -> np.ndarray:
        """(K,) of each class, over the images whose labellers looked for it."""
        boxes, images = np.zeros((2, len(self.classes)))
        for sample in self.labeled:
            np.add.at(boxes, sample.labels[~sample.ignored], 1)
            images[slice(None) if sample.declared is None else list(sample.declared)] += 1
        return boxes / images.clip(min=1)

    def source_size(self) -> int:
        """The usual longest side of the labeled images."""
        return int(np.median([max(sample.width, sample.height) for sample in self.labeled]))

    def box_shares(self) -> np.ndarray:
        """(N, 2) the width and height of each box, as shares of its image's longest side."""
        sides = [(s.boxes[:, 2:] - s.boxes[:, :2])[~s.ignored] / max(s.width, s.height) for s in self.labeled]
        return np.concatenate(sides)


def gather_inputs(settings: Settings, seen_before: Collection[str] = ()) -> Inputs:
    images = Path(settings.images) if settings.images else None
    sets = [
        read_dataset(path, images=images, split=settings.split, prefer="train") for path in settings.labeled
    ]
    sets = [resolve_no_boxes(dataset, settings.no_boxes, settings.model_boxes) for dataset in sets]
    everything = join([*sets, read_tags(settings.tagged, images=images)] if settings.tagged else sets)
    show_problems(everything)

    if settings.val:
        guides = [read_dataset(settings.val, images=images, prefer="val")]
    else:
        has_val = [
            path for path in settings.labeled if "val" in splits_of(path) and not trains_on_val(settings)
        ]
        guides = [read_dataset(path, images=images, split="val") for path in has_val]
    val = with_classes(join(guides), everything.classes).of_kind(Kind.BOXED, Kind.EMPTY) if guides else []
    if settings.val and not any(sample.kind == Kind.BOXED for sample in val):
        raise InputError(f"{settings.val} has no box of the classes {', '.join(everything.classes)}.")

    labeled = without_leaks(everything.of_kind(Kind.BOXED, Kind.EMPTY), val, "labeled")
    if not any((~sample.ignored).any() for sample in labeled):
        raise InputError(
            f"{', '.join(settings.labeled)}: no boxes are left to train on. `fewbox check` says why."
        )
    if held_out := not val:
        count = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * len(labeled)))
        labeled, val = hold_out(labeled, count, settings.seed, never=set(seen_before))

    if settings.unlabeled == ("none",):
        unlabeled = []
    elif settings.unlabeled:
        unlabeled = list_images(settings.unlabeled, stride=settings.video_stride)
        if not unlabeled:
            raise InputError(f"{', '.join(settings.unlabeled)}: there are no images here. Check --unlabeled.")
    else:
        unlabeled = [sample.path for sample in everything.of_kind(Kind.UNLABELED)]
    tagged = without_leaks(everything.of_kind(Kind.TAGGED), val, "tagged")
    known = {sample.path for sample in (*labeled, *tagged)}
    unlabeled = paths_without_leaks([path for path in unlabeled if path not in known], val, "unlabeled")
    white_level = find_white_level([sample.path for sample in labeled])
    tree = tree_for(Path(settings.tree), everything.classes) if settings.tree else None
    return Inputs(
        everything.classes, labeled, val, held_out, unlabeled, tagged, white_level, tree, seen_before
    )


def trains_on_val(settings: Settings) -> bool:
    return settings.split is not None and "val" in settings.split.lower()  # val, valid or trainval


def paths_without_leaks(paths: list[str], val: list[Sample], kind: str) -> list[str]:
    kept, removed = remove_leaks(paths, [sample.path for sample in val])
    if removed:
        log.warning(
            "Left out %d %s images that are also validation images, such as %s",
            len(removed),
            kind,
            removed[0],
        )
    return kept


def without_leaks(samples: list[Sample], val: list[Sample], kind: str) -> list[Sample]:
    kept = set(paths_without_leaks([sample.path for sample in samples], val, kind))
    return [sample for sample in samples if sample.path in kept]


def show_problems(dataset: Dataset) -> None:
    for problem in dataset.problems[:SHOWN_PROBLEMS]:
        log.warning("%s: %s", problem.file, problem.message)
    if len(dataset.problems) > SHOWN_PROBLEMS:
        log.warning("%d problems in all. `fewbox check` lists them.", len(dataset.problems))
