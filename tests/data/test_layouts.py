"""Which images belong to a data set, to which split, and what each one says."""

import pytest
from data.builders import (
    BBOX,
    BOX,
    ROW,
    boxes,
    coco,
    cvat,
    cvat_image,
    dump,
    kinds,
    messages,
    picture,
    region,
    text,
    voc,
)

from fewbox.data.prepare import resolve_no_boxes
from fewbox.data.read import read_dataset, splits_of
from fewbox.errors import InputError

LABELERS = {
    "voc": lambda root: (voc(root / "a.xml"), voc(root / "b.xml", "")),
    "yolo": lambda root: (text(root / "a.txt", ROW), text(root / "b.txt", "")),
    "coco": lambda root: coco(root / "labels.json", {"a.jpg": [BBOX], "b.jpg": []}),
    "cvat": lambda root: cvat(root / "annotations.xml", cvat_image("a.jpg") + cvat_image("b.jpg", "")),
    "labelme": lambda root: (
        dump(root / "a.json", {"shapes": [{"label": "cat", "points": [BOX[:2], BOX[2:]]}]}),
        dump(root / "b.json", {"shapes": []}),
    ),
    "label-studio": lambda root: dump(
        root / "export.json",
        [
            {"annotations": [{"result": [region()]}], "data": {"image": "/data/upload/3/0a1b2c3d-a.jpg"}},
            {"annotations": [{"result": []}], "data": {"image": "https://example.com/b.jpg?sig=1"}},
        ],
    ),
}


@pytest.mark.parametrize("format", LABELERS)
def test_one_half_labeled_folder_has_boxed_empty_and_unlabeled_images(tmp_path, format):
    for name in ("a.jpg", "b.jpg", "c.jpg", "more/d.JPG"):
        picture(tmp_path / name)
    for junk in (
        ".DS_Store",
        "Thumbs.db",
        "._a.jpg",
        "._a.xml",
        "__MACOSX/a.jpg",
        ".ipynb_checkpoints/a.jpg",
    ):
        text(tmp_path / junk, b"\0\5")
    LABELERS[format](tmp_path)
    dataset = read_dataset(tmp_path)
    assert (dataset.format, dataset.problems) == (format, [])
    expected = {"a.jpg": "boxed", "b.jpg": "empty", "c.jpg": "unlabeled", "more/d.JPG": "unlabeled"}
    assert kinds(dataset, tmp_path) == expected
    assert [box for _, box in boxes(dataset)] == [BOX]


def test_label_studio_tasks_that_nobody_did_are_unlabeled(tmp_path):
    tasks = {
        "none.jpg": {"annotations": []},
        "cancelled.jpg": {"annotations": [{"result": [region()], "was_cancelled": True}]},
        "predicted.jpg": {"predictions": [{"result": [region()]}]},
    }
    dump(tmp_path / "x.json", [{"data": {"image": picture(tmp_path / n).name}} | t for n, t in tasks.items()])
    dataset = read_dataset(tmp_path)
    assert kinds(dataset, tmp_path) == dict.fromkeys(tasks, "unlabeled")
    assert not boxes(dataset)


def test_images_of_a_file_beside_or_of_another_split_are_not_swept_in(tmp_path):
    for name in ("a", "b", "c", "test/d"):
        picture(tmp_path / f"images/{name}.jpg")
    coco(tmp_path / "first.json", {"a.jpg": [BBOX]})
    coco(tmp_path / "second.json", {"b.jpg": [BBOX]})
    dataset = read_dataset(tmp_path / "first.json")
    assert kinds(dataset, tmp_path / "images") == {"a.jpg": "boxed", "c.jpg": "unlabeled"}


