"""The images of a run: read, joined, and divided into those it trains on and those that guide it."""

import logging
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fewbox.classes.tree import MissingClass, Tree, fitted, tree_for
from fewbox.config import Settings
from fewbox.core.errors import InputError
from fewbox.datasets.conventions import folder_split, shared_folder
from fewbox.datasets.dataset import Dataset, Kind, Problem, Sample
from fewbox.datasets.duplicates import MAX_DECODED_BYTES, find_copies
from fewbox.datasets.files import read_text
from fewbox.datasets.groups import hold_out, source_of
from fewbox.datasets.images import UnreadableImage, ValueRange, find_value_range, image_size, list_images
from fewbox.datasets.prepare import join, resolve_no_boxes, with_classes
from fewbox.datasets.read import read_dataset, show_problems, splits_of
from fewbox.datasets.tags import read_tags
from fewbox.datasets.tiling import Tiling

log = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 500
MOST_SCORED_TILES = 48
EVAL_SPLITS = frozenset({"val", "test"})  # the splits that no run learns from
Item = TypeVar("Item")


@dataclass(frozen=True)
class Origin:
    """Of the model that a run starts from."""

    trained_on: list[str] = field(default_factory=list)  # content keys of images, which are never held out
    tree: dict[str, Any] | None = None
    threshold: float | None = None  # which stays if no image can be held out to choose another


@dataclass(frozen=True)
class TrainingData:
    classes: tuple[str, ...]
    labeled: list[Sample]
    val: list[Sample]
    held_out: bool  # whether `val` was taken from the labeled images
    unlabeled: list[str]
    tagged: list[Sample]
    value_range: ValueRange | None
    tree: Any  # as a model file keeps it, or None
    origin: Origin
    tiling: Tiling | None = None  # if `labeled` and `val` are tiles
    unscored: list[Sample] = field(default_factory=list)  # the other tiles of the validation images

    def tiled(self, tiling: Tiling) -> "TrainingData":
        """With tiles for images. A few are scored, of which at least half hold an object, if so many do."""
        val = tiling.cut(self.val)
        boxed, bare = [s for s in val if len(s.boxes)], [s for s in val if not len(s.boxes)]
        boxed = spread(boxed, round(MOST_SCORED_TILES * max(0.5, len(boxed) / max(1, len(val)))))
        scored = {*boxed, *spread(bare, MOST_SCORED_TILES - len(boxed))}
        val, unscored = ([tile for tile in val if (tile in scored) == wanted] for wanted in (True, False))
        return replace(self, labeled=tiling.cut(self.labeled), val=val, unscored=unscored, tiling=tiling)

    def to_train_on(self, refit: bool) -> list[Sample]:
        """The labeled images; with `refit` also those that were held out, but never a `--val` set."""
        samples = self.labeled + self.val + self.unscored if refit and self.held_out else self.labeled
        if not self.tiling:
            return samples
        boxed = [tile for tile in samples if not tile.ignored.all()]  # most of a scan may be background
        return boxed + spread([tile for tile in samples if tile.ignored.all()], len(boxed) // 3 + 1)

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
        common = [own for own in self.by_class(sides) if len(own) >= 5]
        return float(min(np.quantile(own, 0.25) for own in [sides, *common]))

    def large_box_share(self) -> float:
        """The long side of a large box, or of a usual one of the class whose boxes are largest."""
        sides = self.box_shares().max(1)
        return float(max(np.quantile(sides, 0.9), *map(np.median, self.by_class(sides))))

    def by_class(self, values: np.ndarray) -> list[np.ndarray]:
        """A value for each box, divided among the classes that have any."""
        labels = np.concatenate([sample.labels[~sample.ignored] for sample in self.labeled])
        return [values[labels == label] for label in np.unique(labels)]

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


def read_training_data(settings: Settings, origin: Origin) -> TrainingData:
    sets = [read_labels(settings, path, "train", settings.split) for path in settings.labeled]
    if settings.tagged:
        sets.append(read_tags(settings.tagged, images=Path(settings.images) if settings.images else None))
    everything = join(sets)
    show_problems(everything)
    tree = class_tree(settings, origin, everything.classes)

    val = given_val(settings, everything)
    labeled = without_copies(everything.of_kind(Kind.BOXED, Kind.EMPTY), val, "labeled")
    if not any((~sample.ignored).any() for sample in labeled):
        raise InputError(
            f"{', '.join(settings.labeled)}: no boxes are left to train on. `fewbox check` says why."
        )
    val = without_shared_sources(val, labeled)
    if held_out := not val:
        count = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * len(labeled)))
        labeled, val = hold_out(labeled, count, settings.seed, never=set(origin.trained_on))
        if not val:
            log.warning(
                "Too few %slabeled images to hold some out, so this run has no scores. Give --val.",
                "newly " if origin.trained_on else "",
            )

    tagged = without_copies(everything.of_kind(Kind.TAGGED), val, "tagged")
    known = {sample.path for sample in (*everything.of_kind(Kind.BOXED, Kind.EMPTY), *tagged)}
    pool = unlabeled_pool(settings, everything, known)
    copies = copies_of(pool, val + labeled, "unlabeled images that are also validation or labeled images")
    unlabeled = [path for path in pool if path not in copies]
    value_range = find_value_range([sample.path for sample in labeled])
    return TrainingData(
        everything.classes, labeled, val, held_out, unlabeled, tagged, value_range, tree, origin
    )


