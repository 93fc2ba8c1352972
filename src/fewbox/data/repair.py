"""From what the files state to usable samples. Whatever is changed or dropped becomes a problem."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fewbox.boxes import area
from fewbox.data.dataset import Dataset, Kind, Problem, Sample
from fewbox.data.formats.listing import Entry, Listing
from fewbox.data.images import Header, UnreadableImage, read_header
from fewbox.data.names import merge_names
from fewbox.errors import InputError

MAX_COORDINATE = 1e9


def to_dataset(listing: Listing, found: list[str | None], format: str, need_images: bool) -> Dataset:
    """`found` has each entry's image, or None."""
    refuse_non_finite(listing)
    entries, boxes, problems = listing.entries, listing.boxes, listing.problems
    classes, class_of = merge_names(listing.names, listing.class_lists.values())
    for name, at in dict(zip(listing.names, class_of, strict=True)).items():
        if entries and name.strip() != classes[at]:
            problems.append(Problem(entries[0].file, f"The class {name!r} was read as {classes[at]!r}."))
    boxes["label"] = np.array(class_of, np.int64)[boxes["label"]]
    if "" in classes and (nameless := boxes["image"][boxes["label"] == classes.index("")]).size:
        entry = entries[nameless[0]]
        raise InputError(f"{entry.file}: a box of {entry.name or 'its image'} has a blank class. Name it.")

    boxes = _in_image_order(boxes)
    unreadable = _measure(entries, found, boxes, need_images, problems)
    boxes, repeated = _merge_repeated_images(entries, found, boxes, problems)
    # COCO's boxes are not clipped, as that would change the score that pycocotools gives.
    boxes = _clean_boxes(boxes, entries, format != "coco", problems)
    paths = [path or entry.name or entry.file for path, entry in zip(found, entries, strict=True)]
    samples = _make_samples(entries, paths, boxes, problems)

    label = dict(zip(listing.names, class_of, strict=True))
    declared = {file: frozenset(map(label.__getitem__, each)) for file, each in listing.class_lists.items()}
    partial = {
        file: each for file, each in declared.items() if 0 < len(each) < len(classes) and len(declared) > 1
    }
    for at, entry in enumerate(entries):
        if entry.file in partial:
            samples[at] = replace(samples[at], declared=partial[entry.file])
        if entry.tags and samples[at].kind is Kind.EMPTY:
            samples[at] = replace(samples[at], kind=Kind.TAGGED, tags=tuple(label[tag] for tag in entry.tags))
    # A corrupt image of known size stays, so that whoever needs its pixels names it.
    left_out = repeated | {at for at in unreadable if not found[at] or entries[at].relative}
    samples = [sample for at, sample in enumerate(samples) if at not in left_out]
    ids = {id: class_of[at] for id, at in listing.category_ids.items()}
    return Dataset(classes, samples, format, problems, [paths[at] for at in unreadable], ids)


def refuse_non_finite(listing: Listing) -> None:
    corners, entries = listing.boxes["corners"], listing.entries
    wrong = [each for each in entries if not abs(each.width) + abs(each.height) < MAX_COORDINATE]
    if not -MAX_COORDINATE < corners.min(initial=0) <= corners.max(initial=0) < MAX_COORDINATE:
        wrong.append(entries[listing.boxes["image"][(abs(corners) < MAX_COORDINATE).all(1).argmin()]])
    if wrong:
        raise InputError(
            f"{wrong[0].file}: a box or the size of {wrong[0].name} is NaN or endless. Correct it."
        )


def _in_image_order(boxes: np.ndarray) -> np.ndarray:
    in_order = (np.diff(boxes["image"]) >= 0).all()
    return boxes if in_order else boxes.take(np.argsort(boxes["image"], kind="stable"))


def _measure(
    entries: list[Entry],
    found: list[str | None],
    boxes: np.ndarray,
    need_images: bool,
    problems: list[Problem],
) -> list[int]:
    """Give each entry the size of its file, and its boxes that frame. Returns those missing or corrupt."""
    starts = np.searchsorted(boxes["image"], np.arange(len(entries) + 1))
    unreadable, scales = [], np.ones((len(entries), 2))
    for at, (entry, path) in enumerate(zip(entries, found, strict=True)):
        if path is None:
            if need_images or entry.relative:
                name = entry.name or "Its image"
                problems.append(Problem(entry.file, f"{name} was not found. Give its folder with --images."))
                unreadable.append(at)
            continue
        try:
            header = read_header(path)
        except UnreadableImage as error:
            problems.append(Problem(path, str(error)))
            unreadable.append(at)
            continue
        if entry.relative:
            scales[at], entry.relative = header[:2], False
        elif min(entry.width, entry.height) > 0 and (entry.width, entry.height) != header[:2]:
            corners = boxes["corners"][starts[at] : starts[at + 1]]
            problems.append(Problem(path, fit_to_file(entry, header, corners)))
            boxes["area"][starts[at] : starts[at + 1]] = np.nan
        entry.width, entry.height = header[:2]
    if (scales != 1).any():
        boxes["corners"] *= np.tile(scales, 2)[boxes["image"]]
    return unreadable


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


