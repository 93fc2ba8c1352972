"""Reading a data set in any format: choose the split, find the images, repair the boxes."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fewbox.core.errors import InputError
from fewbox.datasets.conventions import masks_among, split_in, split_name
from fewbox.datasets.dataset import Dataset, Kind, Problem, Sample
from fewbox.datasets.files import UNREAD_IMAGE, is_image, is_unread_image
from fewbox.datasets.folders import walk
from fewbox.datasets.formats import FORMATS, cvat
from fewbox.datasets.formats.listing import Entry
from fewbox.datasets.images import unread_images
from fewbox.datasets.layout import Layout, find_layout, format_of
from fewbox.datasets.locate import Locator
from fewbox.datasets.repair import to_dataset

log = logging.getLogger(__name__)

SHOWN_PROBLEMS = 5
FALLBACK_SPLITS = {"train": "trainval", "val": "test"}


@contextmanager
def gc_paused() -> Iterator[None]:
    """Python's cycle collector would walk a large file's millions of objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def show_problems(dataset: Dataset) -> None:
    for problem in dataset.problems[:SHOWN_PROBLEMS]:
        log.warning("%s: %s", problem.file, problem.message)
    if len(dataset.problems) > SHOWN_PROBLEMS:
        log.warning("%d problems in all. `fewbox check` lists them.", len(dataset.problems))


def splits_of(path: str | Path) -> list[str]:
    """The names of a data set's splits, with the validation split as `val`. A single split has none."""
    layout = find_layout(path)
    splits = layout.splits()
    return [] if len(splits) == 1 and all(map(layout.splits_of, layout.files)) else splits


@gc_paused()
def read_dataset(
    path: str | Path,
    *,
    images: Path | None = None,
    split: str | None = None,
    prefer: str | None = None,
    need_images: bool = True,
) -> Dataset:
    """Read an annotation file or a folder.

    `images` is one more place to look for images. `split` must exist; without it, `prefer` is taken if the
    data set has it; with neither, all splits are read. Unless `need_images`, missing images are no problem.
    """
    if images and not os.path.isdir(images):
        raise InputError(f"--images {images} is not a folder. Check the path.")
    layout = find_layout(path)
    splits, per_image = layout.splits(), FORMATS[layout.format].per_image
    chosen = _choose_split(layout, splits, Path(path), split, prefer)
    files = [file for file in layout.files if chosen is None or chosen in (layout.splits_of(file) or {""})]
    listing = layout.read(files)
    locator = Locator(layout.root, layout.contents, images)
    found = locator.find(listing.entries, per_image)
    homes = [
        each for each in locator.homes if not (layout.contents and Path(each).is_relative_to(layout.root))
    ]
    nearby = set() if listing.closed else set(layout.contents).union(*map(walk, homes))
    unlabeled = _unlisted_images(nearby, layout, locator, found, files, chosen)
    layout.problems += unread_images(nearby)
    if chosen and layout.format == "cvat":
        kept = cvat.in_split(listing.entries, chosen)
        listing, found = listing.select(kept), [each for each, keep in zip(found, kept, strict=True) if keep]
    if found and not any(found) and (need_images or listing.entries[0].normalized):
        first = listing.entries[0]
        if unread := next(filter(is_unread_image, [first.name, *layout.contents]), None):
            raise InputError(f"The images of {path}, such as {unread}, are {UNREAD_IMAGE}")
        raise InputError(
            f"None of the images of {path} was found, such as {first.name or 'that of ' + first.file}. "
            "Give their folder with --images."
        )
    if chosen and (strays := [file for file in layout.files if not layout.splits_of(file)]):
        message = f"{len(strays)} annotation file(s) are in no split, and were left out. Add them to one."
        layout.problems.append(Problem(strays[0], message))
    dataset = to_dataset(listing, found, layout.format, need_images)
    return replace(
        dataset,
        samples=dataset.samples + [Sample(each, Kind.UNLABELED) for each in unlabeled],
        problems=layout.problems + dataset.problems,
        splits=tuple(splits if chosen is None else filter(None, [chosen])),
    )


def _choose_split(
    layout: Layout, splits: list[str], path: Path, split: str | None, prefer: str | None
) -> str | None:
    """The split to read. None is everything, and "" what belongs to no split."""
    if split:
        if split_name(split) in splits:
            return split_name(split)
        if not splits and split_name(split) == split_in(path.stem):
            return None
        has = f"Its splits are: {', '.join(splits)}." if splits else "It has none: leave out --split."
        raise InputError(f"{path} has no split named {split!r}. {has}")
    if not prefer or not splits:
        return None
    for name in (split_name(prefer), FALLBACK_SPLITS.get(split_name(prefer))):
        if name in splits:
            return name
    return None if all(map(layout.splits_of, layout.files)) else ""


def _unlisted_images(
    nearby: set[str],
    layout: Layout,
    locator: Locator,
    found: list[str | None],
    files: list[str],
    chosen: str | None,
) -> list[str]:
    """The images of the data set's folders that no annotation speaks of, without those of other splits."""
    unlisted = set(filter(is_image, nearby)).difference(found)
    if not unlisted:
        return []
    unlisted -= masks_among(unlisted.union(filter(None, found)))
    if chosen and len(layout.splits()) > 1:
        own = {chosen}
    else:
        own = {split for each in filter(None, [*found, *files]) for split in layout.splits_of(each)}
    # Images of no split are there to be trained on, unless they lie among the labeled ones.
    folders = {os.path.dirname(each) for each in found if each}
    is_training = not own or bool(own & {"train", "trainval"})
    unlisted = {
        each
        for each in unlisted
        if (splits := layout.splits_of(each)) & (own or {"train"})
        or (not splits and (is_training or (not layout.listed and os.path.dirname(each) in folders)))
    }

    others = sorted(set(layout.files) - set(files))
    if unlisted and FORMATS[layout.format].per_image:
        unlisted.difference_update(locator.find([Entry(file, "") for file in others], per_image=True))
        others = []
    for file in others + layout.others if unlisted else ():
        with suppress(InputError):  # what was not asked for need not be readable
            format = FORMATS[format_of(file) or layout.format]
            listing = format.read([file])
            if not listing.closed and (np.isnan(listing.boxes["score"]).any() or not len(listing.boxes)):
                labeled = [each for each in listing.entries if not each.predicted]
                unlisted.difference_update(locator.find(labeled, format.per_image))
    return sorted(unlisted)
