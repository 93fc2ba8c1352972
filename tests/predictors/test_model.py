import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from predictors.colours import assert_boxes, scene

import fewbox
from fewbox.datasets.tiling import Tiling
from fewbox.predictors import tiles
from fewbox.predictors.model import CHUNK

RED, GREEN, BLUE = (20, 30, 80, 90), (100, 10, 180, 50), (120, 70, 160, 110)


def test_a_path_an_image_and_an_array_give_boxes_in_the_original_pixels(colours):
    image, model = scene((192, 120), red=RED, green=GREEN, blue=BLUE), fewbox.load(colours)
    image.save("a.png")
    for picture in ("a.png", image, np.asarray(image)):
        assert_boxes(model.predict(picture), red=RED, green=GREEN)
    assert_boxes(model.predict(image, 0.3), red=RED, green=GREEN, blue=BLUE)
    assert model.predict([]) == []
    with pytest.raises(fewbox.InputError, match="not a Tensor"):
        model.predict(torch.zeros(3, 8, 8))


def test_a_large_jpeg_on_its_side_gives_upright_boxes(colours):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    box = (240, 480, 720, 1200)
    scene((1536, 2304), red=box).transpose(Image.Transpose.ROTATE_90).save("a.jpg", exif=exif)
    assert_boxes(fewbox.load(colours).predict("a.jpg"), red=box)


def test_results_keep_their_order_across_shapes_and_chunks(colours):
    boxes = [(2 + n % 20, 4, 28, 6 + n % 19) for n in range(2 * CHUNK + 3)]
    images = [scene([(96, 30), (40, 96), (96, 96)][n % 3], red=box) for n, box in enumerate(boxes)]
    for found, box in zip(fewbox.load(colours).predict(images), boxes, strict=True):
        assert_boxes(found, 0.01, red=box)


def test_each_frame_of_a_generator_is_answered_before_the_next_is_taken(colours):
    taken = []
    frames = (taken.append(number) or scene((16, 16)) for number in range(3))
    assert [(found.frame, len(taken)) for found in fewbox.load(colours).stream(frames)] == [
        (0, 1),
        (1, 2),
        (2, 3),
    ]


def test_a_list_is_answered_batch_by_batch(colours):
    model, batches = fewbox.load(colours, device="cpu"), []
    model.folded.register_forward_hook(lambda *_: batches.append(1))
    next(model.stream([scene((96, 96)), scene((96, 30)), scene((30, 96))]))
    assert len(batches) == 1


@pytest.mark.parametrize("size", [(16, 16), (4000, 20), (1, 500)])
def test_odd_sizes(untrained, size):
    found = fewbox.load(untrained()).predict(scene(size), 0)
    assert len(found) and (found.boxes >= 0).all() and (found.boxes <= np.tile(size, 2) + 1e-3).all()


def test_a_threshold_only_filters(untrained, shapes):
    model = fewbox.load(untrained(), precision="fp32")
    every = model.predict(shapes / "0000.jpg", 0)
    best = model.predict(shapes / "0000.jpg", float(every.scores[4:6].mean()))
    np.testing.assert_allclose(best.boxes, every.boxes[:5], atol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_folded_copy_changes_neither_results_nor_the_file(untrained, shapes, precision):
    path = untrained(backbone="test_resnet")
    model = fewbox.load(path, device="cpu", precision=precision)
    model.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()
    fast = model.predict(shapes / "0000.jpg", 0)
    model.folded = None
    assert len(fast)
    np.testing.assert_array_equal(model.predict(shapes / "0000.jpg", 0).boxes, fast.boxes)


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(32, 800))
def test_each_point_of_an_image_is_in_the_middle_of_a_tile(width, height, side):
    windows = Tiling(side, side // 2).cover((width, height))
    assert (windows[:, 2:] - windows[:, :2] == (min(side, width), min(side, height))).all()
    assert (windows >= 0).all() and (windows[:, 2:] <= (width, height)).all()
    middles = tiles.middles(windows, side // 2)
    for point in [(0, 0), (width, height), *np.random.default_rng(0).random((50, 2)) * (width, height)]:
        assert ((middles[:, :2] <= point) & (middles[:, 2:] >= point)).all(1).any()


@pytest.mark.parametrize("left", range(0, 420, 38))
def test_tiles_find_an_object_once_and_whole_wherever_it_lies(colours, left):
    red, green = (left, 150, left + 80, 230), (480, left // 2, 490, left // 2 + 10)
    found = fewbox.load(colours).predict(scene((500, 300), red=red, green=green), tile=True)
    assert_boxes(found, 2, red=red, green=green)


def test_tiles_show_what_is_too_small_in_the_whole_image(colours):
    speck, model = (700, 300, 708, 308), fewbox.load(colours)
    image = scene((1500, 400), red=speck)
    assert_boxes(model.predict(image))
    assert_boxes(model.predict(image, tile=True), 2, red=speck)
    assert_boxes(model.predict(scene((1500, 100)), tile=300))
    assert_boxes(model.predict(scene((192, 120), red=RED), tile=True), red=RED)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_loads_where_the_caller_has_turned_gradients_off(untrained, mode):
    image, path = scene((96, 96), red=RED), untrained()
    with mode():
        found = fewbox.load(path).predict(image, 0)
    assert len(found) and np.array_equal(found.boxes, fewbox.load(path).predict(image, 0).boxes)
