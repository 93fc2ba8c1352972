"""Joining data sets, tags, and `check`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from datasets.builders import BBOX, BOX, boxes, coco, kinds, messages, picture, text, voc, voc_object

from fewbox.core.errors import InputError
from fewbox.datasets.check import check
from fewbox.datasets.dataset import Dataset, Kind, Sample
from fewbox.datasets.prepare import (
    join,
    resolve_no_boxes,
    with_classes,
)
from fewbox.datasets.read import read_dataset
from fewbox.datasets.tags import read_tags


def sample(path, *labels):
    flags = np.zeros(len(labels), bool)
    corners = np.tile(np.array(BOX, float), (len(labels), 1))
    return Sample(
        str(path), Kind.BOXED if labels else Kind.EMPTY, 100, 80, corners, np.array(labels, int), flags, flags
    )


def test_joined_sets_give_negatives_only_for_their_own_classes():
    cars = Dataset(("car",), [sample("/1", 0), sample("/2"), sample("/both", 0)])
    people = Dataset(("person",), [sample("/3", 0), sample("/both", 0)])
    every = Dataset(("Person", "CAR"), [sample("/4", 1)])
    joined = join([cars, people, every])
    assert joined.classes == ("car", "person")
    assert {each.path: (each.labels.tolist(), each.declared) for each in joined.samples} == {
        "/1": ([0], {0}), "/2": ([], {0}), "/3": ([1], {1}), "/4": ([0], None), "/both": ([0, 1], None),
    }  # fmt: skip


def test_relabelling_to_a_models_classes():
    dataset = with_classes(Dataset(("cat", "yak"), [sample("/1", 0, 1), sample("/2", 1)]), ["dog", "Cat"])
    assert boxes(dataset) == [("Cat", BOX)]
    assert [(each.kind, each.declared) for each in dataset.samples] == [("boxed", {1}), ("empty", {1})]
    assert "no class 'yak': it was left out of 2" in messages(dataset)
    with pytest.raises(InputError, match="None is in both"):
        with_classes(dataset, ["bus"])


def test_over_a_tenth_without_boxes_needs_the_users_word():
    few = Dataset(("cat",), [sample("/0"), *(sample(f"/{at}", 0) for at in range(1, 10))])
    many = Dataset(("cat",), few.samples[:9])
    assert resolve_no_boxes(few, None).samples[0].kind == "empty"
    with pytest.raises(InputError, match=r"1 of the 9 .* --no-boxes empty"):
        resolve_no_boxes(many, None)
    for policy in ("empty", "unlabeled"):
        assert [each.kind for each in resolve_no_boxes(many, policy).samples] == [policy] + ["boxed"] * 8


def tags(dataset):
    return {
        each.path.rpartition("/")[2]: [dataset.classes[at] for at in each.tags] for each in dataset.samples
    }


@pytest.mark.parametrize("within", ["", "train/"])
def test_class_folders(tmp_path, within):
    for name in ("train/a.jpg", "sea lion/day 1/b.jpg", ".ipynb_checkpoints/c.jpg"):
        picture(tmp_path / (within + name))
    if within:
        picture(tmp_path / "val/train/d.jpg")
    assert tags(read_tags(tmp_path)) == {"a.jpg": ["train"], "b.jpg": ["sea lion"]}
    assert (check(tmp_path).tagged, check(tmp_path).classes) == (2, {"sea lion": 1, "train": 1})


@pytest.mark.parametrize(
    "table",
    [
        "a.jpg,cat,sea lion\nb.jpg,cat\nc.jpg",
        '\ufeffimage,tags\r\nimages/a.jpg,"cat, sea lion"\r\n\r\nb.jpg,cat \r\nc.jpg,\r\n',
        "image,tags\na.jpg,cat;sea lion\nb.jpg,cat\nc.jpg,",
        "Week 3\nsite;File name;Label\nx;a.jpg;cat\nx;a.jpg;sea lion\ny;b.jpg;cat\ny;c.jpg;",
        "filename, cat, sea lion\na.jpg, 1, 1\nb.jpg, 1, 0\nc.jpg, 0, 0",
        "image_id\tlabels\na\tcat|sea lion\nb\tcat\nc\t",
    ],
)
def test_tables_of_tags(tmp_path, table):
    for name in "abc":
        picture(tmp_path / f"images/{name}.jpg")
    dataset = read_tags(text(tmp_path / "tags.csv", table))
    assert tags(dataset) == {"a.jpg": ["cat", "sea lion"], "b.jpg": ["cat"], "c.jpg": []}
    assert list(kinds(dataset, tmp_path).values()) == ["tagged", "tagged", "unlabeled"]


def test_a_table_whose_tags_could_be_either_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="Name the one with the tags"):
        read_tags(text(tmp_path / "tags.csv", "image,site,animal\na.jpg,north,cat"))


def test_check_counts_and_names_every_problem(tmp_path):
    for name in ("train/a", "train/twin", "train/cut", "train/empty", "val/leak"):
        picture(tmp_path / f"{name}.jpg", like="a" if name.endswith(("/a", "twin")) else None)
        voc(tmp_path / f"{name}.xml", "" if "empty" in name else voc_object())
    shutil.copy(tmp_path / "train/empty.jpg", tmp_path / "val/leak.jpg")
    text(tmp_path / "train/cut.jpg", (tmp_path / "train/cut.jpg").read_bytes()[:-300])
    voc(tmp_path / "train/gone.xml", voc_object("dog", [0, 0, 5, 5])), picture(tmp_path / "train/new.jpg")
    result = check(tmp_path)
    found = json.loads(json.dumps(result.to_json()))
    expected = {"format": "voc", "images": 7, "boxed": 5, "empty": 1, "tagged": 0, "unlabeled": 1, "boxes": 5}
    assert {key: found[key] for key in expected} == expected
    assert (found["classes"], found["splits"]) == ({"cat": 4, "dog": 1}, {"train": 6, "val": 1})
    assert found["split_classes"] == {"train": {"cat": 3, "dog": 1}, "val": {"cat": 1, "dog": 0}}
    assert found["box_sizes"] == {"small": 1, "medium": 4, "large": 0, "min": 5, "median": 40, "max": 40}
    wanted = [
        "twin.jpg: The image is a duplicate",
        "leak.jpg: A leak",
        "cut.jpg: Cannot read",
        "gone.jpg: The image was not",
        "1 of the 6",
    ]
    assert [each in messages(result) for each in wanted] == [True] * len(found["problems"])


def test_reading_imports_no_torch_and_leaves_no_file(tmp_path):
    picture(tmp_path / "a.jpg"), coco(tmp_path / "labels.json", {"a.jpg": [BBOX]})
    script = "import sys; from fewbox.datasets import check, write, split; check.check(sys.argv[1]); "
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules", tmp_path], check=True)
    assert boxes(read_dataset(tmp_path)) == [("cat", BOX)]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.jpg", "labels.json"]
