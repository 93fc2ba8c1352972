import math

import pytest
import torch

from fewbox.core.batches import PADDING_GREY, BoxBatch, Images, Targets
from fewbox.core.geometry import iou
from fewbox.loading.mixing import Warp

BOX = torch.tensor([20.0, 14, 40, 30])


def scene(count):
    """Grey images of 60 × 44 on a canvas of 64 × 48, with one white box."""
    pixels = torch.full((count, 3, 48, 64), PADDING_GREY)
    pixels[..., 14:30, 20:40] = 1
    boxes = BoxBatch.of(BOX.repeat(count, 1, 1), torch.zeros(count, 1, dtype=torch.long))
    return Images(pixels, torch.tensor([[60.0, 44]] * count)), Targets(boxes, boxes.is_target)


def whole_image(amounts):
    return Warp(torch.tensor([amounts]), torch.tensor([[0.0, 0, 60, 44]]), torch.tensor([True]))


@pytest.mark.parametrize(
    ("amounts", "moved"),
    [
        ((0.1, 0, 0, 0, 0), (26, 14, 46, 30)),
        ((0, 0, math.pi / 2, 0, 0), (22, 12, 38, 32)),
        ((0, 0, 0, math.pi / 4, 0), (12, 14, 48, 30)),
    ],
)
def test_a_shift_a_rotation_and_a_shear_of_a_box(amounts, moved):
    assert whole_image(amounts).boxes(BOX[None, None]).flatten().tolist() == pytest.approx(moved)


def test_boxes_follow_their_pixels():
    torch.manual_seed(0)
    images, targets = scene(30)
    warp = Warp.random(images, targets)
    moved = warp.targets(targets, images.sizes).boxes.boxes[:, 0]
    for pixels, box in zip(warp.images(images).pixels, moved, strict=True):
        white = (pixels[0] > 0.65).nonzero().flip(1)
        assert iou(torch.cat([white.amin(0), white.amax(0) + 1]), box) > 0.84
    assert warp.amounts.any(0).all() and iou(moved, BOX).min() < 0.7


def test_a_change_within_a_box_leaves_the_box_and_the_rest_of_the_image():
    torch.manual_seed(0)
    images, targets = scene(8)
    warp = Warp.random(images, targets, within_box=1)
    changed = (warp.images(images).pixels - images.pixels).abs() > 1e-3
    assert 0 < changed.sum() == changed[..., 14:30, 20:40].sum()
    assert torch.equal(warp.targets(targets, images.sizes).boxes.boxes, targets.boxes.boxes)


def test_a_box_that_is_pushed_out_of_the_image_is_ignored():
    images, targets = scene(1)
    moved = whole_image((0.6, 0, 0, 0, 0)).targets(targets, images.sizes).boxes
    assert moved.boxes.flatten().tolist() == pytest.approx([56, 14, 60, 30]) and moved.ignored.all()
