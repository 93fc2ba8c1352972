"""What we write: read back, read by others, and never over or outside what was asked for."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from datasets.builders import (
    BBOX,
    BOX,
    boxes,
    coco,
    cvat,
    cvat_image,
    dump,
    kinds,
    messages,
    picture,
    text,
)
from pycocotools.coco import COCO

from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Dataset, Kind, Sample
from fewbox.datasets.detections import read_detections
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.prepare import resolve_no_boxes
from fewbox.datasets.read import read_dataset
from fewbox.datasets.split import split_dataset, split_output, write_split
from fewbox.datasets.write import write_dataset

CLASSES = ("<b>&'\"", "no", "猫")


@pytest.fixture
def dataset(tmp_path):
    rng, samples = np.random.default_rng(0), []
    for name, count in {"a/1.jpg": 3, "b/1.jpg": 3, "b/1.png": 3, "b/é 2%.JPG": 3, "b/none.jpg": 0}.items():
        corners = np.hstack([rng.uniform(0, 39, (count, 2)), rng.uniform(40, 80, (count, 2))]).round(2)
        flags = np.arange(count) == 1, np.arange(count) == 2
        path, kind = str(picture(tmp_path / "shots" / name)), Kind.BOXED if count else Kind.EMPTY
        samples.append(Sample(path, kind, 100, 80, corners, np.arange(count), *flags))
    return Dataset(CLASSES, samples)


def by_content(dataset):
    return {
        open(each.path, "rb").read(): (each.kind, boxes(replace(dataset, samples=[each])))
        for each in dataset.samples
    }


@pytest.mark.parametrize("format", FORMATS)
def test_written_and_read_again(tmp_path, dataset, format):
    losses = write_dataset(dataset, format, tmp_path / "far/out")
    again = read_dataset(tmp_path / "far/out")
    assert (again.format, again.problems) == (format, [])
    assert by_content(again) == by_content(dataset)
    for flag in ("crowd", "difficult"):
        kept = sum(getattr(each, flag)[1 + (flag == "difficult") :][:1].sum() for each in again.samples) == 4
        assert kept != any(f"4 {flag} box" in each for each in losses)


@pytest.mark.parametrize("format", FORMATS)
def test_unlabeled_images_do_not_come_back_empty(tmp_path, dataset, format):
    dataset.samples.append(Sample(str(picture(tmp_path / "shots/b/new.jpg")), Kind.UNLABELED))
    write_dataset(dataset, format, tmp_path / "out")
    assert by_content(read_dataset(tmp_path / "out")) == by_content(dataset)


@pytest.mark.parametrize("format", FORMATS)
def test_a_models_boxes_can_be_scored_but_are_not_taken_for_labels(tmp_path, dataset, format):
    drawn = [replace(each, scores=np.array([0.25, 0.75, 0.5])[: len(each.boxes)]) for each in dataset.samples]
    write_dataset(replace(dataset, samples=drawn), format, tmp_path / "out")
    again = read_dataset(tmp_path / "out")
    assert {each.kind for each in resolve_no_boxes(again, "empty", "unlabeled").samples} == {Kind.UNLABELED}
    if format != "label-studio":  # where they are no annotations in the first place
        with pytest.raises(InputError, match="a model drew"):
            resolve_no_boxes(again, "empty")
        assert len(resolve_no_boxes(again, "empty", "labels").of_kind(Kind.BOXED)) == 4
    for found, sample in zip(read_detections(tmp_path / "out", dataset), drawn, strict=True):
        order = np.argsort(-sample.scores)
        np.testing.assert_allclose(found.boxes, sample.boxes[order], atol=0.01)
        assert (found.scores.tolist(), found.labels.tolist()) == (
            sample.scores[order].tolist(),
            order.tolist(),
        )


def test_an_image_that_a_person_edited_counts_as_reviewed(tmp_path):
    box = '<box label="cat" source="{}" xtl="{}" ytl="20" xbr="50" ybr="60"/>'
    picture(tmp_path / "a.jpg"), picture(tmp_path / "b.jpg")
    edited = cvat_image("a.jpg", box.format("file", 1) + box.format("semi-auto", 2))
    dataset = read_dataset(cvat(tmp_path / "x.xml", edited + cvat_image("b.jpg", box.format("file", 1))))
    assert kinds(resolve_no_boxes(dataset, None, "unlabeled"), tmp_path) == {
        "a.jpg": "boxed",
        "b.jpg": "unlabeled",
    }
    assert "A model drew 1 box(es) on images that a person then edited" in messages(dataset)


def test_a_score_column_from_another_tool_trains_as_clean_but_is_reported(tmp_path):
    picture(tmp_path / "a.jpg"), text(tmp_path / "a.txt", "0 0.3 0.5 0.4 0.5 0.9")
    dataset = resolve_no_boxes(read_dataset(tmp_path), None)
    assert boxes(dataset) == [("0", BOX)]
    assert "a model drew" in messages(dataset)


def test_pycocotools_reads_what_we_write(tmp_path, dataset):
    write_dataset(dataset, "coco", tmp_path / "out.json")
    other = COCO(tmp_path / "out.json")
    assert [each["file_name"] for each in other.imgs.values()][:3] == ["a/1.jpg", "b/1.jpg", "b/1.png"]
    for id, sample in zip(other.imgs, dataset.samples, strict=True):
        rows = other.loadAnns(other.getAnnIds(id))
        bboxes = np.reshape([each["bbox"] for each in rows], (-1, 4))
        np.testing.assert_allclose(np.hstack([bboxes[:, :2], bboxes[:, :2] + bboxes[:, 2:]]), sample.boxes)
        assert [other.cats[each["category_id"]]["name"] for each in rows] == list(CLASSES[: len(rows)])


@pytest.mark.parametrize("format", ["voc", "yolo", "labelme"])
def test_no_name_leads_outside_the_output_folder(tmp_path, format):
    names = [
        "../../x.jpg",
        f"{tmp_path}/y.jpg",
        "..\\..\\z.jpg",
        "a/../../../x.jpg",
        "C:/x.jpg",
        "..",
        "a\0b",
    ]
    file = coco(tmp_path / "in/labels.json", {name: [BBOX] for name in names})
    write_dataset(read_dataset(file, need_images=False), format, tmp_path / "a/b/out")
    written = [each for each in tmp_path.rglob("*" + FORMATS[format].suffix) if each != file]
    assert [each.is_relative_to(tmp_path / "a/b/out") for each in written] == [True] * len(names)


def test_a_bare_results_list_is_matched_by_id_and_left_as_it_is(tmp_path):
    classes = [{"id": 9, "name": "dog"}, {"id": 1, "name": "cat"}]
    truth = read_dataset(coco(tmp_path / "x.json", {"a": [], "b": [BBOX]}, classes), need_images=False)
    rows = [(1, 0.5, BBOX), (1, 0.5, BBOX), (9, 0.5, [0, 0, 0, 0]), (9, 0.75, [-5, 0, 500, 5])]
    results = [{"image_id": 2, "category_id": id, "score": score, "bbox": bbox} for id, score, bbox in rows]
    first, second = read_detections(dump(tmp_path / "found.json", results), truth)
    assert (len(first), second.names) == (0, ["dog", "cat", "cat", "dog"])
    assert second.boxes.tolist() == [[-5, 0, 495, 5], BOX, BOX, [0, 0, 0, 0]]
    assert [len(each) for each in read_detections(dump(tmp_path / "none.json", []), truth)] == [0, 0]
    with pytest.raises(InputError, match="image_id 3"):
        read_detections(dump(tmp_path / "found.json", [results[0] | {"image_id": 3}]), truth)


def test_detections_go_to_the_image_of_their_own_folder(tmp_path, dataset):
    truth = replace(dataset, samples=dataset.samples[1:2])
    found = {"a/1.jpg": [{"bbox": [1, 1, 5, 5], "score": 1}], "b/1.jpg": [{"bbox": BBOX, "score": 1}]}
    assert read_detections(coco(tmp_path / "x.json", found, ["NO"]), truth)[0].boxes.tolist() == [BOX]
    with pytest.raises(InputError, match="several images match"):
        read_detections(coco(tmp_path / "x.json", {"1.jpg": [BBOX]}, ["no"]), dataset)
    with pytest.raises(InputError, match="None of the images"):
        read_detections(coco(tmp_path / "x.json", {"7.jpg": [BBOX]}, ["no"]), dataset)


def test_a_split_brings_no_other_images_and_loses_none(tmp_path, dataset):
    write_split(dataset, *split_dataset(dataset, 0.4, 0), split_output(tmp_path / "split", overwrite=False))
    labeled, hidden = (read_dataset(tmp_path / "split" / name) for name in ("labeled.json", "hidden.json"))
    assert (len(labeled.samples), len(read_dataset(tmp_path / "split").samples)) == (2, 2)
    assert by_content(labeled) | by_content(hidden) == by_content(dataset)
    assert (tmp_path / "split/unlabeled.txt").read_text().splitlines() == [
        each.path for each in hidden.samples
    ]
    draws = [[each.path for each in split_dataset(dataset, 0.4, seed)[0].samples] for seed in (0, 1)]
    assert draws[0] == [each.path for each in labeled.samples] != draws[1]


def test_the_published_split_counts_positions_by_id_among_images_with_a_real_box(tmp_path):
    listed = {
        "1": [],
        "2": [BBOX],
        "3": [{"bbox": BBOX, "iscrowd": 1}],
        "4": [BBOX],
        "5": [BBOX],
        "6": [BBOX],
    }
    content = json.loads(coco(tmp_path / "x.json", listed).read_text())
    content["images"].reverse()
    dataset = read_dataset(dump(tmp_path / "x.json", content), need_images=False)
    published = dump(tmp_path / "COCO_supervision.txt", {"50.0": {"1": [1, 3]}, "10.0": {"1": [0, 1, 2]}})
    assert {each.id for each in split_dataset(dataset, 0.5, 1, published)[0].samples} == {4, 6}
    with pytest.raises(InputError, match="no split of"):
        split_dataset(dataset, 0.5, 2, published)
    with pytest.raises(InputError, match="another data set"):
        split_dataset(dataset, 0.1, 1, published)


def by_a_model(dataset):
    samples = [replace(each, scores=np.full(len(each.boxes), 0.5)) for each in dataset.samples]
    return replace(dataset, samples=samples)


def test_coco_has_all_that_cvat_asks_for(tmp_path):
    content = {
        "images": [{"id": "first", "file_name": "a.jpg"}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"image_id": "first", "category_id": 0, "bbox": BBOX}],
    }
    write_dataset(read_dataset(dump(tmp_path / "x.json", content), need_images=False), "coco", tmp_path / "y")
    written = json.loads((tmp_path / "y").read_text())
    assert set(written) == {"info", "licenses", "images", "categories", "annotations"}
    ids = {"id": 1, "image_id": 1, "category_id": 1}  # numbers, and no category 0, which CVAT takes for none
    assert written["annotations"] == [ids | {"bbox": BBOX, "segmentation": [], "area": 1600, "iscrowd": 0}]


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["b.jpg", "a.jpg"], [-1, -2]),
        (["a.mp4#frame=30", "a.mp4#frame=0"], [30, 0]),
        (["a.mp4#frame=30", "b.mp4#frame=30"], [-1, -2]),
    ],
)
def test_an_id_in_cvats_xml_is_the_images_frame_or_nobodys(tmp_path, names, ids):
    write_dataset(Dataset(("cat",), [Sample(name, Kind.EMPTY) for name in names]), "cvat", tmp_path / "x.xml")
    assert [int(each.get("id")) for each in ElementTree.parse(tmp_path / "x.xml").findall("image")] == ids


def test_a_models_yolo_is_plain_yolo(tmp_path, dataset):
    write_dataset(by_a_model(dataset), "yolo", tmp_path / "out")
    config = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    assert config == {"train": "images/train", "val": [], "names": list(CLASSES)}  # CVAT reads keys as splits
    assert [np.loadtxt(each).shape for each in (tmp_path / "out").rglob("*.txt")] == [(3, 5)] * 4
    assert (tmp_path / "out/images/train/a/1.jpg").is_file()


def test_a_yolo_file_that_a_person_changed_counts_as_reviewed(tmp_path, dataset):
    write_dataset(by_a_model(replace(dataset, samples=dataset.samples[:3])), "yolo", tmp_path / "out")
    first, second, _ = sorted((tmp_path / "out").rglob("*.txt"))
    text(first, first.read_text() + "0 0.3 0.5 0.4 0.5"), text(second, "")
    again = resolve_no_boxes(read_dataset(tmp_path / "out"), "empty", "unlabeled")
    assert [each.kind for each in again.samples] == ["boxed", "empty", "unlabeled"]


def test_the_yolo_predictions_of_the_first_release_are_still_a_models(tmp_path):
    picture(tmp_path / "images/a.jpg"), text(tmp_path / "labels/a.txt", "0 0.3 0.5 0.4 0.5 1.000000")
    text(tmp_path / "data.yaml", "train: images\nval: images\nnames: [cat]\ndrawn_by_model: true")
    with pytest.raises(InputError, match="a model drew"):
        resolve_no_boxes(read_dataset(tmp_path), None)
