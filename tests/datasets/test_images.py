import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from datasets.builders import exif, picture, text
from PIL import Image, ImageOps

from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.images import (
    UnreadableImage,
    as_rgb,
    find_value_range,
    image_size,
    list_images,
    load_image,
)
from fewbox.datasets.write import save_frames

# Stored as 64×32, red on the left and blue on the right, with the EXIF orientation 6. pi-heif cannot encode.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAchtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAA"
    "ADRpbG9jAAAAAERAAAIAAQAAAAAB7AABAAAAAAAAAIUAAgAAAAACcQABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAA"
    "AAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABB2lwcnAAAADmaXBjbwAAAHZodmNDAQNwAAAA"
    "kAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbq"
    "5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xh"
    "cAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBpeGkAAAAAAwgICAAAAAlpcm90AwAAABlpcG1hAAAAAAAAAAEA"
    "AQaBAgMFhIYAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAALFtZGF0AAAAgSgBrwngOSMkv//71C///kW7kP4w5HBf/5G1X3+S"
    "Ob//vN11EY1iym1FJ/UZ9X6POcVYjHMdU0Mx6OWUjPFDjACnGVEKyHlSMCQWyho5sAB2+KZ38mtKVrA9vO5rXw1nIi2nGHbLqImT"
    "vdMCK5EKTKUdY+0MLqWdGsJhM97wPhX5BgAAAAZFeGlmAABNTQAqAAAACAABARIAAwAAAAEABgAAAAAAAA=="
)


def png(width, height, depth, colour_type, rows):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_sources_of_every_kind_give_one_sorted_list(tmp_path):
    paths = [
        picture(tmp_path / name) for name in ("a/1.jpg", "a/b/é 2.PNG", "c/1.jpg", "d/1.webp", "e/3.bmp")
    ]
    (tmp_path / "a/linked").symlink_to(tmp_path / "e")
    text(tmp_path / "a/._1.jpg", "junk"), text(tmp_path / "a/Thumbs.db", "junk")
    listing = text(tmp_path / "list.txt", f"\ufeffc\\1.jpg \r\n\r\n{paths[0]}\r\n")
    expected = [*paths[:2], tmp_path / "a/linked/3.bmp", *paths[2:4]]
    assert list_images([paths[3], listing, tmp_path / "a"]) == list(map(str, expected))


@pytest.mark.parametrize("name", ["gone", "bare", "list.txt"])
def test_a_source_without_images_is_refused(tmp_path, name):
    (tmp_path / "bare").mkdir(), text(tmp_path / "list.txt", "nothing.jpg")
    with pytest.raises(InputError, match=name):
        list_images([tmp_path / name])


@pytest.mark.parametrize(
    ("mode", "format", "colour", "expected"),
    [
        ("L", "JPEG", 90, (90, 90, 90)),
        ("P", "GIF", (200, 30, 0), (200, 30, 0)),
        ("RGBA", "PNG", (200, 30, 0, 255), (200, 30, 0)),
        ("RGBA", "PNG", (200, 30, 0, 0), (255, 255, 255)),
        ("CMYK", "JPEG", (0, 255, 255, 0), (255, 0, 0)),
        ("RGB", "WEBP", (200, 30, 0), (200, 30, 0)),
        ("RGB", "AVIF", (200, 30, 0), (200, 30, 0)),
        ("RGB", "JPEG2000", (200, 30, 0), (200, 30, 0)),
        ("1", "BMP", 1, (255, 255, 255)),
    ],
)
def test_an_image_is_read_as_it_looks_whatever_its_suffix(tmp_path, mode, format, colour, expected):
    Image.new(mode, (16, 16), colour).save(tmp_path / "a.jpg", format)
    np.testing.assert_allclose(load_image(tmp_path / "a.jpg").getpixel((8, 8)), expected, atol=3)


