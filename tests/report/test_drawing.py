import numpy as np
import pytest
from evaluation.scenes import detections
from PIL import Image, ImageFont

from fewbox.core.drawing import class_colour, draw

GREY = (90, 90, 90)


@pytest.mark.parametrize(("size", "zoom"), [((16, 16), 32), ((64, 48), 8), ((800, 600), 1), ((4000, 200), 1)])
def test_the_box_lies_where_it_was_found_and_the_image_is_untouched(size, zoom):
    image = Image.new("RGB", size, GREY)
    box = np.array([0.25, 0.25, 0.75, 0.75]) * np.tile(size, 2)
    drawn = draw(image, detections([box], [0.9], [1]))
    _, _, right, bottom = (box * zoom).astype(int).tolist()
    assert drawn.size == (size[0] * zoom, size[1] * zoom)
    assert drawn.getpixel((right, bottom)) == class_colour(1)
    assert drawn.getpixel((right + 20, bottom + 20)) == drawn.getpixel((right - 30, bottom - 30)) == GREY
    assert image.getcolors() == [(size[0] * size[1], GREY)]


@pytest.mark.parametrize("side", [64, 1000, 3000])
def test_a_caption_keeps_its_share_of_the_image(side):
    drawn = draw(Image.new("RGB", (side, side), GREY), detections([np.array([1, 2, 3, 3]) * side / 4], [0.9]))
    above_box = (np.array(drawn)[: drawn.height // 2] == class_colour(0)).all(2).any(1).sum()
    assert 0.02 < above_box / drawn.height < 0.04


def test_boxes_that_are_flat_or_past_the_edge_are_drawn():
    found = detections([[-50, -50, 900, 900], [300, 300, 300, 300]], [0.9, 0.8])
    assert draw(Image.new("L", (600, 600)), found).getpixel((599, 300)) == class_colour(0)


def test_a_crowd_of_captions_leaves_the_image_visible():
    corners = np.random.default_rng(0).uniform(0, 600, (400, 2))
    drawn = draw(Image.new("RGB", (640, 640), GREY), detections(np.c_[corners, corners + 8], [0.5] * 400))
    assert (np.array(drawn) == GREY).all(2).mean() > 0.8


@pytest.mark.parametrize(
    ("font", "names"), [("DejaVuSans.ttf", ("ж", "щ")), ("NotoSansCJK-Regular.ttc", ("傷", "痕"))]
)
def test_other_scripts_are_letters_and_not_empty_squares(font, names):
    try:
        ImageFont.truetype(font)
    except OSError:
        pytest.skip(f"{font} is not installed")
    image = Image.new("RGB", (600, 600))
    first, second = (draw(image, detections([[99, 99, 300, 300]], [0.5], classes=(name,))) for name in names)
    assert first.tobytes() != second.tobytes()
