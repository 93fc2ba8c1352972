"""Scoring a model or a file of detections."""

import logging
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import Literal

import numpy as np

from fewbox.api import PathLike
from fewbox.api.data import read
from fewbox.api.inference import ModelLike, Precision, facts_of, predictor_for, tiling
from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError
from fewbox.core.outputs import Output
from fewbox.core.terminal import show_logs
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.duplicates import content_key
from fewbox.datasets.names import class_key
from fewbox.datasets.prepare import resolve_no_boxes
from fewbox.datasets.read import show_problems
from fewbox.evaluation.curves import Curves
from fewbox.evaluation.intervals import Gain, compare
from fewbox.evaluation.scores import Scores, score
from fewbox.evaluation.threshold import measure_curves, operating_threshold
from fewbox.predictors.base import Predictor, or_raise
from fewbox.predictors.detections_file import DetectionsFile
from fewbox.predictors.overlaps import one_class_each
from fewbox.predictors.results import tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison(Scores):
    against: Scores  # of the other model
    gain: Gain  # over it, on the same images


def evaluate(
    data: PathLike,
    /,
    *,
    model: ModelLike | None = None,
    detections: PathLike | None = None,
    against: ModelLike | None = None,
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
        model: A model file, a run folder, or a file that `export` wrote.
        detections: What `fewbox predict --threshold 0` wrote, or a COCO results list. Needs no images.
        against: Another model. Also gives the difference in mAP to it, with its interval.
        split: The split to score on; by default, val.
        images: One more folder in which to look for images.
        report: Also write an HTML report to this file.
        tile: Cut each image into tiles as large as the training images were.
        tile_size: Cut each image into tiles of this many pixels.
        model_boxes: What images are whose boxes a model drew and nobody edited.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace an earlier report that nobody has changed.
    """
    show_logs()
    if (model is None) == (detections is None):
        raise InputError("Give one of --model MODEL and --detections FILE.")
    page = Output(Path(report), "a report", overwrite) if report else None
    if page:
        page.check()
    side, models = tiling(tile, tile_size), [each for each in (model, against) if each]
    classes = [facts_of(each)["classes"] for each in models]
    whole, truth = _read_truth(data, images, split, model_boxes, need_images=bool(models))

    labels = [_class_map(own, truth.classes) for own in classes]  # before the seconds that loading takes
    predictors = [predictor_for(each, device, precision).with_options(side) for each in models]
    if detections:
        predictors.insert(0, DetectionsFile(str(detections), whole))
        labels.insert(0, np.arange(len(truth.classes)))
    predictor, (found, *rivals) = predictors[0], map(_detect, predictors, labels, repeat(truth))

    if page:
        from fewbox.report.page import write_report

        with page.writing() as scratch:
            write_report(
                scratch,
                title=f"{Path(str(model or detections)).resolve().name} on {Path(data).resolve().name}",
                truth=truth,
                found=found,
                threshold=predictor.threshold if model else operating_threshold(truth, found),
                value_range=predictor.value_range,
            )
    scores = score(truth, found)
    if not rivals:
        return scores
    return Comparison(**vars(scores), against=score(truth, rivals[0]), gain=compare(truth, rivals[0], found))


def curves_on(data: PathLike, predictor: Predictor) -> Curves:
    """How a predictor does on labeled images at each threshold, by the names of its own classes."""
    _, truth = _read_truth(data)
    labels = _class_map(predictor.classes, truth.classes)
    own = dict(zip(labels.tolist(), predictor.classes, strict=True))
    truth = replace(truth, classes=tuple(own.get(at, name) for at, name in enumerate(truth.classes)))
    found = [one_class_each(each, predictor.overlaps) for each in _detect(predictor, labels, truth)]
    return {name: curve for name, curve in measure_curves(truth, found).items() if name in predictor.classes}


def _read_truth(
    data: PathLike,
    images: PathLike | None = None,
    split: str | None = None,
    model_boxes: Literal["labels", "unlabeled"] | None = None,
    need_images: bool = True,
) -> tuple[Dataset, Dataset]:
    """The whole data set, and its labeled images."""
    whole = read(data, images, split, prefer="val", need_images=need_images)
    show_problems(whole)
    whole = resolve_no_boxes(whole, "empty", model_boxes)
    truth = replace(whole, samples=[sample for sample in whole.samples if sample.is_annotated])
    _refuse_partial(truth, data, need_images)
    return whole, truth


def _detect(predictor: Predictor, labels: np.ndarray, truth: Dataset) -> list[Detections]:
    """What it finds in each image, in the data's classes: see `_class_map`. It is asked about no others."""
    declared = None if (labels >= 0).all() else frozenset(np.flatnonzero(labels >= 0).tolist())
    results = predictor.detect(replace(sample, declared=declared) for sample in truth.samples)
    found = list(map(or_raise, tracked(results, len(truth.samples), "Predicting")))
    if predictor.trained_on and (
        seen := {content_key(s.path) for s in truth.samples}.intersection(predictor.trained_on)
    ):
        log.warning("The model was trained on %d of these images, so the scores flatter it.", len(seen))
    return [replace(each, labels=labels[each.labels], classes=truth.classes) for each in found]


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


def _class_map(own: tuple[str, ...], wanted: tuple[str, ...]) -> np.ndarray:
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
