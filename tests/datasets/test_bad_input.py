"""Bad input gets a message that names the file, and never another exception."""

import os
import random
import re
from contextlib import suppress

import numpy as np
import pytest
from datasets.builders import BBOX, ROW, coco, picture, text, voc, voc_object

from fewbox.core.errors import InputError
from fewbox.datasets import files
from fewbox.datasets.detections import read_detections
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.images import list_images, load_image
from fewbox.datasets.read import read_dataset
from fewbox.datasets.tags import read_tags
from fewbox.datasets.write import write_dataset

ROUNDS = int(os.environ.get("FEWBOX_FUZZ_ROUNDS", 100))
ENTITIES = "".join(f'<!ENTITY e{at + 1} "{f"&e{at};" * 9}">' for at in range(9))
ALIASES = "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at},' * 9}]\n" for at in range(9))
COCO = '{"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "cat"}], '
COCO += '"annotations": [%s]}'
BAD = {
    "empty.json": "",
    "empty.xml": "",
    "cut.json": '{"images": [{"id": 1',
    "cut.xml": "<annotation><object>",
    "cut.yaml": "names: [cat, ",
    "deep.json": "[" * 100_000 + "]" * 100_000,
    "deep-inside.json": '{"images": [], "categories": [], "info": ' + "[" * 100_000 + "]" * 100_000 + "}",
    "deep.xml": "<annotation>" + "<a>" * 100_000 + "</a>" * 100_000 + "</annotation>",
    "deep.yaml": "names: " + "[" * 100_000 + "]" * 100_000,
    "entities.xml": f'<!DOCTYPE annotation [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e9;</annotation>',
    "aliases.yaml": f"a0: &a0 [x]\n{ALIASES}names: *a9",
    "nan.json": COCO % '{"image_id": 1, "category_id": 1, "bbox": [NaN, 1, 2, 3]}',
    "nan-as-text.json": COCO % '{"image_id": 1, "category_id": 1, "bbox": ["nan", 1, 2, 3]}',
    "nan.xml": f"<annotation>{voc_object(box=['nan', 1, 2, 3])}</annotation>",
    "no-such-class.json": COCO % '{"image_id": 1, "category_id": 2, "bbox": [1, 1, 2, 3]}',
    "one-id-two-images.json": COCO.replace("[{", '[{"id": 1, "file_name": "b.jpg"}, {', 1) % "",
    "utf-16.json": (COCO % "").encode("utf-16"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_alone_and_in_its_folder(tmp_path, name):
    picture(tmp_path / "a.jpg"), text(tmp_path / name, BAD[name])
    for data in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=name):
            read_dataset(data)


@pytest.mark.parametrize(
    ("name", "content"), [("x.json", '{"a": 1}'), ("x.json", "[1]"), ("x.xml", "<a/>"), ("x.yaml", "")]
)
def test_a_sound_file_that_is_no_data_set(tmp_path, name, content):
    with pytest.raises(InputError, match=name):
        read_dataset(text(tmp_path / name, content))


def test_an_emptied_label_file_among_good_ones_is_not_passed_over(tmp_path):
    picture(tmp_path / "a.jpg"), voc(tmp_path / "a.xml"), text(tmp_path / "b.xml", "")
    with pytest.raises(InputError, match=r"b\.xml"):
        read_dataset(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    file = coco(tmp_path / "x.json", {})
    os.truncate(file, files.MAX_JSON_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 1500 MB"):
        read_dataset(file)


@pytest.mark.parametrize("target", ["..", "loop"])
def test_a_loop_of_links_is_named(tmp_path, target):
    picture(tmp_path / "a/a.jpg"), text(tmp_path / "a/a.txt", ROW)
    (tmp_path / "a/loop").symlink_to(target)
    for read in (read_dataset, lambda path: list_images([path])):
        with pytest.raises(InputError, match="a/loop"):
            read(tmp_path)


def mutate(content, rng):
    """Swap a word or number for an awkward one, or damage a few bytes."""
    awkward = [
        b"",
        b"-1",
        b"1e999",
        b"1e308",
        b"null",
        b"[]",
        b"{}",
        b'"x"',
        b"nan",
        b"9" * 30,
        b"\\u0000",
        b"\0",
        b"/",
        b"x" * 300,
    ]
    words = list(re.finditer(rb'"[^"]*"|[\w.]+', content))
    if words and rng.random() < 0.8:
        start, stop = rng.choice(words).span()
        inside = content[start:stop].startswith(b'"') and rng.random() < 0.5
        return content[: start + inside] + rng.choice(awkward) + content[stop - inside :]
    at = rng.randrange(len(content))
    return content[:at] + rng.randbytes(rng.randrange(3)) + content[at + rng.choice([1, 9, 999]) :]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_fuzzed_annotations_give_sound_boxes_or_a_message(tmp_path, format):
    picture(tmp_path / "in/a.jpg")
    truth = read_dataset(
        coco(tmp_path / "in/x.json", {"a.jpg": [BBOX, {"bbox": [1, 2, 3, 4], "iscrowd": 1}]})
    )
    out = tmp_path / "out"
    out.mkdir()
    write_dataset(truth, format, out)
    originals = {each: each.read_bytes() for each in sorted(out.rglob("[!.]*.*")) if not each.is_symlink()}
    rng, read = random.Random(0), 0
    for _ in range(ROUNDS):
        file = rng.choice(list(originals))
        file.write_bytes(mutate(originals[file], rng))
        with suppress(InputError):
            read_detections(out, truth)
        with suppress(InputError):
            dataset = read_dataset(out, need_images=False)
            for each in dataset.samples:
                assert np.isfinite(each.boxes).all() and (each.boxes[:, 2:] > each.boxes[:, :2]).all()
                assert set(each.labels) <= set(range(len(dataset.classes)))
            read += 1
        file.write_bytes(originals[file])
    assert 0 < read < ROUNDS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.gif", "a.avif", "a.jp2", "tags.csv"])
def test_fuzzed_images_and_tags_are_read_or_named(tmp_path, name):
    image, rng, read = picture(tmp_path / name.replace("tags.csv", "a.jpg"), (16, 16)), random.Random(0), 0
    original = b"image,tags\na.jpg,cat;dog\n" if name == "tags.csv" else image.read_bytes()
    for _ in range(ROUNDS):
        with suppress(InputError):
            (read_tags if name == "tags.csv" else load_image)(text(tmp_path / name, mutate(original, rng)))
            read += 1
    assert 0 < read < ROUNDS
