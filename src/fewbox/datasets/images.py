"""Listing images, and reading them as they look: upright and in 8-bit RGB."""

import errno
import logging
import math
import os
import re
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from fewbox.core.errors import InputError
from fewbox.datasets import video
from fewbox.datasets.conventions import masks_among
from fewbox.datasets.dataset import Problem
from fewbox.datasets.files import UNREAD_IMAGE, is_image, is_unread_image, read_lines
from fewbox.datasets.folders import walk
from fewbox.datasets.moved import follower

log = logging.getLogger(__name__)

ValueRange = tuple[float, float]  # the values of black and of white, in images of over 8 bits

MAX_PIXELS = 120_000_000
RANGE_SAMPLE = 64  # images
NO_DATA = (-9999, -32768)  # what GeoTIFFs hold outside the surveyed area, besides the lowest float
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


class UnreadableImage(InputError):
    """An image that is corrupt, gone or over the pixel limit."""


class Header(NamedTuple):
    width: int  # upright
    height: int
    orientation: int  # EXIF's: 1 is stored upright, 5 to 8 are stored on their side


def list_images(sources: Sequence[str | Path], *, stride: int = 10) -> list[str]:
    """The absolute paths of the images in files, folders, text files of paths and videos.

    Every `stride`-th frame of a video counts as an image. No image is opened.
    """
    if stride < 1:
        raise InputError(f"The frame stride is {stride}. It must be 1 or more.")
    found: list[str] = []
    for source in map(os.path.abspath, sources):
        frame = video.split_frame(source)
        if not os.path.exists(frame[0] if frame else source):
            raise InputError(f"{source} does not exist, or is a broken link. Check the path.")
        if source.lower().endswith(".txt"):
            for path in _listed(source):
                found += [path] if is_image(path) else _expand(path, stride) or [path]
        elif images := _expand(source, stride):
            found += images
        else:
            raise InputError(f"{source} holds no images. Give an image, a folder, a .txt list or a video.")
    return sorted(set(found), key=_frames_in_order)


def _frames_in_order(path: str) -> str:
    frame = video.FRAME_MARK in path and video.split_frame(path)
    return f"{frame[0]}#{frame[1]:012}" if frame else path


def _listed(file: str) -> list[str]:
    """The paths in a text file. Relative ones start at its folder, or else at the working directory."""
    lines = [line.strip('"') for line in read_lines(file)]
    if any("\0" in line for line in lines):
        raise InputError(f"{file} is not a list of paths. Save it as UTF-8 text, one path to a line.")
    base = os.path.dirname(file)
    follow = follower(base)
    lines = [follow(line) if os.path.isabs(line) else line.replace("\\", "/") for line in lines]
    probes = [line.partition(video.FRAME_MARK)[0] for line in lines[:100]]
    for start in (base, os.getcwd()):
        if not lines or any(os.path.exists(os.path.join(start, probe)) for probe in probes):
            return [os.path.normpath(os.path.join(start, line)) for line in lines]
    raise InputError(f"{file} lists images that do not exist, such as {lines[0][:200]}. Correct its paths.")


def _expand(path: str, stride: int) -> list[str]:
    if video.split_frame(path):
        return [path]
    if not os.path.isdir(path):
        if is_unread_image(path):
            raise InputError(f"{path} is {UNREAD_IMAGE}")
        if not video.is_video(path):
            return [path] if is_image(path) else []
        with _reading(path):
            return video.list_frames(path, stride)
    files = list(walk(path))
    for problem in unread_images(files):
        log.warning("%s: %s", problem.file, problem.message)
    images = set(filter(is_image, files))
    if masks := masks_among(images):
        message = "Passing over %d mask(s) or preview(s), such as %s. To use them, give their own path."
        log.warning(message, len(masks), min(masks))
    found = list(images - masks)
    for file in filter(video.is_video, files):
        try:
            found += _expand(file, stride)
        except UnreadableImage:
            found.append(f"{file}{video.FRAME_MARK}0")  # named when it is read, like a corrupt image
        except InputError as error:
            log.warning("Passing over %s. %s", file, error)
    return found


def unread_images(files: Iterable[str]) -> list[Problem]:
    """One problem that counts the files which look like images and are not read, if there are any."""
    unread = list(filter(is_unread_image, files))
    message = f"{len(unread)} image(s), such as this, are {UNREAD_IMAGE}"
    return [Problem(min(unread), message)] if unread else []


@contextmanager
def _reading(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        limit = MAX_PIXELS // 10**6
        raise UnreadableImage(
            f"{path} is over the limit of {limit} megapixels. Cut it into tiles."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error) as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):  # no fault of the image
            raise
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it is not an image" if unknown else getattr(error, "strerror", None) or error
        raise UnreadableImage(f"Cannot read {path}: {cause}. Replace or remove it.") from error


