"""From what the files state to usable samples. Whatever is changed or dropped becomes a problem."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fewbox.core.boxes import area
from fewbox.core.errors import InputError
from fewbox.datasets.conventions import split_in
from fewbox.datasets.dataset import Dataset, Kind, Problem, Sample
from fewbox.datasets.files import stem
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.formats.listing import MAX_FRACTION, Entry, Listing
from fewbox.datasets.image_sizes import fit_to_images
from fewbox.datasets.names import class_key, merge_names

MAX_COORDINATE = 1e9
NOTHING = re.compile(r"empty|blank|background|negative|none|nothing|no[ _-]?objects?", re.IGNORECASE)  # a tag


def to_dataset(listing: Listing, found: list[str | None], format: str, need_images: bool) -> Dataset:
    """`found` has each entry's image, or None."""
    refuse_wrong_numbers(listing)
    _drop_non_boxes(listing)
    entries, boxes, problems = listing.entries, listing.boxes, listing.problems
    classes, class_of = merge_names(listing.names, listing.class_lists.values())
    label = dict(zip(listing.names, class_of, strict=True))
    for name, at in label.items():
        if entries and name.strip() != classes[at]:
            problems.append(Problem(entries[0].file, f"The class {name!r} was read as {classes[at]!r}."))
    boxes["label"] = np.array(class_of, np.int64)[boxes["label"]]
    if "" in classes and (nameless := boxes["image"][boxes["label"] == classes.index("")]).size:
        entry = entries[nameless[0]]
        raise InputError(f"{entry.file}: a box of {entry.name or 'its image'} has a blank class. Name it.")

    boxes = _in_image_order(boxes)
    unreadable = fit_to_images(entries, found, boxes, need_images, problems)
    boxes, repeated = _merge_repeated_images(entries, _identities(entries, found, format), boxes, problems)
    # COCO's boxes are not clipped, as that would change the score that pycocotools gives.
    boxes = _clean_boxes(boxes, entries, format != "coco", problems)
    paths = [path or entry.name or entry.file for path, entry in zip(found, entries, strict=True)]
    samples = _make_samples(entries, paths, boxes, problems)

    declared = {file: frozenset(map(label.__getitem__, each)) for file, each in listing.class_lists.items()}
    partial = {file for file, each in declared.items() if 0 < len(each) < len(classes) and len(declared) > 1}
    for at, entry in enumerate(entries):
        if entry.file in partial:
            samples[at] = replace(samples[at], declared=declared[entry.file])
        if entry.tags and samples[at].kind is Kind.EMPTY:
            samples[at] = replace(samples[at], kind=Kind.TAGGED, tags=tuple(label[tag] for tag in entry.tags))
    # A corrupt image of known size stays, so that whoever needs its pixels names it.
    left_out = repeated | {at for at in unreadable if not found[at] or entries[at].normalized}
    samples = [sample for at, sample in enumerate(samples) if at not in left_out]
    ids = {id: class_of[at] for id, at in listing.category_ids.items()}
    return Dataset(classes, samples, format, problems, [paths[at] for at in unreadable], ids)


def refuse_wrong_numbers(listing: Listing) -> None:
    corners, entries = listing.boxes["corners"], listing.entries
    wrong = [each for each in entries if not abs(each.width) + abs(each.height) < MAX_COORDINATE]
    if not -MAX_COORDINATE < corners.min(initial=0) <= corners.max(initial=0) < MAX_COORDINATE:
        wrong.append(entries[listing.boxes["image"][(abs(corners) < MAX_COORDINATE).all(1).argmin()]])
    if wrong:
        raise InputError(
            f"{wrong[0].file}: a box or the size of {wrong[0].name} is NaN or endless. Correct it."
        )
    in_pixels = np.array([not each.normalized for each in entries], bool)[listing.boxes["image"]]
    tiny = np.flatnonzero(in_pixels & (corners[:, 2] < MAX_FRACTION))
    tiny = tiny[(abs(corners[tiny]) < MAX_FRACTION).all(1) & (corners[tiny] % 1).any(1)]
    owners = [entries[at] for at in listing.boxes["image"][tiny]]
    totals = Counter(entries[at].file for at in listing.boxes["image"]) if owners else Counter()
    for file, count in Counter(each.file for each in owners).items():
        if count > totals[file] / 2:
            raise InputError(
                f"{file}: {count} box(es) lie within the first pixel, so they seem to be in fractions of the "
                "image. Multiply them by its width and height."
            )


