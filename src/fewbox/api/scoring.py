"""Scoring a model or a file of detections."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from fewbox.api import PathLike
from fewbox.api.data import read, refuse_output
from fewbox.api.inference import Precision, facts_of, load, tiling
from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.data.detections import read_detections
from fewbox.data.duplicates import content_key
from fewbox.data.images import UnreadableImage
from fewbox.data.names import class_key
from fewbox.data.prepare import resolve_no_boxes
from fewbox.data.read import show_problems
from fewbox.errors import InputError
from fewbox.evaluation.scores import Scores, score
from fewbox.evaluation.threshold import operating_threshold
from fewbox.inference.results import tracked
from fewbox.terminal import show_logs

log = logging.getLogger(__name__)


def evaluate(
    data: PathLike,
    /,
    *,
    model: PathLike | None = None,
    detections: PathLike | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    report: PathLike | None = None,
    tile: bool = False,
    tile_size: int | None = None,
    model_boxes: Literal["labels", "unlabeled"] | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
) -> Scores:
    """Score a model, or a file of detections, on labeled images.

    Args:
        data: An annotation file or a folder, in any format.
        model: A model file or a run folder.
        detections: What `fewbox predict --threshold 0` wrote, or a COCO results list. Needs no images.
        split: The split to score on; by default, val.
        images: One more folder in which to look for images.
        report: Also write an HTML report to this file.
        tile: Cut each image into tiles as large as the training images were.
        tile_size: Cut each image into tiles of this many pixels.
        model_boxes: What images are whose boxes a model drew and nobody edited.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace an existing report.
    """
    show_logs()
    if (model is None) == (detections is None):
        raise InputError("Give one of --model MODEL and --detections FILE.")
    if report:
        refuse_output(Path(report), overwrite)
    side, classes = tiling(tile, tile_size), facts_of(model)["classes"] if model else []
    whole = read(data, images, split, prefer="val", need_images=bool(model))
    show_problems(whole)
    whole = resolve_no_boxes(whole, "empty", model_boxes)
    truth = replace(whole, samples=[sample for sample in whole.samples if sample.is_annotated])
    _refuse_partial(truth, data, need_images=bool(model))

    threshold = white_level = None
    if model:
        labels, found = _class_map(classes, truth.classes), []
        loaded = load(model, device=device, precision=precision)
        threshold, white_level = loaded.threshold, loaded.white_level
        paths = [sample.path for sample in truth.samples]
        results = loaded.stream(paths, 0, tile=side, wanted=(labels >= 0).tolist())
        for each in tracked(results, len(paths), "Predicting"):
            if isinstance(each, UnreadableImage):
                raise each
            found.append(Detections(each.boxes, each.scores, labels[each.labels], truth.classes))
        if seen := set(loaded.trained_on).intersection(map(content_key, paths)):
            log.warning("The model was trained on %d of these images, so the scores flatter it.", len(seen))
    else:
        every = zip(whole.samples, read_detections(str(detections), whole), strict=True)
        found = [each for sample, each in every if sample.is_annotated]

    if report:
        from fewbox.report.page import write_report

        write_report(
            Path(report),
            title=f"{Path(str(model or detections)).resolve().name} on {Path(data).resolve().name}",
            truth=truth,
            found=found,
            threshold=operating_threshold(truth, found) if threshold is None else threshold,
            white_level=white_level,
        )
    return score(truth, found)


def _refuse_partial(truth: Dataset, data: PathLike, need_images: bool) -> None:
    """A score on only the readable images would pass for that of all."""
    measured = set() if need_images else {sample.path for sample in truth.samples}
    if lost := [path for path in truth.unreadable if path not in measured]:
        raise InputError(
            f"{len(lost)} image(s) of {data} are missing or corrupt, such as {lost[0]}. Give their folder "
            "with --images, or repair or remove them. `fewbox check` lists them all."
        )
    if not truth.samples:
        raise InputError(f"{data} has no labeled images to score on. Run `fewbox check` on it.")


def _class_map(own: list[str], wanted: tuple[str, ...]) -> np.ndarray:
    """(K,) the data's class for each of the model's. -1 is one that the data says nothing about."""
    key = class_key([own, wanted])
    index, known = {key(name): at for at, name in enumerate(wanted)}, set(map(key, own))
    if known.isdisjoint(index):
        raise InputError(
            f"The data has the classes {', '.join(wanted[:10])}, and the model has {', '.join(own[:10])}. "
            "None is in both: rename them, or give other data."
        )
    if lacking := [name for name in wanted if key(name) not in known]:
        log.warning("The model has no class %s. Such objects count as missed.", ", ".join(lacking))
    return np.array([index.get(key(name), -1) for name in own])