def _open(path: str | Path) -> Image.Image:
    if frame := video.split_frame(str(path)):
        return video.read_frame(*frame)
    try:
        image = Image.open(path, formats=PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        import pi_heif  # slow to import, and rarely needed

        if not pi_heif.is_supported(path):
            raise
        image = pi_heif.HeifImageFile(path)
    image.filename = ""  # or Pillow maps the file, and before 13.1 then garbles a TIFF on its side
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info and image.format != "TIFF":
        return 1  # asking a PNG for tags that it lacks would decode it
    with suppress(SyntaxError, ValueError, struct.error):  # broken tags do not spoil the pixels
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in TO_UPRIGHT else 1
    return 1


def read_header(path: str | Path) -> Header:
    with _reading(path), _open(path) as image:
        orientation = _orientation(image)
        on_its_side = orientation > 4 and image.format != "TIFF"  # Pillow turns a TIFF by itself
        return Header(*(image.size[::-1] if on_its_side else image.size), orientation)


def image_size(path: str | Path) -> tuple[int, int]:
    """The upright (width, height), from the header alone."""
    return read_header(path)[:2]


def load_image(
    path: str | Path, *, longest: int | None = None, value_range: ValueRange | None = None
) -> Image.Image:
    """The upright RGB image. With `longest`, a JPEG may come smaller, but with no shorter a longest side."""
    with _reading(path), _open(path) as image:
        if longest and (scale := longest / max(image.size)) <= 0.5:
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        if (pixels := _rgb_16_bit(image, path)) is not None:
            deep = Image.fromarray(_to_8_bits(pixels, value_range))
            deep.info = {} if image.format == "TIFF" else image.info
            return as_rgb(deep)
        return as_rgb(image, value_range)


def _rgb_16_bit(image: Image.Image, path: str | Path) -> np.ndarray | None:
    """(H, W, 3) for a file with 16 bits a colour, else None.

    Pillow keeps the high bytes alone, which leaves 12-bit data black. Told the other byte order, it gives
    the low ones.
    """
    args = image.tile[0].args if isinstance(image, PngImageFile | TiffImageFile) and image.tile else ""
    if not re.fullmatch("RGBA?;16[BLN]", mode := str(args[0] if isinstance(args, tuple) else args)):
        return None
    other = mode[:-1] + ("L" if mode.endswith("B") else "B")
    with Image.open(path) as low:
        low.tile = [
            each._replace(args=(other, *each.args[1:]) if isinstance(each.args, tuple) else other)
            for each in low.tile
        ]
        low.load()
        image.load()
        return (np.asarray(image, np.uint16) << 8 | np.asarray(low))[..., :3]


def as_rgb(image: Image.Image | np.ndarray, value_range: ValueRange | None = None) -> Image.Image:
    """Any image, or an (H, W) or (H, W, 1 to 4) array, as upright 8-bit RGB.

    Deeper values are scaled from `value_range`; without one, from the image's own range.
    """
    if isinstance(image, np.ndarray):
        if not image.size or not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] <= 4)):
            raise InputError(f"An image array must be (height, width, 3) in RGB, not {image.shape}.")
        pixels = image[..., 0] if image.shape[2:] == (1,) else image
        if pixels.dtype != np.uint8:
            if not value_range and 0 <= pixels.min() <= pixels.max() <= 255:  # a photo in a wider type
                value_range = 0, _full_scale(pixels.max(), pixels.dtype.kind in "fb")
            pixels = _to_8_bits(pixels, value_range)
        image = Image.fromarray(pixels)
    turn = None if image.format == "TIFF" else TO_UPRIGHT.get(_orientation(image))
    image.load()
    if image.mode in HIGH_DEPTH_MODES:
        image = Image.fromarray(_to_8_bits(np.asarray(image), value_range))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info.pop("exif", None)  # or it would be turned again
    return image


def _to_8_bits(pixels: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    black, white = value_range or _range_of([_extremes(pixels)])
    values = np.nan_to_num(pixels.astype(np.float32), nan=black).clip(black, white)
    return ((values - black) * (255 / (white - black))).round().astype(np.uint8)


def _extremes(pixels: np.ndarray) -> tuple[float, float, bool]:
    """The lowest and the highest value that a block of 2×2 pixels reaches, and whether they are floats.

    So a hot or dead pixel or column has no say, while an object of a few pixels has, unlike in a percentile.
    """
    values = pixels.astype(np.float32)
    values[~(abs(values) < 1e30) | np.isin(values, NO_DATA)] = np.nan
    ends = []
    for within, across in ((np.maximum, np.fmin), (np.minimum, np.fmax)):
        blocks = within(values[1:], values[:-1]) if values.shape[0] > 1 else values
        blocks = within(blocks[:, 1:], blocks[:, :-1]) if values.shape[1] > 1 else blocks
        ends.append(float(across.reduce(blocks, axis=None)))
    return min(ends), max(ends), pixels.dtype.kind == "f"


def _full_scale(top: float, is_float: bool) -> int:
    """1 for fractions, else the top of the fewest whole bits that hold `top`, such as 4095 for 12 bits."""
    return 1 if is_float and top <= 1 else 2 ** max(8, int(top).bit_length()) - 1


def _range_of(extremes: list[tuple[float, float, bool]]) -> ValueRange:
    """The full scale if the images use half of it, so that photos look as they are; else what they use."""
    known = [each for each in extremes if not math.isnan(each[0])]
    lows, highs, floats = np.array(known or [(0, 0, False)]).T
    spared = len(lows) // 20  # one image in twenty may be a blank or a flash
    black, white = float(np.sort(lows)[spared]), float(np.sort(highs)[-1 - spared])
    full = _full_scale(white, floats.all())
    if black >= 0 and not 0 < white - black < full / 2:
        return 0, full
    return black, white if white > black else 0


def find_value_range(paths: Sequence[str]) -> ValueRange | None:
    """Black and white in a data set's deep images, from an even sample. None if they have 8 bits."""
    extremes = []
    for path in paths[:: max(1, math.ceil(len(paths) / RANGE_SAMPLE))]:
        if not video.split_frame(path):
            with suppress(UnreadableImage), _reading(path), _open(path) as image:
                pixels = np.asarray(image) if image.mode in HIGH_DEPTH_MODES else _rgb_16_bit(image, path)
                extremes += [] if pixels is None else [_extremes(pixels)]
    return _range_of(extremes) if extremes else None
