import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as reference
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewbox.batches import Images, pack_features, to_floats
from fewbox.data.dataset import Kind, Sample
from fewbox.data.photometric import blur, distort, jitter
from fewbox.data.stores import Encoder, FeatureStore, ImageStore
from fewbox.data.streams import Stream
from fewbox.stored import to_settings

WILD = {"scale": (0.5, 1.5), "zoom": (0.6, 1.8), "stretch": 0.5, "upside_down": 0.5, "mosaic": 0.5}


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


def stream(samples, seed=0, store=ImageStore, **augment):
    settings = to_settings({"image_size": 128, "seed": seed, "augment": WILD | augment}, "test")
    return Stream(samples, 4, (0, 0), 2, settings, store(settings, None))


def inside_boxes(boxes, shape, margin, cell=1):
    y, x = torch.meshgrid(*((torch.arange(side) + 0.5) * cell for side in shape), indexing="ij")
    left, top, right, bottom = (boxes.boxes[boxes.present] + margin * torch.tensor([-1, -1, 1, 1])).T[
        ..., None, None
    ]
    return ((x > left) & (x < right) & (y > top) & (y < bottom)).any(0)


@given(st.integers(0, 1000))
def test_boxes_follow_their_pixels(samples, step):
    views = stream(samples).views(step)
    for row, image in enumerate(views.weak.pixels):
        white = image[0] > 200
        assert white[inside_boxes(views.targets.boxes[row], white.shape, -2)].all()
        assert not white[~inside_boxes(views.targets.boxes[row], white.shape, 2)].any()


@given(st.integers(0, 1000))
def test_boxes_follow_cached_features(samples, step):
    def encode(pixels):
        means = torch.nn.functional.avg_pool2d(torch.tensor(pixels[None, ..., 0]) / 255, 4, ceil_mode=True)
        return pack_features(means.permute(1, 2, 0)).numpy()

    views = stream(
        samples, store=lambda *given: FeatureStore(*given, Encoder(encode, 4, 1)), cached_poses=8
    ).views(step)
    for row, image in enumerate(to_floats(views.weak).pixels):
        white = image[0] > 0.8
        assert white[inside_boxes(views.targets.boxes[row], white.shape, -4, 4)].all()
        assert not white[~inside_boxes(views.targets.boxes[row], white.shape, 2, 4)].any()


def test_a_batch_depends_only_on_the_seed_and_the_step(samples):
    used = stream(samples)
    for step in range(20):
        used.views(step)
    batch, part = used.views(7), stream(samples).views(7, range(2, 4))
    assert torch.equal(batch.weak.pixels[2:], part.weak.pixels)
    assert batch.seeds[2:] == part.seeds
    assert batch.seeds != stream(samples, seed=1).views(7).seeds


def test_only_labeled_images_teach_background(samples):
    assert stream(samples).views(0).targets.negatives.all()
    assert not stream([sample.path for sample in samples]).views(0).targets.negatives.any()


def test_an_unreadable_image_is_named_and_teaches_nothing(tmp_path, caplog):
    broken = stream([Sample(str(tmp_path / "gone.png"), Kind.EMPTY, 10, 10)])
    views = broken.views(0)
    assert not views.readable.any()
    assert not views.targets.negatives.any()
    assert broken.store.unreadable == {str(tmp_path / "gone.png")}


def test_packed_features_are_within_a_percent_of_the_largest():
    features = torch.randn(1, 5, 5, 64) * torch.logspace(-2, 2, 5)[:, None]
    unpacked = to_floats(Images(pack_features(features).permute(0, 3, 1, 2), torch.ones(1, 2))).pixels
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
    sizes = [Stream([], 1, (0, 0), 1, settings, None).longest(step) for step in range(7)]
    assert sorted(sizes) == [256, 320, 384, 448, 512, 576, 640]
