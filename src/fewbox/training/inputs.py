"""The images of a run: read, joined, and divided into those it trains on and those that guide it."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fewbox.classes.tree import MissingClass, Tree, fitted, tree_for
from fewbox.data.dataset import Dataset, Kind, Problem, Sample
from fewbox.data.duplicates import hold_out, remove_leaks
from fewbox.data.files import read_text
from fewbox.data.images import UnreadableImage, find_white_level, image_size, list_images
from fewbox.data.prepare import join, resolve_no_boxes, with_classes
from fewbox.data.read import read_dataset, show_problems, splits_of
from fewbox.data.tags import read_tags
from fewbox.errors import InputError
from fewbox.settings import Settings

log = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 500
Item = TypeVar("Item")


@dataclass(frozen=True)
class Origin:
    """Of the model that a run starts from."""

    trained_on: list[str] = field(default_factory=list)  # content keys of images, which are never held out
    tree: dict[str, Any] | None = None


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
    origin: Origin

    def to_train_on(self, refit: bool) -> list[Sample]:
        """The labeled images; with `refit` also those that were held out, but never a `--val` set."""
        return self.labeled + self.val if refit and self.held_out else self.labeled

    def boxes_per_image(self) -> np.ndarray:
        """(K,) of each class, over the images whose labellers looked for it."""
        boxes, images = np.zeros((2, len(self.classes)))
        for sample in self.labeled:
            np.add.at(boxes, sample.labels[~sample.ignored], 1)
            images[slice(None) if sample.declared is None else list(sample.declared)] += 1
        return boxes / images.clip(min=1)

    def has_unboxed_classes(self) -> bool:
        """Whether some class is known only from tags."""
        return not self.boxes_per_image()[list({tag for sample in self.tagged for tag in sample.tags})].all()

    def source_size(self) -> int:
        """The usual longest side of the labeled images."""
        return int(np.median([max(sample.width, sample.height) for sample in self.labeled]))

    def crowd(self) -> int:
        """The number of boxes in a crowded labeled image."""
        return round(np.quantile([len(sample.boxes) for sample in self.labeled], 0.95))

    def small_box_share(self) -> float:
        """The side of a small box of the class whose boxes are smallest, since each class counts alike."""
        sides = np.sqrt(self.box_shares().prod(1))
        labels = np.concatenate([sample.labels[~sample.ignored] for sample in self.labeled])
        common = [sides[labels == label] for label in np.flatnonzero(np.bincount(labels) >= 5)]
        return float(min(np.quantile(own, 0.25) for own in [sides, *common]))

    def box_shares(self) -> np.ndarray:
        """(N, 2) the width and height of each box, as shares of its image's longest side."""
        sides = [(s.boxes[:, 2:] - s.boxes[:, :2])[~s.ignored] / max(s.width, s.height) for s in self.labeled]
        return np.concatenate(sides)


def read_labels(settings: Settings, path: str, role: str, split: str | None = None) -> Dataset:
    """`role` is the split to take if the data has splits and none was asked for."""
    images = Path(settings.images) if settings.images else None
    if settings.detector == "classifier":
        return as_whole_image_boxes(read_tags(path, images=images, split=role))
    dataset = read_dataset(path, images=images, split=split, prefer=role)
    return resolve_no_boxes(
        dataset, settings.no_boxes or ("empty" if role == "val" else None), settings.model_boxes
    )


def as_whole_image_boxes(dataset: Dataset) -> Dataset:
    samples, problems = [], list(dataset.problems)
    for sample in dataset.of_kind(Kind.TAGGED):
        try:
            size, labels = image_size(sample.path), np.array(sample.tags)
        except UnreadableImage as error:
            problems.append(Problem(sample.path, str(error)))
            continue
        boxes, unmarked = np.tile([0.0, 0.0, *size], (len(labels), 1)), np.zeros(len(labels), bool)
        samples.append(Sample(sample.path, Kind.BOXED, *size, boxes, labels, unmarked, unmarked))
    return replace(dataset, samples=samples, problems=problems)


def gather_inputs(settings: Settings, origin: Origin) -> Inputs:
    sets = [read_labels(settings, path, "train", settings.split) for path in settings.labeled]
    if settings.tagged:
        sets.append(read_tags(settings.tagged, images=Path(settings.images) if settings.images else None))
    everything = join(sets)
    show_problems(everything)
    tree = class_tree(settings, origin, everything.classes)

    if settings.val:
        guides = [read_labels(settings, settings.val, "val")]
    else:
        own = [] if settings.detector == "classifier" or trains_on_val(settings) else settings.labeled
        guides = [read_labels(settings, path, "val", "val") for path in own if "val" in splits_of(path)]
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
        labeled, val = hold_out(labeled, count, settings.seed, never=set(origin.trained_on))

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
    return Inputs(everything.classes, labeled, val, held_out, unlabeled, tagged, white_level, tree, origin)


def class_tree(settings: Settings, origin: Origin, classes: tuple[str, ...]) -> dict[str, Any] | None:
    try:
        if settings.tree:
            return tree_for(Path(settings.tree), classes)
        return fitted(Tree(**origin.tree), classes, "The tree of --init").to_json() if origin.tree else None
    except MissingClass as error:
        place = settings.tagged and place_of_tag(Path(settings.tagged), error.name)
        raise InputError(f"{place}: {error}" if place else str(error)) from error


def place_of_tag(path: Path, tag: str) -> str | None:
    if path.is_dir():
        return next((str(folder) for folder in path.rglob("*/") if folder.name == tag), None)
    lines = enumerate(read_text(path).splitlines(), 1)
    return next(
        (f"{path}, line {number}" for number, line in lines if re.search(rf"\b{re.escape(tag)}\b", line)),
        None,
    )


def spread(items: list[Item], most: int) -> list[Item]:
    """No more than so many, evenly spaced."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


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
