"""Placing boxes on images whose size or EXIF rotation is not what the annotations record."""

import numpy as np

from fewbox.datasets.dataset import Problem
from fewbox.datasets.formats.listing import Entry
from fewbox.datasets.images import Header, UnreadableImage, read_header


def fit_to_images(
    entries: list[Entry],
    found: list[str | None],
    boxes: np.ndarray,
    need_images: bool,
    problems: list[Problem],
) -> list[int]:
    """Give each entry the size of its file, and its boxes that frame. Returns those missing or corrupt."""
    starts = np.searchsorted(boxes["image"], np.arange(len(entries) + 1))
    unreadable, scales, mismatched = [], np.ones((len(entries), 2)), []
    for at, (entry, path) in enumerate(zip(entries, found, strict=True)):
        if path is None:
            if need_images or entry.normalized:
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
        if entry.normalized:
            scales[at], entry.normalized = header[:2], False
        elif min(entry.width, entry.height) > 0 and (entry.width, entry.height) != header[:2]:
            mismatched.append((path, entry, header, boxes["corners"][starts[at] : starts[at + 1]]))
            boxes["area"][starts[at] : starts[at + 1]] = np.nan
            continue
        entry.width, entry.height = header[:2]
    # Where a turned image's own boxes fit both frames, those of the others may show which the tool uses.
    clues = {_fits(*each[1:]) for each in mismatched if _is_sideways(*each[1:3])}
    for path, entry, header, corners in mismatched:
        entry.upright |= (False, True) in clues and (True, False) not in clues
        problems.append(Problem(path, _fit_to_image(entry, header, corners)))
        entry.width, entry.height = header[:2]
    if (scales != 1).any():
        boxes["corners"] *= np.tile(scales, 2)[boxes["image"]]
    return unreadable


def _exif_transpose(corners: np.ndarray, header: Header) -> np.ndarray:
    """(N, 4) boxes on the stored pixels of an image that lies on its side, in the upright frame."""
    turned = corners[:, [1, 0, 3, 2]]
    if header.orientation in (6, 7):
        turned[:, [0, 2]] = header.width - turned[:, [2, 0]]
    if header.orientation in (7, 8):
        turned[:, [1, 3]] = header.height - turned[:, [3, 1]]
    return turned


def _is_sideways(entry: Entry, header: Header) -> bool:
    return header.orientation > 4 and (entry.height, entry.width) == header[:2]


def _fits(entry: Entry, header: Header, corners: np.ndarray) -> tuple[bool, bool]:
    """Whether the boxes fit the recorded size, and whether they fit the image."""
    right, bottom = (corners.reshape(-1, 2).max(0, initial=0) - 1).tolist()
    return right <= entry.width and bottom <= entry.height, right <= header.width and bottom <= header.height


def _fit_to_image(entry: Entry, header: Header, corners: np.ndarray) -> str:
    """Move an image's boxes, in place, from its recorded size to that of its file. Says what was done."""
    differs = f"is {header.width}×{header.height}, but {entry.file} records {entry.width:g}×{entry.height:g}"
    fits_recorded, fits_actual = _fits(entry, header, corners)
    scale = np.array([header.width / entry.width, header.height / entry.height])
    if _is_sideways(entry, header):
        differs += ", as it is before its EXIF rotation"
        if entry.percent:
            corners *= np.tile(scale, 2)
        elif not (entry.upright or (fits_actual and not fits_recorded)):
            corners[:] = _exif_transpose(corners, header)
            return f"The image {differs}. Its boxes were turned upright."
        return f"The image {differs}. Its boxes were drawn on the upright image, and were not turned."
    if not len(corners) or (fits_actual and not fits_recorded):
        return f"The image {differs}. Its boxes fit the image and were kept. Correct the recorded size."
    if fits_recorded and abs(scale[0] / scale[1] - 1) < 0.02:
        corners *= np.tile(scale, 2)
        return f"The image {differs}. Its boxes were scaled to the image. Check that they are in place."
    entry.labeled = False
    return f"The image {differs}, so its boxes cannot be placed and it counts as unlabeled. Correct the size."