@pytest.mark.parametrize("kind", ["png", "tif", "colour"])
def test_deep_images_share_the_range_that_the_data_set_uses(tmp_path, kind):
    paths = []
    for value in (1000, 4000):
        paths.append(str(path := tmp_path / f"{value}.{kind.replace('colour', 'png')}"))
        if kind == "colour":
            path.write_bytes(png(2, 2, 16, 2, [struct.pack(">H", value) * 6] * 2))
        else:
            Image.fromarray(np.full((2, 2), value, np.uint16)).save(path)
    assert find_value_range(paths) == (0, 4095)
    pixels = [load_image(path, value_range=(0, 4095)).getpixel((0, 0)) for path in paths]
    assert pixels == [
        (62,) * 3,
        (249,) * 3,
    ]
    assert as_rgb(np.full((2, 2, 3), 1000, np.uint16), (0, 4095)).getpixel((0, 0)) == (62,) * 3
    assert find_value_range([str(picture(tmp_path / "plain.jpg"))]) is None


def deep_files(folder, arrays):
    paths = [str(folder / f"{at}.tif") for at in range(len(arrays))]
    for path, pixels in zip(paths, arrays, strict=True):
        Image.fromarray(pixels).save(path)
    return paths


@pytest.mark.parametrize(
    ("dtype", "cold", "warm", "flaw", "expected"),
    [
        (np.uint16, 100, 3900, 65535, (0, 4095)),
        (np.uint16, 29_300, 29_700, 65535, (29_300, 29_700)),
        (np.uint16, 29_300, 29_700, 0, (29_300, 29_700)),
        (np.float32, -20.5, 12.25, 1e6, (-20.5, 12.25)),
        (np.float32, -40, -10, np.inf, (-40, -10)),
        (np.float32, 0.1, 0.9, np.nan, (0, 1)),
    ],
    ids=["hot pixel", "thermal", "dead pixel", "celsius", "frost", "fractions"],
)
def test_a_small_object_sets_the_range_and_flawed_pixels_do_not(tmp_path, dtype, cold, warm, flaw, expected):
    pixels = np.full((300, 400), cold, dtype)
    pixels[10:13, 10:13], pixels[50, 50], pixels[:, 70] = warm, flaw, flaw
    (path,) = deep_files(tmp_path, [pixels])
    assert find_value_range([path]) == expected
    for image in (load_image(path, value_range=expected), load_image(path), as_rgb(pixels, expected)):
        assert image.getpixel((0, 0))[0] < 30 and image.getpixel((11, 11))[0] > 225


@pytest.mark.parametrize("outside", [-9999, np.finfo(np.float32).min, np.nan])
def test_areas_without_data_and_one_wild_image_do_not_set_the_range(tmp_path, outside):
    pixels = np.repeat(np.float32([outside, -3, 5]), 8).reshape(6, 4)
    paths = deep_files(
        tmp_path, [pixels] * 20 + [np.full((6, 4), each, np.float32) for each in (900, outside)]
    )
    assert find_value_range(paths) == (-3, 5)
    assert np.asarray(load_image(paths[0], value_range=(-3, 5)))[::2, 0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_a_range_from_zero_gives_the_pixels_that_older_models_were_trained_on(white):
    pixels = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    expected = (pixels.astype(np.float32) * (255 / white)).clip(0, 255).round()
    np.testing.assert_array_equal(np.asarray(as_rgb(pixels, (0, white)))[..., 0], expected)


def test_a_dim_photo_in_a_wider_type_is_not_stretched():
    photo = np.repeat(np.uint8([20, 60]), 24).reshape(4, 4, 3)
    for pixels in (photo / 255, photo.astype(np.float32), photo.astype(int)):
        np.testing.assert_array_equal(as_rgb(pixels), photo)


@pytest.mark.parametrize("name", ["a.HEIC", "heic.jpg", "a.avif"])
def test_a_phones_photo_is_found_and_upright(tmp_path, name):
    path = text(tmp_path / name, HEIC)
    if name == "a.avif":
        stored = Image.new("RGB", (64, 32), (0, 0, 200))
        stored.paste((200, 0, 0), (0, 0, 32, 32))
        stored.save(path, exif=exif(6))
    assert list_images([tmp_path]) == [str(path)]
    image = load_image(path)
    assert image_size(path) == image.size == (32, 64)
    np.testing.assert_allclose(np.asarray(image)[[8, 56], 16], [(200, 0, 0), (0, 0, 200)], atol=8)
    with pytest.raises(UnreadableImage, match=name):
        load_image(text(path, path.read_bytes()[:-40]))


def test_images_that_are_not_read_and_masks_are_counted(tmp_path, caplog):
    photos = [picture(tmp_path / name) for name in ("a.jpg", "face_mask.jpg", "mask/nurse.jpg")]
    for name in ("a_mask.png", "gt/a.png", "masks/train/7.png"):
        picture(tmp_path / name)
    raw = [text(tmp_path / name, "raw") for name in ("b.CR2", "c.dcm")]
    assert list_images([tmp_path]) == list(map(str, photos))
    assert f"{raw[0]}: 2 image(s), such as this, are of a type that is not read" in caplog.text
    assert "3 mask(s) or preview(s)" in caplog.text
    assert len(list_images([tmp_path / "masks"])) == 1
    with pytest.raises(InputError, match=r"c\.dcm is of a type that is not read"):
        list_images([raw[1]])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, orientation):
    path = picture(tmp_path / "a.jpg", exif=exif(orientation))
    with Image.open(path) as stored:
        expected = ImageOps.exif_transpose(stored)
        assert as_rgb(stored).tobytes() == as_rgb(load_image(path)).tobytes() == expected.tobytes()
    assert image_size(path) == load_image(path).size == expected.size


