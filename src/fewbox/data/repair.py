"""From what the files state to usable samples. Whatever is changed or dropped becomes a problem."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fewbox.boxes import area
from fewbox.data.dataset import Kind, Problem, Sample
from fewbox.data.formats.listing import Entry
from fewbox.data.images import Header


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
    mixed = boxes["image"] * 7919.0 + (boxes["corners"] * [1.1, 3.7, 17.3, 41.9]).sum(1)
    order = np.argsort(mixed)
    same = np.flatnonzero(np.diff(mixed[order]) == 0)
    suspects = np.union1d(order[same], order[same + 1])
    rows = boxes[suspects]
    columns = [rows[name] for name in ("image", "label", "corners", "crowd", "difficult")]
    first = np.unique(np.column_stack([*columns, np.nan_to_num(rows["score"])]), axis=0, return_index=True)[1]
    repeated = np.zeros(len(boxes), bool)
    repeated[np.delete(suspects, first)] = True
    return repeated


def clean_boxes(boxes: np.ndarray, entries: Sequence[Entry], clip: bool) -> tuple[np.ndarray, list[Problem]]:
    """The usable rows of BOX. An entry that loses all its boxes is marked as not labeled."""
    problems = []

    def report(marked: np.ndarray, what: str) -> None:
        for at, count in zip(*np.unique(boxes["image"][marked], return_counts=True), strict=True):
            entry = entries[at]
            problems.append(Problem(entry.file, f"{count} box(es) of {entry.name or 'the image'} {what}"))

    sizes = np.array([[entry.width for entry in entries], [entry.height for entry in entries]], float)
    sizes[sizes <= 0] = np.inf
    swapped, outside, hollow = np.zeros((3, len(boxes)), bool)
    for axis in (0, 1):
        low, high, size = (
            boxes["corners"][:, axis],
            boxes["corners"][:, axis + 2],
            sizes[axis, boxes["image"]],
        )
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
        return boxes, problems
    for at in np.setdiff1d(boxes["image"][hollow], boxes["image"][~dropped]):
        entries[at].labeled = entries[at].drawn  # it had an object, so it is not empty
    return boxes[~dropped], problems


def make_samples(
    entries: Sequence[Entry], paths: Sequence[str], boxes: np.ndarray, scored_labels: bool
) -> tuple[list[Sample], list[Problem]]:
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
                accepted=scored_labels,
            )
        )
    problems = []
    if drawn_images := [at for at, sample in enumerate(samples) if sample.scores is not None]:
        message = f"A model drew the boxes of {len(drawn_images)} image(s). Review them before training."
        problems.append(Problem(entries[drawn_images[0]].file, message))
    if (mixed := np.flatnonzero((scored > 0) & (scored < counts))).size:
        message = f"A model drew {scored[mixed].sum()} box(es) on images that a person then edited."
        problems.append(Problem(entries[mixed[0]].file, f"{message} They count as labels."))
    return samples, problems