def _drop_non_boxes(listing: Listing) -> None:
    """Count points, lines and labels of whole images, and drop the classes that only they have.

    An image with nothing else is not empty: it keeps the tags that are classes, or else is unlabeled.
    """
    holders = {at: each for at, each in enumerate(listing.entries) if each.tags or each.others}
    if not holders:
        return
    boxes, key = listing.boxes, class_key(listing.class_lists.values())
    unboxed = {key(name) for each in holders.values() for name in each.tags + each.others}
    unboxed -= {key(listing.names[at]) for at in np.unique(boxes["label"])}
    # Where there are no boxes at all, the tags are what the data set is about.
    dropped = unboxed if len(boxes) else set(filter(NOTHING.fullmatch, unboxed))
    listing.keep_names([key(name) not in dropped for name in listing.names])
    spelling, boxed = {key(name): name for name in listing.names}, set(boxes["image"].tolist())
    passed = []
    for at, entry in holders.items():
        tags = [tag for tag in entry.tags if key(tag) in spelling or not NOTHING.fullmatch(tag)]
        kept = [] if at in boxed else [tag for tag in tags if key(tag) in spelling]
        entry.tags = tuple(dict.fromkeys(spelling[key(tag)] for tag in kept))
        passed += [(entry, name) for name in (*entry.others, *tags) if name not in kept]
        if at not in boxed and not kept and (tags or entry.others):
            entry.labeled = False
    for entry, name in passed[:1]:
        message = (
            f"{len(passed)} point(s), line(s), text(s) or label(s) of a whole image are no boxes and were "
            f"passed over, such as {name!r} on {entry.name}. An image with nothing else counts as unlabeled."
        )
        listing.problems.append(Problem(entry.file, message))


def _in_image_order(boxes: np.ndarray) -> np.ndarray:
    in_order = (np.diff(boxes["image"]) >= 0).all()
    return boxes if in_order else boxes.take(np.argsort(boxes["image"], kind="stable"))


def _identities(entries: list[Entry], found: list[str | None], format: str) -> list[str | None]:
    """What two entries of one image share: its path or, if it is missing, its name in files side by side."""
    if FORMATS[format].per_image or all(found) or len({each.file for each in entries}) == 1:
        return found
    splits = {file: split_in(stem(file)) for file in {each.file for each in entries}}
    names = [os.path.join(os.path.dirname(each.file), each.split, each.name) for each in entries]
    homes: dict[str, set[str]] = {}
    for name, entry in zip(names, entries, strict=True):
        homes.setdefault(name, set()).add(splits[entry.file])
    # Two splits may each have a 1.jpg of their own.
    return [
        path or (name if len(homes[name] - {""}) < 2 else None)
        for path, name in zip(found, names, strict=True)
    ]


def _merge_repeated_images(
    entries: list[Entry], found: list[str | None], boxes: np.ndarray, problems: list[Problem]
) -> tuple[np.ndarray, set[int]]:
    """An image that is listed twice gets the boxes of both entries. Also returns the entries to leave out."""
    first_of: dict[str, int] = {}
    owner = np.arange(len(entries))
    for at, path in enumerate(found):
        if path and entries[at].labeled and (first := first_of.setdefault(path, at)) != at:
            owner[at] = first
            message = f"The image is listed by {entries[first].file} and again by {entries[at].file}."
            problems.append(Problem(path, f"{message} It has the labels of both. Remove one."))
    repeated = {at for at, path in enumerate(found) if path and first_of.get(path, at) != at}
    if repeated:
        boxes["image"], by_person = owner[boxes["image"]], np.isnan(boxes["score"])
        shared = np.intersect1d(owner[list(repeated)], boxes["image"][by_person])
        boxes = boxes[by_person | ~np.isin(boxes["image"], shared)]  # a model's boxes give way
    return _in_image_order(boxes), repeated


