"""Flips are chosen from the labeled objects, with the default backbone's published weights."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fewbox.config import Settings
from fewbox.core.hardware import Hardware
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.training_data import Origin, TrainingData
from fewbox.recipes.flips import harmless_flips, swapped_classes

RIGHT = np.array([(-1, -0.25), (0, -0.25), (0, -0.9), (1, 0), (0, 0.9), (0, 0.25), (-1, 0.25)])
SHAPES = {
    "right": RIGHT,
    "left": RIGHT * (-1, 1),
    "down": RIGHT[:, ::-1],
    "up": RIGHT[:, ::-1] * (1, -1),
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]),
    "diamond": np.array([(-1, 0), (0, -1), (1, 0), (0, 1)]),
}


def data_of(names, count=40):
    random, samples, unmarked = np.random.default_rng(0), [], np.zeros(1, bool)
    for number in range(count):
        image = Image.fromarray(random.integers(60, 120, (64, 64, 3), dtype=np.uint8))
        label = number % len(names)
        points = (SHAPES[names[label]] + random.normal(0, 0.04, (1, 2))) * random.uniform(12, 22, 2) + 32
        ImageDraw.Draw(image).polygon(points.flatten().tolist(), tuple(random.integers(150, 256, 3)))
        box = np.r_[points.min(0), points.max(0)][None]
        samples.append(
            Sample("", Kind.BOXED, 64, 64, box, np.array([label]), unmarked, unmarked, image=image)
        )
    return TrainingData(names, samples, [], False, [], [], None, None, Origin())


@pytest.mark.parametrize(
    ("names", "count", "flips"),
    [
        (("left", "right", "square"), 42, set()),
        (("up", "down"), 32, {"flip"}),
        (("square", "diamond"), 40, {"flip", "upside_down", "transpose"}),
        (("square", "diamond"), 10, {"flip"}),  # too few to show that they have no upright
        (("left", "right"), 10, set()),
    ],
)
def test_no_flip_changes_a_class_or_shows_objects_as_they_never_are(names, count, flips):
    chances = harmless_flips(data_of(names, count), Settings(), Hardware.choose("cpu", "fp32"))["augment"]
    assert {name for name, chance in chances.items() if chance} == flips


def test_classes_that_are_confused_either_way_are_not_taken_for_mirror_images():
    labels = np.repeat([0, 1, 2], 10)
    swapped = np.array([1, 0, 2])[labels]
    assert swapped_classes(labels, labels, swapped) == [(0, 1)]
    assert swapped_classes(labels, swapped, swapped) == []
    assert swapped_classes(labels, labels, np.array([1, 1, 2])[labels]) == []
