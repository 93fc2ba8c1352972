from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as reference
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewbox.config.parsing import to_settings
from fewbox.core.batches import Images
from fewbox.core.geometry import area
from fewbox.core.hardware import Hardware
from fewbox.datasets.dataset import Kind, Sample
from fewbox.loading.feature_cache import FeatureCache, pack
from fewbox.loading.loader import DataLoader
from fewbox.loading.reader import ImageReader
from fewbox.loading.views import blur, distort, jitter

WILD = {"scale": (0.5, 1.5), "zoom": (0.6, 1.8), "stretch": 0.5, "upside_down": 0.5, "mosaic": 0.5}
WILD |= {"transpose": 0.5}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Black images of several shapes, each with one white box off its centre."""
    folder, made = tmp_path_factory.mktemp("white"), []
    for width, height in [(160, 120), (90, 200), (100, 100), (400, 100)]:
        box, image = (width // 10, height // 5, width // 2, height * 3 // 5), Image.new("L", (width, height))
        image.paste(255, box)
        image.save(path := str(folder / f"{width}.png"))
        no = np.zeros(1, bool)
        made.append(Sample(path, Kind.BOXED, width, height, np.array([box], float), np.array([1]), no, no))
    return made


class MeanPooling(torch.nn.Module):
    """A backbone whose one feature is the brightness of each square."""

    strides, channels, body = [16], [1], torch.nn.Identity()

    def extract(self, pixels):
        return [torch.nn.functional.avg_pool2d(pixels[:, :1], 16)]


def loader(samples, seed=0, size=128, **augment):
    settings = to_settings({"image_size": size, "batch": 4, "seed": seed, "augment": WILD | augment}, "test")
    reader = ImageReader(Hardware.choose("cpu", "fp32"), None)
    reader = FeatureCache(reader, MeanPooling(), settings) if settings.augment.cached_poses else reader
    return DataLoader({"labeled": samples}, 0, 2, settings, reader)


def views_of(loader, step=0, slots=range(4)):
    return loader.views("labeled", step, slots)


def inside_boxes(boxes, shape, margin, cell=1):
    y, x = torch.meshgrid(*((torch.arange(side) + 0.5) * cell for side in shape), indexing="ij")
    left, top, right, bottom = (boxes.boxes[boxes.present] + margin * torch.tensor([-1, -1, 1, 1])).T[
        ..., None, None
    ]
    return ((x > left) & (x < right) & (y > top) & (y < bottom)).any(0)


def assert_boxes_are_white(views, blur=2):
    for row, image in enumerate(views.weak.pixels):
        white = image[0] > 200
        assert white[inside_boxes(views.targets.boxes[row], white.shape, -blur)].all()
        assert not white[~inside_boxes(views.targets.boxes[row], white.shape, 2)].any()


@given(st.integers(0, 1000))
def test_boxes_follow_their_pixels(samples, step):
    views = views_of(loader(samples), step)
    assert_boxes_are_white(views)


@given(st.integers(0, 1000))
def test_boxes_follow_cached_features(samples, step):
    cached = loader(samples, size=512, cached_poses=8)
    views = views_of(cached, step)
    for row, image in enumerate(cached.reader.to_floats(views.weak).pixels):
        white = image[0] > 0.8
        assert white[inside_boxes(views.targets.boxes[row], white.shape, -16, 16)].all()
        assert not white[~inside_boxes(views.targets.boxes[row], white.shape, 8, 16)].any()


@given(st.integers(0, 1000))
def test_boxes_follow_their_pixels_in_a_window_of_a_window(samples, step):
    random, crops = np.random.default_rng(step), []
    for sample in samples:
        for _ in range(2):
            corner = random.integers((sample.width // 4, sample.height // 4))
            sample = sample.crop(np.r_[corner, corner + np.array([sample.width, sample.height]) * 3 // 4])
        crops.append(sample)
    views = views_of(loader(crops, size=64), step)
    assert_boxes_are_white(views)


@given(st.integers(0, 1000))
def test_boxes_follow_their_pixels_into_crops(samples, step):
    views = views_of(loader(samples, size=256, crop=64), step)
    assert max(views.weak.pixels.shape[2:]) <= 64
    assert_boxes_are_white(views, blur=5)


def test_three_crops_in_four_hold_a_whole_object_however_small(samples):
    speck = replace(samples[2], boxes=np.array([[20.0, 30, 21, 31]]))
    crops = loader([speck], size=1024, crop=32, mosaic=0, scale=(1, 1), zoom=(1, 1), stretch=0)
    boxes = [views_of(crops, step).targets.boxes for step in range(50)]
    whole = torch.cat([each.is_target & (area(each.boxes) > 95) for each in boxes])
    assert whole.float().mean().item() == pytest.approx(0.75, abs=0.08)


def test_a_crop_ignores_a_box_of_which_little_is_left(samples):
    whole = samples[0]  # its box is (16, 24, 80, 72)
    assert [whole.crop(np.array([left, 0, 160, 120])).ignored.tolist() for left in (40, 70, 80)] == [
        [False],
        [True],
        [],
    ]
    assert whole.crop(np.array([40, 30, 160, 120])).boxes.tolist() == [[0, 0, 40, 42]]


def test_a_batch_depends_only_on_the_seed_and_the_step(samples):
    used = loader(samples)
    for step in range(20):
        views_of(used, step)
    batch, part = views_of(used, 7), views_of(loader(samples), 7, range(2, 4))
    assert torch.equal(batch.weak.pixels[2:], part.weak.pixels)
    assert batch.seeds[2:] == part.seeds
    assert batch.seeds != views_of(loader(samples, seed=1), 7).seeds


def test_only_labeled_images_teach_background(samples):
    assert views_of(loader(samples)).targets.negatives.all()
    assert not views_of(loader([sample.path for sample in samples])).targets.negatives.any()


def test_an_unreadable_image_is_named_and_teaches_nothing(tmp_path, caplog):
    broken = loader([Sample(str(tmp_path / "gone.png"), Kind.EMPTY, 10, 10)])
    views = views_of(broken)
    assert not views.readable.any()
    assert not views.targets.negatives.any()
    assert broken.reader.unreadable == {str(tmp_path / "gone.png")}


def test_packed_features_are_within_a_percent_of_the_largest():
    features = torch.randn(1, 5, 5, 64) * torch.logspace(-2, 2, 5)[:, None]
    unpacked = (
        loader([], cached_poses=1)
        .reader.to_floats(Images(pack(features).permute(0, 3, 1, 2), torch.ones(1, 2)))
        .pixels
    )
    assert (
        (unpacked.permute(0, 2, 3, 1) - features).abs() <= 0.005 * features.abs().amax(-1, keepdim=True)
    ).all()


def test_colour_and_blur_equal_torchvisions():
    image = 0.3 + 0.3 * torch.rand(3, 20, 30, generator=torch.Generator().manual_seed(0))
    expected = reference.adjust_saturation(
        reference.adjust_contrast(reference.adjust_brightness(image, 1.2), 0.7), 1.3
    )
    torch.testing.assert_close(jitter(image, 1.2, 0.7, 1.3, 0), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        jitter(image, 1, 1, 1, 1 / 3), reference.adjust_hue(image, 1 / 3), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(
        blur(image, 1.2)[:, 3:-3, 3:-3], reference.gaussian_blur(image, 7, 1.2)[:, 3:-3, 3:-3]
    )


def test_the_three_erasings_happen_as_often_as_published():
    untouched = 0
    for seed in range(400):
        distort(image := torch.zeros(3, 32, 32), seed, color=0, erase=1)
        untouched += not image.any()
    assert untouched / 400 == pytest.approx(0.3 * 0.5 * 0.7, abs=0.04)


def test_scale_jitter_is_centred_on_the_image_size():
    settings = to_settings({"image_size": 448, "augment": {"scale": (0.5, 1.5)}}, "test")
    sizes = [DataLoader({}, 0, 1, settings, None).longest(step) for step in range(7)]
    assert sorted(sizes) == [256, 320, 384, 448, 512, 576, 640]