def turn_upright(corners: np.ndarray, header: Header) -> np.ndarray:
    """(N, 4) boxes on the stored pixels of an image that lies on its side, in the upright frame."""
    turned = corners[:, [1, 0, 3, 2]]
    if header.orientation in (6, 7):
        turned[:, [0, 2]] = header.width - turned[:, [2, 0]]
    if header.orientation in (7, 8):
        turned[:, [1, 3]] = header.height - turned[:, [3, 1]]
    return turned


def fit_to_file(entry: Entry, header: Header, corners: np.ndarray) -> str:
    """Move an image's boxes, in place, from its recorded size to that of its file. Says what was done."""
    recorded, actual = np.array([entry.width, entry.height]), np.array(header[:2])
    differs = f"is {header.width}×{header.height}, but {entry.file} records {entry.width:g}×{entry.height:g}"
    if header.orientation > 4 and (recorded == actual[::-1]).all():
        corners[:] = turn_upright(corners, header)
        return f"The image {differs}, as it is before its EXIF rotation. Its boxes were turned upright."
    reach = corners.reshape(-1, 2).max(0, initial=0)
    fits_recorded, fits_actual = (reach <= recorded + 1).all(), (reach <= actual + 1).all()
    scale = actual / recorded
    if not len(corners) or (fits_actual and not fits_recorded):
        return f"The image {differs}. Its boxes fit the image and were kept. Correct the recorded size."
    if fits_recorded and abs(scale[0] / scale[1] - 1) < 0.02:
        corners *= np.tile(scale, 2)
        return f"The image {differs}. Its boxes were scaled to the image. Check that they are in place."
    entry.labeled = False
    return f"The image {differs}, so its boxes cannot be placed and it counts as unlabeled. Correct the size."


def repeats(boxes: np.ndarray) -> np.ndarray:
    """(N,) marks the rows of BOX that are an exact copy of an earlier one."""
    # Sorting one mixed number finds the few candidates far sooner than sorting whole rows.
    mixed = boxes["image"] * 7919.0 + sum(boxes["corners"][:, at] * math.e**at for at in range(4))
    order = np.argsort(mixed)
    same = np.flatnonzero(np.diff(mixed[order]) == 0)
    repeated = np.zeros(len(boxes), bool)
    if not len(same):
        return repeated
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
    swapped, outside, hollow = np.zeros((3, len(boxes)), bool)
    for axis in (0, 1):
        (low, high), size = boxes["corners"][:, axis::2].T, sizes[axis, boxes["image"]]
        backward = low > high
        low[backward], high[backward] = high[backward], low[backward]
        swapped |= backward
        outside |= (low < -1) | (high > size + 1)
        hollow |= ~(np.minimum(high, size) > np.maximum(low, 0))
        if clip:
            low[:], high[:] = low.clip(0, size), high.clip(0, size)
    repeated = repeats(boxes) & ~hollow
    report(swapped & ~hollow, "had their corners swapped, and were put in order.")
    report(
        outside & ~hollow, "reach outside the image" + (", and were clipped." if clip else ". Check them.")
    )
    report(hollow, "have no area inside the image, and were dropped. Draw them again.")
    report(repeated, "were exact copies of others, and were merged.")
    if not (dropped := hollow | repeated).any():
        return boxes
    for at in np.setdiff1d(boxes["image"][hollow], boxes["image"][~dropped]):
        entries[at].labeled = entries[at].drawn  # it had an object, so it is not empty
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
        drawn = with_score == stop - start and (with_score or entry.drawn)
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
    if drawn_images := [at for at, sample in enumerate(samples) if sample.scores is not None]:
        message = f"{len(drawn_images)} image(s) have only boxes that a model drew or nobody edited."
        problems.append(Problem(entries[drawn_images[0]].file, f"{message} Review them."))
    if (mixed := np.flatnonzero((scored > 0) & (scored < counts))).size:
        message = f"A model drew {scored[mixed].sum()} box(es) on images that a person then edited."
        problems.append(Problem(entries[mixed[0]].file, f"{message} They count as labels."))
    return samples
