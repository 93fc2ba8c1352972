"""Reading a model's boxes from a file, to be scored against a data set. Nothing in them is repaired."""

import logging
import os
from itertools import groupby, pairwise, takewhile
from operator import itemgetter
from pathlib import Path

import numpy as np

from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.datasets.conventions import shared_folder
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.files import is_image, read_head, read_json
from fewbox.datasets.formats import coco
from fewbox.datasets.formats.listing import Entry, Listing
from fewbox.datasets.layout import find_layout, format_of
from fewbox.datasets.locate import UPLOAD_PREFIX
from fewbox.datasets.names import class_key
from fewbox.datasets.read import gc_paused
from fewbox.datasets.repair import refuse_wrong_numbers

log = logging.getLogger(__name__)


@gc_paused()
def read_detections(path: str | Path, truth: Dataset) -> list[Detections]:
    """One result for each sample of `truth`, in its classes, with tied scores in the file's order.

    COCO's bare results list is matched by the truth's own ids, anything else by file name and class name.
    """
    is_list = os.path.isfile(path) and read_head(path).lstrip().startswith(b"[")
    rows = _by_id(str(path), truth) if is_list and not format_of(str(path)) else _by_name(path, truth)
    if unscored := np.count_nonzero(np.isnan(rows["score"])):
        log.warning("%s: %d box(es) have no score, and are given 1.", path, unscored)
    image, label, scores = rows["image"], rows["label"], np.nan_to_num(rows["score"], nan=1)
    order = np.lexsort((-scores, image))
    order = order[((image >= 0) & (label >= 0))[order]]
    boxes, scores, labels = rows["corners"][order], scores[order], label[order]
    starts = np.searchsorted(image[order], np.arange(len(truth.samples) + 1)).tolist()
    return [Detections(boxes[a:b], scores[a:b], labels[a:b], truth.classes) for a, b in pairwise(starts)]


def _by_id(file: str, truth: Dataset) -> np.ndarray:
    results = read_json(file, list[coco.Annotation], "a list of COCO results")
    if results and not truth.category_ids:
        raise InputError(
            f"{file} speaks of COCO ids, which only a single COCO file gives. "
            "Give that as the data, or give detections as a whole COCO file with images and categories."
        )
    rows = coco.box_table(results, [each.id for each in truth.samples], list(truth.category_ids), file)
    if (unknown := np.flatnonzero(rows["image"] < 0)).size:
        raise InputError(
            f"{file}: result {unknown[0]} has image_id {results[unknown[0]].image_id!r}, which the data set "
            "lacks. Give the annotation file that the results were made for."
        )
    refuse_wrong_numbers(Listing([Entry(file, each.path) for each in truth.samples], [], rows))
    rows["label"] = np.array([*truth.category_ids.values(), -1])[rows["label"]]
    _report_unmatched(rows["label"] < 0, "classes", file)
    return rows


def _by_name(path: str | Path, truth: Dataset) -> np.ndarray:
    layout = find_layout(path)
    listing = layout.read(layout.files)
    refuse_wrong_numbers(listing)
    rows, key = listing.boxes, class_key([truth.classes, *listing.class_lists.values()])
    index = {key(name): at for at, name in enumerate(truth.classes)}
    rows["label"] = np.array([index.get(key(name), -1) for name in listing.names], int)[rows["label"]]
    _report_unmatched(rows["label"] < 0, "classes", path)

    names = [each.path or each.name or os.path.splitext(each.file)[0] for each in listing.entries]
    owners = _match_names(names, [each.path for each in truth.samples], path)
    _report_unmatched(owners < 0, "images", path)
    if relative := [at for at, each in enumerate(listing.entries) if each.normalized and owners[at] >= 0]:
        scales = np.ones((len(owners), 2))
        scales[relative] = [(truth.samples[at].width, truth.samples[at].height) for at in owners[relative]]
        rows["corners"] *= np.tile(scales, 2)[rows["image"]]
    rows["image"] = owners[rows["image"]]
    return rows


def _report_unmatched(unmatched: np.ndarray, what: str, path: str | Path) -> None:
    if unmatched.size and unmatched.all():
        raise InputError(
            f"None of the {what} in {path} is in the data set. Give the data that it was made for."
        )
    if unmatched.any():
        log.warning("%s has %s that the data set lacks. Their boxes are not scored.", path, what)


def _match_names(names: list[str], paths: list[str], file: str | Path) -> np.ndarray:
    """For each name the index of the path that ends most like it, or -1."""
    by_stem: dict[str, list[tuple[int, list[str], str]]] = {}
    for at, (parts, suffix) in enumerate(map(_reversed_parts, names)):
        by_stem.setdefault(parts[0], []).append((at, parts, suffix))
    pairs = [
        ((sum(takewhile(bool, map(str.__eq__, parts, own))), suffix == own_suffix), at, sample)
        for sample, (own, own_suffix) in enumerate(map(_reversed_parts, paths))
        for at, parts, suffix in by_stem.get(own[0], ())
    ]
    owners, served = np.full(len(names), -1), set()
    # The closest pairs go first, so that a/1.jpg does not get the boxes of b/1.jpg.
    for _, equally_close in groupby(sorted(pairs, reverse=True), itemgetter(0)):
        free = [(at, each) for _, at, each in equally_close if owners[at] < 0 and each not in served]
        for at, sample in free:
            if owners[at] >= 0 or sample in served:
                raise InputError(f"{file}: several images match {names[at]}. Give the names their folders.")
            owners[at] = sample
            served.add(sample)
    return owners


def _reversed_parts(path: str) -> tuple[list[str], str]:
    """A path's stem and its folders from the inside out, without `images` and the like; and its suffix."""
    folder, _, name = path.replace("\\", "/").rpartition("/")
    own, suffix = name.rsplit(".", 1) if is_image(name) else (name, "")
    folders = shared_folder(os.path.normpath(folder)).split(os.sep)
    return [UPLOAD_PREFIX.sub("", own), *reversed(folders)], suffix
