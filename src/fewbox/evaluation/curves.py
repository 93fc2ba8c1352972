"""The threshold for a wanted recall or precision, from counts on labeled images that a model file keeps."""

from typing import Literal, TypedDict

import numpy as np

from fewbox.core.errors import InputError

THRESHOLDS = np.arange(1, 100) / 100
LEAST_OBJECTS = 10  # with fewer, one of them moves the recall by over a tenth
Rate = Literal["recall", "precision"]


class Curve(TypedDict):
    objects: int
    tp: list[int]  # the true positives at each of THRESHOLDS
    fp: list[int]


Curves = dict[str, Curve]  # by the name of the class


def threshold_for(curves: Curves, name: str, rate: Rate, wanted: float) -> float:
    """The highest threshold with that recall, or the lowest with that precision.

    A class with too few objects of its own is judged by all classes together.
    """
    has_enough = name in curves and curves[name]["objects"] >= LEAST_OBJECTS
    used, what = ([curves[name]], repr(name)) if has_enough else (list(curves.values()), "all classes")
    if (objects := sum(each["objects"] for each in used)) < LEAST_OBJECTS:
        raise InputError(
            f"--min-{rate} needs {LEAST_OBJECTS} held-out objects to measure on, and there are {objects}. "
            "Give more labeled images with --val DATA, or set --threshold."
        )
    tp, fp = np.sum([(each["tp"], each["fp"]) for each in used], 0)
    rates = tp / objects if rate == "recall" else tp / np.maximum(tp + fp, 1)
    if not len(enough := THRESHOLDS[rates >= wanted]):
        raise InputError(
            f"No threshold gives a {rate} of {wanted:g}: on {objects} objects of {what}, the most is "
            f"{np.floor(100 * rates.max()) / 100:g}. Ask for less, or give {name!r} its own with "
            "--class-thresholds."
        )
    return float(enough[-1 if rate == "recall" else 0])
