"""Scoring a model or a file of detections."""

from dataclasses import replace
from pathlib import Path

from fewbox.api import PathLike
from fewbox.api.data import read
from fewbox.data.dataset import Kind
from fewbox.data.prepare import with_classes
from fewbox.errors import InputError
from fewbox.evaluation.scores import Scores, score


def evaluate(
    data: PathLike,
    /,
    *,
    model: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
) -> Scores:
    """Score."""
    from fewbox.hardware import Hardware
    from fewbox.inference.model import Model

    truth = read(data, images, split, prefer="val")
    loaded = Model.load(Path(model), Hardware.choose())
    truth = with_classes(replace(truth, samples=truth.of_kind(Kind.BOXED, Kind.EMPTY)), loaded.classes)
    return score(truth, loaded.predict([sample.path for sample in truth.samples], 0))
