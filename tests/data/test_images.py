import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from data.builders import exif, picture, text
from PIL import Image, ImageOps

from fewbox.data.dataset import Kind, Sample
from fewbox.data.images import UnreadableImage, as_rgb, find_white_level, image_size, list_images, load_image
from fewbox.data.write import save_frames
from fewbox.errors import InputError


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
    assert find_white_level(paths) == 4095
    assert [load_image(path, white_level=4095).getpixel((0, 0)) for path in paths] == [(62,) * 3, (249,) * 3]
    assert as_rgb(np.full((2, 2, 3), 1000, np.uint16), 4095).getpixel((0, 0)) == (62,) * 3
    assert find_white_level([str(picture(tmp_path / "plain.jpg"))]) is None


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