def given_val(settings: Settings, training: Dataset) -> list[Sample]:
    """The images of --val, or else of the labeled sets' own validation splits."""
    if settings.val:
        sets = [read_labels(settings, settings.val, "val")]
    else:
        own = [] if settings.detector == "classifier" or trains_on_val(settings) else settings.labeled
        sets = [read_labels(settings, path, "val", "val") for path in own if "val" in splits_of(path)]
    if not sets:
        return []
    val, shown = with_classes(join(sets), training.classes), set(training.problems)
    show_problems(replace(val, problems=[each for each in val.problems if each not in shown]))
    if settings.val and not val.of_kind(Kind.BOXED):
        raise InputError(f"{settings.val} has no box of the classes {', '.join(training.classes)}.")
    return val.of_kind(Kind.BOXED, Kind.EMPTY)


def unlabeled_pool(settings: Settings, labels: Dataset, known: set[str]) -> list[str]:
    if not settings.unlabeled:
        return [sample.path for sample in labels.of_kind(Kind.UNLABELED)]
    if settings.unlabeled == ("none",):
        return []
    pool = list_images(settings.unlabeled, stride=settings.video_stride)
    if not pool:
        raise InputError(f"{', '.join(settings.unlabeled)}: there are no images here. Check --unlabeled.")
    pool = [path for path in pool if path not in known]
    if aside := scored_images(settings, pool):
        log.warning("Left out %d images of validation and test splits, such as %s", len(aside), min(aside))
    return [path for path in pool if path not in aside]


def scored_images(settings: Settings, pool: list[str]) -> set[str]:
    """The images of `pool` that came in with a whole data set, and are in its validation or test split."""
    given = [Path(os.path.abspath(each)) for each in settings.unlabeled if os.path.isdir(each)]
    # A list of images, or one split's own folder, is meant as it is given.
    roots = [each for each in given if not folder_split(Path(shared_folder(str(each))).name)]
    listed: set[str] = set()
    for data in {*roots, *(Path(os.path.abspath(each)) for each in settings.labeled)} if roots else ():
        with suppress(InputError):  # a folder of images need not have annotations, nor sound ones
            for split in EVAL_SPLITS.intersection(splits_of(data)):
                part = read_dataset(data, split=split, need_images=False)
                listed.update(each.path for each in part.samples if each.is_annotated)
    aside: set[str] = set()
    for root in roots:
        prefix = os.path.join(root, "")
        inside = [path for path in pool if path.startswith(prefix)]
        splits = {
            folder: set(map(folder_split, Path(folder).relative_to(root).parts))
            for folder in set(map(os.path.dirname, inside))
        }
        # Without a training split beside it, `test 2` is as likely a trial of a machine.
        has_splits = any("train" in each for each in splits.values())
        scored = {folder for folder, each in splits.items() if has_splits and each & EVAL_SPLITS}
        aside.update(
            path for path in inside if path in listed or (scored and os.path.dirname(path) in scored)
        )
    return aside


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
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if re.search(rf"\b{re.escape(tag)}\b", line):
            return f"{path}, line {number}"
    return None


def spread(items: list[Item], most: int) -> list[Item]:
    """No more than so many, evenly spaced."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def trains_on_val(settings: Settings) -> bool:
    return settings.split is not None and "val" in settings.split.lower()  # val, valid or trainval


def copies_of(
    paths: list[str], samples: list[Sample], what: str, most_bytes: float = MAX_DECODED_BYTES
) -> dict[str, str]:
    copies = find_copies(paths, [sample.path for sample in samples], most_bytes=most_bytes)
    if copies:
        log.warning("Left out %d %s, such as %s, which is %s", len(copies), what, *min(copies.items()))
    return copies


def without_copies(samples: list[Sample], val: list[Sample], kind: str) -> list[Sample]:
    paths, what = [sample.path for sample in samples], f"{kind} images that are also validation images"
    copies = copies_of(paths, val, what, np.inf if kind == "labeled" else MAX_DECODED_BYTES)
    return [sample for sample in samples if sample.path not in copies]


def without_shared_sources(val: list[Sample], labeled: list[Sample]) -> list[Sample]:
    """The validation images of videos and photos that training does not see. None, if too few are."""
    sources = Counter(source_of(sample.path) for sample in labeled)
    apart = [sample for sample in val if not ((source := source_of(sample.path)) and source in sources)]
    if len(apart) == len(val):
        return val
    shared = len(val) - len(apart)
    example = next(sample.path for sample in val if sample not in apart)
    largest = max((count for source, count in sources.items() if source), default=0)
    if len(apart) >= len(val) / 2 and any(len(sample.boxes) for sample in apart):
        outcome = "They are left out."
    elif largest < (1 - HELD_OUT_SHARE / 2) * len(labeled):
        outcome, apart = "Whole videos are held out from the labeled images instead.", []
    else:
        outcome, apart = "There is hardly another video, so their scores will flatter.", val
    log.warning(
        "%d of %d validation images, such as %s, come from a video or photo that is trained on. %s",
        shared,
        len(val),
        example,
        outcome,
    )
    return apart