@pytest.mark.parametrize("data", [".", "annotations/instances_train2017.json", "train2017"])
def test_cocos_own_layout(tmp_path, data):
    for split in ("train", "val"):
        picture(tmp_path / f"{split}2017/1.jpg")
        coco(tmp_path / f"annotations/instances_{split}2017.json", {"1.jpg": [BBOX]})
        coco(tmp_path / f"annotations/person_keypoints_{split}2017.json", {"1.jpg": [[1, 1, 5, 5]]})
        dump(tmp_path / f"annotations/captions_{split}2017.json", {"images": [], "annotations": []})
    picture(tmp_path / "test2017/2.jpg")
    dataset = read_dataset(tmp_path / data, prefer="train")
    assert (kinds(dataset, tmp_path), boxes(dataset)) == ({"train2017/1.jpg": "boxed"}, [("cat", BOX)])


def test_vocs_own_layout(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    for name in "1234":
        picture(root / f"JPEGImages/{name}.jpg")
        picture(root / f"SegmentationClass/{name}.png")
    for name in "123":
        voc(root / f"Annotations/{name}.xml")
    for name, lines in {
        "train": "1\r\n4\r\n",
        "val": "2",
        "trainval": "1\n2\n4",
        "test": "3",
        "cat_val": "2 -1",
    }.items():
        text(root / f"ImageSets/Main/{name}.txt", lines)
    assert splits_of(root) == splits_of(root.parent) == ["test", "train", "trainval", "val"]
    assert kinds(read_dataset(root, prefer="train"), root / "JPEGImages") == {
        "1.jpg": "boxed",
        "4.jpg": "unlabeled",
    }
    assert kinds(read_dataset(root, split="validation"), root / "JPEGImages") == {"2.jpg": "boxed"}
    assert len(read_dataset(root).samples) == 4
    with pytest.raises(InputError, match=r"no split named 'dev'.*test, train"):
        read_dataset(root, split="dev")


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_roboflows_exports(tmp_path, format):
    for split in ("train", "valid", "test"):
        folder = tmp_path / split
        picture(folder / ("images/a.jpg" if format == "yolo" else "a.jpg"))
        if format == "coco":
            parent = {"id": 0, "name": "pets", "supercategory": "none"}
            classes = [parent, {"id": 1, "name": "cat", "supercategory": "pets"}]
            coco(folder / "_annotations.coco.json", {"a.jpg": [BBOX]}, classes)
        elif format == "voc":
            voc(folder / "a.xml")
        else:
            text(folder / "labels/a.txt", ROW)
            text(
                tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['cat']"
            )
    text(tmp_path / "README.roboflow.txt", "Exported on some day")
    assert splits_of(tmp_path) == ["test", "train", "val"]
    for dataset in (read_dataset(tmp_path, split="val"), read_dataset(tmp_path / "valid")):
        assert (dataset.classes, boxes(dataset), dataset.problems) == (("cat",), [("cat", BOX)], [])
        assert [each.path.startswith(f"{tmp_path}/valid/") for each in dataset.samples] == [True]


@pytest.mark.parametrize(
    "config",
    [
        "train: images/train\nval: images/val\nnames: [cat, no]",
        "path: /home/someone/pets\ntrain: images/train\nval: images/val\ntest:\nnames:\n  1: no\n  0: cat",
        "path: ../datasets/pets\ntrain: [images/train]\nval: images/val\nnames: [cat, no]",
        "train: C:\\pets\\images\\train\nval: C:\\pets\\images\\val\nnames: [cat, no]",
        "train: ../images/train\nval: /content/images/val/\nnames: [cat, no]",
        "train: first.txt\nval: second.txt\nnames: [cat, no]",
    ],
)
@pytest.mark.parametrize("data", [".", "pets.yaml"])
def test_paths_in_data_yaml_are_found_where_the_files_lie(tmp_path, config, data):
    for name in ("train/a", "train/b", "val/a"):
        picture(tmp_path / f"images/{name}.jpg")
    text(tmp_path / "labels/train/a.txt", ROW)
    text(tmp_path / "labels/val/a.txt", "1" + ROW[1:])
    text(tmp_path / "first.txt", "./images/train/a.jpg\n/elsewhere/images/train/b.jpg")
    text(tmp_path / "second.txt", "images\\val\\a.jpg")
    text(tmp_path / "pets.yaml", config)
    train, val = (read_dataset(tmp_path / data, prefer=split) for split in ("train", "val"))
    assert kinds(train, tmp_path / "images") == {"train/a.jpg": "boxed", "train/b.jpg": "unlabeled"}
    assert (kinds(val, tmp_path / "images"), boxes(val)) == ({"val/a.jpg": "boxed"}, [("no", BOX)])
    assert not train.problems


def test_a_val_that_repeats_train_is_no_split(tmp_path):
    picture(tmp_path / "images/a.jpg")
    text(tmp_path / "labels/a.txt", ROW)
    text(tmp_path / "data.yaml", "train: images\nval: images\nnames: [cat]")
    assert splits_of(tmp_path) == []


def test_darknets_lists_split_one_folder(tmp_path):
    for name in "ab":
        picture(tmp_path / f"obj/{name}.jpg")
        text(tmp_path / f"obj/{name}.txt", ROW)
    text(
        tmp_path / "obj.data",
        "classes = 1\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
    )
    text(tmp_path / "obj.names", "cat\n")
    text(tmp_path / "train.txt", "data/obj/a.jpg")
    text(tmp_path / "test.txt", "data/obj/b.jpg")
    dataset = read_dataset(tmp_path, split="val")
    assert (kinds(dataset, tmp_path), dataset.classes) == ({"obj/b.jpg": "boxed"}, ("cat",))


def test_a_cvat_project_holds_its_splits_in_one_file(tmp_path):
    for split in ("Train", "Validation"):
        picture(tmp_path / f"images/{split}/a.jpg")
    images = [cvat_image("a.jpg", more=f'subset="{split}"') for split in ("Train", "Validation")]
    file = cvat(tmp_path / "annotations.xml", "".join(images))
    for data in (tmp_path, file):
        assert splits_of(data) == ["train", "val"]
        assert kinds(read_dataset(data, split="val"), tmp_path) == {"images/Validation/a.jpg": "boxed"}


def test_a_missing_image_does_not_borrow_its_namesake(tmp_path):
    picture(tmp_path / "b/1.jpg")
    file = coco(tmp_path / "labels.json", {"a/1.jpg": [[1, 1, 5, 5]], "b/1.jpg": [BBOX]})
    dataset = read_dataset(tmp_path)
    assert (boxes(dataset), dataset.unreadable) == ([("cat", BOX)], ["a/1.jpg"])
    assert f"{file}: a/1.jpg was not found" in messages(dataset)


def test_images_elsewhere_need_the_flag(tmp_path):
    image = picture(tmp_path / "far/away/a.jpg")
    file = coco(tmp_path / "near/by/labels.json", {"D:\\shots\\a.jpg": [BBOX]})
    with pytest.raises(InputError, match="--images"):
        read_dataset(file)
    assert read_dataset(file, images=tmp_path / "far").samples[0].path == str(image)
    assert boxes(read_dataset(file, need_images=False)) == [("cat", BOX)]


def test_predictions_saved_beside_the_labels_change_nothing(tmp_path):
    picture(tmp_path / "a.jpg"), picture(tmp_path / "b.jpg")
    coco(tmp_path / "labels.json", {"a.jpg": [BBOX]})
    guess = {"bbox": [1, 1, 5, 5], "score": 0.5}
    coco(tmp_path / "found.json", {"a.jpg": [guess], "b.jpg": [guess]})
    for data in (tmp_path, tmp_path / "labels.json"):
        dataset = resolve_no_boxes(read_dataset(data), None, "unlabeled")
        assert kinds(dataset, tmp_path) == {"a.jpg": "boxed", "b.jpg": "unlabeled"}
        assert boxes(dataset) == [("cat", BOX)]


@pytest.mark.parametrize(
    ("data", "split", "images", "count"),
    [("bccd", "test", 72, 945), ("neu-det", "val", 282, 663), ("voc07/val", None, 800, 2472)],
)
def test_public_data_sets(real_data, data, split, images, count):
    dataset = read_dataset(real_data / data, split=split)
    assert (len(dataset.samples), len(boxes(dataset))) == (images, count)
