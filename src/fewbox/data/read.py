"""Reading a data set in any format: choose the split, find the images, repair the boxes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fewbox.data.conventions import MASK_FOLDER, split_in, split_name
from fewbox.data.dataset import Dataset, Kind, Problem, Sample
from fewbox.data.files import is_image, walk
from fewbox.data.formats import FORMATS
from fewbox.data.formats.listing import Listing
from fewbox.data.images import UnreadableImage, read_header
from fewbox.data.layout import Layout, find_layout, format_of
from fewbox.data.locate import Locator
from fewbox.data.names import merge_names
from fewbox.data.repair import clean_boxes, fit_to_file, make_samples
from fewbox.errors import InputError

STAND_INS = {"train": "trainval", "val": "test"}


@contextmanager
def paused_collector() -> Iterator[None]:
    """Python's cycle collector would walk a large file's millions of objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def splits_of(path: str | Path) -> list[str]:
    """The names of a data set's splits, with the validation split as `val`."""
    return find_layout(path).splits() if os.path.isdir(path) or not str(path).endswith(".json") else []


@paused_collector()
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
    chosen = _choose_split(layout, Path(path), split, prefer)
    files = [file for file in layout.files if chosen is None or chosen in (layout.splits_of(file) or {""})]
    format = FORMATS[layout.format]
    listing = format.read(files, layout.root)
    locator = Locator(layout.root, layout.images, images)
    found = [locator.find(entry, format.per_image) for entry in listing.entries]
    if need_images and found and not any(found):
        first = listing.entries[0]
        raise InputError(
            f"None of the images of {path} was found, such as {first.name or 'that of ' + first.file}. "
            "Give their folder with --images."
        )
    dataset = _assemble(listing, found, layout, need_images)
    if not listing.closed:
        others = sorted(set(layout.files) - set(files)) + layout.others
        unlabeled = _unlisted_images(layout, locator, found, others, chosen)
        dataset.samples.extend(Sample(each, Kind.UNLABELED) for each in unlabeled)
    return dataset


def _choose_split(layout: Layout, path: Path, split: str | None, prefer: str | None) -> str | None:
    """The split to read. None is everything, and "" what belongs to no split."""
    splits = layout.splits() if split or prefer else []
    if split:
        if split_name(split) in splits:
            return split_name(split)
        if not splits and split_name(split) == split_in(path.stem):
            return None
        has = f"Its splits are: {', '.join(splits)}." if splits else "It has none: leave out --split."
        raise InputError(f"{path} has no split named {split!r}. {has}")
    wanted = split_name(prefer or "")
    for name in (wanted, STAND_INS.get(wanted)):
        if name in splits:
            return name
    return "" if splits and not all(map(layout.splits_of, layout.files)) else None


def _assemble(listing: Listing, found: list[str | None], layout: Layout, need_images: bool) -> Dataset:
    entries, boxes = listing.entries, listing.boxes
    classes, class_of = merge_names(listing.names, listing.class_lists.values())
    problems = layout.problems + listing.problems
    problems += [
        Problem(str(layout.root), f"The class {name!r} was read as {classes[at]!r}.")
        for name, at in dict(zip(listing.names, class_of, strict=True)).items()
        if name.strip() != classes[at]
    ]
    boxes["label"] = np.array(class_of, np.int64)[boxes["label"]]
    if (np.diff(boxes["image"]) < 0).any():
        boxes = boxes.take(np.argsort(boxes["image"], kind="stable"))
    starts = np.searchsorted(boxes["image"], np.arange(len(entries) + 1))

    unreadable, left_out, first_of = [], set(), dict[str, int]()
    for at, (entry, path) in enumerate(zip(entries, found, strict=True)):
        if path is None:
            if need_images:
                name = entry.name or "its image"
                problems.append(Problem(entry.file, f"{name} was not found. Give its folder with --images."))
                unreadable.append(entry.name or entry.file)
                left_out.add(at)
            continue
        try:
            header = read_header(path)
        except UnreadableImage as error:
            problems.append(Problem(path, str(error)))
            unreadable.append(path)
            continue
        if min(entry.width, entry.height) > 0 and (entry.width, entry.height) != header[:2]:
            problems.append(
                Problem(path, fit_to_file(entry, header, boxes["corners"][starts[at] : starts[at + 1]]))
            )
        entry.width, entry.height = header[:2]

    boxes, repairs = clean_boxes(boxes, entries, clip=layout.format != "coco")
    paths = [path or entry.name or entry.file for path, entry in zip(found, entries, strict=True)]
    samples, notes = make_samples(entries, paths, boxes, listing.scored_labels)
    samples = [sample for at, sample in enumerate(samples) if at not in left_out]
    ids = {id: class_of[at] for id, at in listing.category_ids.items()}
    return Dataset(classes, samples, layout.format, problems + repairs + notes, unreadable, ids)


def _unlisted_images(
    layout: Layout, locator: Locator, found: list[str | None], others: list[str], chosen: str | None
) -> list[str]:
    """The images of the data set's folders that no annotation speaks of, without those of other splits."""
    homes = [home for home in locator.homes if not (layout.images and Path(home).is_relative_to(layout.root))]
    candidates = set(layout.images).union(*(filter(is_image, walk(home)) for home in homes)) - set(found)
    candidates = {each for each in candidates if not MASK_FOLDER.fullmatch(each.split(os.sep)[-2])}
    if chosen is not None:
        loose = (
            {chosen} if chosen in ("", "train", "trainval") else set()
        )  # images of no split are to train on
        candidates = {each for each in candidates if chosen in (layout.splits_of(each) or loose)}
    for file in others if candidates else ():
        with suppress(InputError):
            format = FORMATS[format_of(file) or layout.format]
            candidates -= {
                locator.find(each, format.per_image) for each in format.read([file], layout.root).entries
            }
    return sorted(candidates)