def _duplicates(boxes: np.ndarray) -> np.ndarray:
    """(N,) marks the rows of BOX that are an exact copy of an earlier one."""
    # Sorting one mixed number finds the few candidates far sooner than sorting whole rows.
    mixed = boxes["image"] * 7919.0 + sum(boxes["corners"][:, at] * math.e**at for at in range(4))
    order = np.argsort(mixed)
    same = np.flatnonzero(np.diff(mixed[order]) == 0)
    repeated = np.zeros(len(boxes), bool)
    suspects = np.union1d(order[same], order[same + 1])
    rows = boxes[suspects]
    columns = [rows[name] for name in ("image", "label", "corners", "crowd", "difficult")]
    first = np.unique(np.column_stack([*columns, np.nan_to_num(rows["score"])]), axis=0, return_index=True)[1]
    repeated[np.delete(suspects, first)] = True
    return repeated


def _clean_boxes(
    boxes: np.ndarray, entries: Sequence[Entry], clip: bool, problems: list[Problem]
) -> np.ndarray:
    """The usable rows of BOX. An entry that loses all its boxes is marked as not labeled."""

    def report(marked: np.ndarray, what: str) -> None:
        for at, count in Counter(boxes["image"][marked].tolist()).items():
            entry = entries[at]
            problems.append(Problem(entry.file, f"{count} box(es) of {entry.name or 'the image'} {what}"))

    sizes = np.array([[entry.width for entry in entries], [entry.height for entry in entries]], float)
    sizes[sizes <= 0] = np.inf
    swapped, outside, degenerate = np.zeros((3, len(boxes)), bool)
    for axis in (0, 1):
        (low, high), size = boxes["corners"][:, axis::2].T, sizes[axis, boxes["image"]]
        backward = low > high
        low[backward], high[backward] = high[backward], low[backward]
        swapped |= backward
        outside |= (low < -1) | (high > size + 1)
        degenerate |= ~(np.minimum(high, size) > np.maximum(low, 0))
        if clip:
            low[:], high[:] = low.clip(0, size), high.clip(0, size)
    repeated = _duplicates(boxes) & ~degenerate
    report(swapped & ~degenerate, "had their corners swapped, and were put in order.")
    report(
        outside & ~degenerate,
        "reach outside the image" + (", and were clipped." if clip else ". Check them."),
    )
    report(degenerate, "have no area inside the image, and were dropped. Draw them again.")
    report(repeated, "were exact copies of others, and were merged.")
    if not (dropped := degenerate | repeated).any():
        return boxes
    for at in np.setdiff1d(boxes["image"][degenerate], boxes["image"][~dropped]):
        entries[at].labeled = entries[at].predicted  # it had an object, so it is not empty
    return boxes[~dropped]


def _make_samples(
    entries: Sequence[Entry], paths: Sequence[str], boxes: np.ndarray, problems: list[Problem]
) -> list[Sample]:
    """One sample per entry. `boxes` are rows of BOX in the order of their images."""
    counts = np.bincount(boxes["image"], minlength=len(entries))
    scored = np.bincount(boxes["image"][~np.isnan(boxes["score"])], minlength=len(entries))
    corners, labels, crowd, difficult, scores, areas = (
        np.ascontiguousarray(boxes[name])
        for name in ("corners", "label", "crowd", "difficult", "score", "area")
    )
    has_areas = not np.isnan(areas).all()
    areas = np.where(np.isnan(areas), area(corners), areas)
    samples, spans = [], pairwise([0, *counts.cumsum().tolist()])
    for entry, path, (start, stop), with_score in zip(entries, paths, spans, scored.tolist(), strict=True):
        width, height = round(entry.width), round(entry.height)
        if not entry.labeled:
            samples.append(Sample(path, Kind.UNLABELED, width, height, id=entry.id))
            continue
        own = slice(start, stop)
        drawn = with_score == stop - start and (with_score or entry.predicted)
        samples.append(
            Sample(
                path,
                Kind.BOXED if stop > start else Kind.EMPTY,
                width,
                height,
                corners[own],
                labels[own],
                crowd[own],
                difficult[own],
                scores[own] if drawn else None,
                areas[own] if has_areas else None,
                id=entry.id,
                accepted=entry.accepted,
            )
        )
    if unreviewed := [at for at, sample in enumerate(samples) if sample.scores is not None]:
        message = f"{len(unreviewed)} image(s) have only boxes that a model drew or nobody edited."
        problems.append(Problem(entries[unreviewed[0]].file, f"{message} Review them."))
    if (mixed := np.flatnonzero((scored > 0) & (scored < counts))).size:
        message = f"A model drew {scored[mixed].sum()} box(es) on images that a person then edited."
        problems.append(Problem(entries[mixed[0]].file, f"{message} They count as labels."))
    return samples
