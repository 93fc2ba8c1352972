"""Boxes drawn on images."""

import colorsys
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fewbox.core.boxes import Detections, area, intersection

SMALLEST_DRAWING = 512  # px on the longest side: below this there is no room for text
CAPTION_SHARE = 0.08  # of the longest side squared: more captions would hide the image

# Pillow looks for these among the system's fonts. Those for Linux come first, then macOS, then Windows.
FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("DroidSansFallbackFull.ttf", "NotoSansDevanagari-Regular.ttf", "NotoSansThai-Regular.ttf"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),
    *("segoeui.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)

Colour = tuple[int, int, int]


def class_colour(label: int) -> Colour:
    """A bright colour. Hues step by the golden angle, so that neighbouring classes differ most."""
    hue = (0.14 + 0.382 * label) % 1
    red, green, blue = colorsys.hls_to_rgb(hue, 0.76 if 0.58 < hue < 0.8 else 0.65, 1.0)  # blues look darker
    return round(255 * red), round(255 * green), round(255 * blue)


def draw(
    image: Image.Image,
    found: Detections,
    colours: list[Colour] | None = None,
    text_share: float = 0.02,
    least_side: int = SMALLEST_DRAWING,
) -> Image.Image:
    """A copy of the image with each box, its track, its class and its score unless that is NaN.

    An image whose longest side is under `least_side` is enlarged.
    `text_share` is the text's height over the longest side. The first boxes get their captions first.
    """
    colours = colours or list(map(class_colour, found.labels))
    zoom = -(-least_side // max(image.size))
    canvas = image.convert("RGB").resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC)
    boxes = (found.boxes * zoom).round().clip(0, np.tile(canvas.size, 2) - 1)
    pen, side = ImageDraw.Draw(canvas), max(canvas.size)
    thinning = 1 if len(boxes) <= 30 else 0.6  # a crowded scene gets finer lines and text
    text_size = max(11, round(side * thinning * text_share))
    line = round(text_size / 5)
    for box, colour in zip(boxes[::-1], colours[::-1], strict=True):
        rim = max(1, line // 4)  # dark, so that the line shows on a background of its own colour
        pen.rectangle((box + rim * np.array([-1, -1, 1, 1])).tolist(), outline="black", width=rim)
        pen.rectangle(box.tolist(), outline=colour, width=line)
    taken = np.zeros((0, 4))
    for box, row, colour in zip(boxes, found.rows(), colours, strict=True):
        if area(taken).sum() > CAPTION_SHARE * side**2:
            break
        name, score, track = row["class"], row["score"], row["track"]
        text = ("" if track is None else f"#{track} ") + " ".join(name.split())
        text += "" if np.isnan(score) else f" {score:.2f}"
        font = _font(_font_file(name), text_size)
        size = np.array([font.getlength(text) + 0.5 * text_size, 1.3 * text_size])
        place = _free_place(box, size, canvas.size, taken) if text else None
        if place is not None:
            taken = np.vstack([taken, place])
            pen.rectangle(place.tolist(), fill=colour)
            pen.text((place[0] + 0.25 * text_size, place[1] + text_size), text, "black", font, anchor="ls")
    return canvas


def _free_place(
    box: np.ndarray, size: np.ndarray, canvas: tuple[int, int], taken: np.ndarray
) -> np.ndarray | None:
    """Where a caption fits at the top or bottom edge of its box, on the canvas and over no other caption."""
    left, top, _, bottom = box
    corners = np.array([(left, y) for y in (top - size[1], top, bottom - size[1], bottom)])
    corners = np.minimum(corners, canvas - size).clip(min=0)
    places = np.c_[corners, corners + size]
    return next(iter(places[~intersection(places[:, None], taken).any(1)]), None)


@lru_cache(maxsize=1024)
def _font_file(text: str) -> str:
    """The first font that has all of the text's letters, or else most of them. "" is Pillow's own."""
    letters = {letter for letter in text if not letter.isascii() and letter.isprintable()}
    return min(_installed_fonts(), key=lambda file: sum(_lacks(file, c) for c in letters)) if letters else ""


def _lacks(file: str, letter: str) -> bool:
    font = _font(file, 16)
    return bytes(font.getmask(letter)) == bytes(font.getmask("\uffff"))  # no font has U+FFFF


@cache
def _installed_fonts() -> list[str]:
    files = [""]
    for name in FONT_FILES:
        with suppress(OSError):
            files.append(str(ImageFont.truetype(name).path))
    return files


@lru_cache(maxsize=64)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
