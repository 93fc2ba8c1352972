from dataclasses import replace

import numpy as np
import pytest
import torch

from fewbox.config import Settings
from fewbox.config.common import AugmentSettings
from fewbox.core.hardware import Hardware
from fewbox.datasets.dataset import Kind, Sample
from fewbox.loading.loader import DataLoader
from fewbox.loading.mixing import mix_views, partners_for
from fewbox.loading.reader import ImageReader

UNMARKED = np.zeros(1, bool)
# Each image has its own shade, and one box of its own class.
SAMPLES = [
    Sample(
        "", Kind.BOXED, 32, 32, np.array([[4.0, 4, 28, 28]]), np.array([at]), UNMARKED, UNMARKED, image=image
    )
    for at, image in enumerate(
        np.arange(0, 240, 30, np.uint8).reshape(8, 1, 1, 1) + np.zeros((32, 32, 3), np.uint8)
    )
]


def parts_of(samples, batch, parts=1, mosaic=0.0):
    settings = Settings(
        image_size=32, batch=batch, parts=parts, augment=AugmentSettings(mosaic=mosaic, zoom=(1, 1))
    )
    reader = ImageReader(Hardware.choose("cpu"), None)
    loaded = DataLoader({"labeled": samples}, 0, 8, settings, reader).micro_batches(0)
    return [replace(part["labeled"], weak=reader.to_floats(part["labeled"].weak)) for part in loaded]


def mixed(samples, batch, parts, *chances):
    """The pixels, and each image's classes."""
    pixels, classes = [], []
    for views in parts_of(samples, batch, parts):
        views = views.with_partners(partners_for(*chances))
        images, targets = mix_views(views, views.weak, views.targets, *chances)
        pixels.append(images.pixels)
        classes += [sorted(labels[labels >= 0].tolist()) for labels in targets.boxes.labels]
    return torch.cat(pixels), classes


@pytest.mark.parametrize(("batch", "parts"), [(8, 8), (8, 3), (4, 2), (2, 2)])
@pytest.mark.parametrize("chances", [(0.5, 0.5), (0, 0.5)])
def test_a_batch_is_mixed_alike_in_any_number_of_parts(batch, parts, chances):
    (whole, classes), (joined, joined_classes) = (mixed(SAMPLES, batch, own, *chances) for own in (1, parts))
    assert torch.equal(whole, joined) and classes == joined_classes


@pytest.mark.parametrize(("batch", "shown"), [(1, 1), (2, 2), (4, 4), (8, 5)])
def test_no_image_is_mixed_with_itself(batch, shown):
    _, classes = mixed(SAMPLES, batch, batch, 1, 1)
    assert all(len(own) == len(set(own)) == shown for own in classes)


@pytest.mark.parametrize(("kind", "is_mosaic"), [(Kind.BOXED, True), (Kind.UNLABELED, False)])
def test_a_teacher_never_sees_a_mosaic(kind, is_mosaic):
    (views,) = parts_of([replace(sample, kind=kind) for sample in SAMPLES], 8, mosaic=1)
    assert (views.targets.boxes.present.sum() > 8) == is_mosaic