@pytest.mark.parametrize(
    ("size", "longest", "expected"), [((2000, 100), 300, (500, 25)), ((16, 16), 300, (16, 16))]
)
def test_a_size_hint_never_gives_less_than_asked(tmp_path, size, longest, expected):
    assert load_image(picture(tmp_path / "a.jpg", size), longest=longest).size == expected


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_checked_from_the_header(tmp_path):
    assert image_size(text(tmp_path / "a.png", png(10_000, 5_000, 8, 0, []))) == (10_000, 5_000)
    for side in (11_000, 100_000):
        with pytest.raises(UnreadableImage, match=r"a\.png is over the limit of 120 megapixels"):
            load_image(text(tmp_path / "a.png", png(side, side, 8, 0, [])))


@pytest.mark.parametrize("name", ["cut.jpg", "empty.jpg", "gone.jpg", "text.mp4#frame=0"])
def test_an_unreadable_image_is_named(tmp_path, name):
    text(tmp_path / "cut.jpg", picture(tmp_path / "whole.jpg").read_bytes()[:-300])
    text(tmp_path / "empty.jpg", ""), text(tmp_path / "text.mp4", "words")
    with pytest.raises(UnreadableImage, match=name):
        load_image(tmp_path / name)


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "libx264"), ("avi", "mpeg4"), ("mkv", "mpeg4")])
def test_frames_in_any_order_and_from_many_threads(tmp_path, suffix, codec):
    path = tmp_path / f"clip.{suffix}"
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"g": "10", "bf": "2"}, width=64, height=48)
        for at in range(60):
            pixels = np.full((48, 64, 3), 4 * at, np.uint8)
            pixels[:16, at:] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    with av.open(path) as container:
        expected = [frame.to_image().tobytes() for frame in container.decode(video=0)]
    assert list_images([tmp_path], stride=25) == [f"{path}#frame={at}" for at in (0, 25, 50)]
    frames, order = list_images([path], stride=1), np.random.default_rng(0).permutation(60)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda at: load_image(frames[at]).tobytes(), order)) == [
            expected[at] for at in order
        ]
    (saved,) = save_frames([Sample(frames[7], Kind.UNLABELED)], tmp_path / "frames")
    assert image_size(saved.path) == image_size(frames[7]) == (64, 48)
    with pytest.raises(UnreadableImage, match="only 60 frames"):
        load_image(f"{path}#frame=60")
