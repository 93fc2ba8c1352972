"""Which images belong to a data set, to which split, and what each one says."""

import os

import pytest
from datasets.builders import (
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

from fewbox.core.errors import InputError
from fewbox.datasets.check import check
from fewbox.datasets.prepare import resolve_no_boxes
from fewbox.datasets.read import read_dataset, splits_of
from fewbox.datasets.tags import read_tags

LABELERS = {
    "voc": lambda root: (voc(root / "a.xml"), voc(root / "b.xml", "")),
    "yolo": lambda root: (text(root / "a.txt", ROW), text(root / "b.txt", "")),
    "coco": lambda root: coco(root / "labels.json", {"a.jpg": [BBOX], "b.jpg": []}),
    "cvat": lambda root: cvat(root / "annotations.xml", cvat_image("a.jpg") + cvat_image("b.jpg", "")),
    "labelme": lambda root: (
        dump(root / "a.json", {"shapes": [{"label": "cat", "points": [BOX[:2], BOX[2:]]}]}),
        dump(root / "b.json", {"shapes": []}),
    ),
    "csv": lambda root: text(root / "boxes.csv", "a.jpg,10,20,50,60,cat\nb.jpg,,,,,"),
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


@pytest.mark.parametrize("format", ["coco", "voc", "yolo", "csv"])
def test_roboflows_exports(tmp_path, format):
    for split in ("train", "valid", "test"):
        folder = tmp_path / split
        picture(folder / ("images/a.jpg" if format == "yolo" else "a.jpg"))
        if format == "coco":
            parent = {"id": 0, "name": "pets", "supercategory": "none"}
            classes = [parent, {"id": 1, "name": "cat", "supercategory": "pets"}]
            coco(folder / "_annotations.coco.json", {"a.jpg": [BBOX]}, classes)
        elif format == "csv":
            header = "filename,width,height,class,xmin,ymin,xmax,ymax"
            text(folder / "_annotations.csv", f"{header}\na.jpg,100,80,cat,10,20,50,60\n")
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


@pytest.mark.parametrize("training", [["Train", "default"], ["default"]])
def test_cvat_images_without_a_subset_are_only_for_training(tmp_path, training):
    subsets = [*training, "Validation"]
    for subset in subsets:
        picture(tmp_path / f"images/{subset}/a.jpg")
    cvat(tmp_path / "x.xml", "".join(cvat_image("a.jpg", more=f'subset="{each}"') for each in subsets))
    train, val = (kinds(read_dataset(tmp_path, prefer=split), tmp_path) for split in ("train", "val"))
    assert train == {f"images/{subset}/a.jpg": "boxed" for subset in training}
    assert val == {"images/Validation/a.jpg": "boxed"}


def test_a_cvat_file_without_subsets_is_in_the_split_of_its_name(tmp_path):
    for split in ("train", "val"):
        picture(tmp_path / f"{split}_1.jpg")
        cvat(tmp_path / f"{split}.xml", cvat_image(f"{split}_1.jpg", more='subset="default"'))
    assert kinds(read_dataset(tmp_path, split="val"), tmp_path) == {"val_1.jpg": "boxed"}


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


def test_masks_and_previews_are_no_unlabeled_images(tmp_path):
    derived = "annotations/trimaps/a AnnotationsVisualization/a masks/train/a labels/b images/a_mask"
    for name in ("images/a", "images/b", *derived.split()):
        picture(tmp_path / f"{name}.png")
    voc(tmp_path / "annotations/xmls/a.xml")
    assert kinds(read_dataset(tmp_path), tmp_path) == {"images/a.png": "boxed", "images/b.png": "unlabeled"}


def test_a_whole_file_beside_its_splits_counts_each_image_once_even_without_images(tmp_path):
    for name, images in {"all": "ab", "train": "a1", "val": "b1"}.items():
        coco(tmp_path / f"{name}.json", {f"{each}.jpg": [BBOX] for each in images})
    dataset = read_dataset(tmp_path, need_images=False)
    assert [each.path for each in dataset.samples] == ["a.jpg", "b.jpg", "1.jpg", "1.jpg"]
    assert (len(boxes(dataset)), messages(dataset).count("and again by")) == (4, 2)


@pytest.mark.parametrize("prefix", ["1a2b3c4d-", "1a2b3c4d__"])
def test_a_label_file_with_label_studios_prefix(tmp_path, prefix):
    picture(tmp_path / "images/a.png"), text(tmp_path / f"labels/{prefix}a.txt", ROW)
    assert kinds(read_dataset(tmp_path), tmp_path) == {"images/a.png": "boxed"}


def test_images_of_a_type_that_is_not_read_are_counted(tmp_path):
    text(tmp_path / "images/a.dng", "raw"), text(tmp_path / "labels/a.txt", ROW)
    with pytest.raises(InputError, match=r"a\.dng, are of a type that is not read"):
        read_dataset(tmp_path)
    picture(tmp_path / "images/b.jp2"), text(tmp_path / "labels/b.txt", ROW)
    dataset = read_dataset(tmp_path)
    assert (boxes(dataset), "a.dng: 1 image(s)" in messages(dataset)) == ([("0", BOX)], True)


KITTI = "Car 0 0 0 10 8 30 24 1 1 1 0 0 9 0"
CREATE_ML = '[{"image": "a.png", "annotations": [{"label": "cat", "coordinates": {"x": 20, "y": 16}}]}]'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("label_2/a.txt", KITTI, "KITTI"),
        ("labels/a.txt", KITTI, "KITTI"),
        ("day/ann.json", CREATE_ML, "CreateML"),
        ("day/metadata.jsonl", '{"file_name": "a.png", "objects": {"bbox": [[1, 2, 3, 4]]}}', "Hugging Face"),
        ("day/_annotations.txt", "a.png 10,20,50,60,0\n", "Keras"),
        ("day/a.json", '{"things": [[1, 2, 3, 4]]}', "seems to hold labels"),
        ("marks.json", '{"day/a.png": [[1, 2, 3, 4]]}', "seems to hold labels"),
    ],
)
def test_labels_that_are_not_read_are_named_and_their_folders_are_no_classes(tmp_path, name, content, cause):
    picture(tmp_path / "day/a.png"), text(tmp_path / name, content)
    for read in (read_dataset, read_tags, check):
        with pytest.raises(InputError, match=f"{name} .*{cause}"):
            read(tmp_path)


def test_an_archive_must_be_unpacked(tmp_path):
    for path in (text(tmp_path / "export.zip", b"PK\3\4"), tmp_path):
        with pytest.raises(InputError, match=r"export\.zip is an archive\. Unpack it"):
            check(path)


@pytest.mark.parametrize(
    "folders", ["train valid", "train/images valid/images", "images cat", "train val more"]
)
def test_the_parts_of_a_data_set_are_no_classes(tmp_path, folders):
    for name in folders.split():
        picture(tmp_path / name / "a.jpg")
    with pytest.raises(InputError, match=r"has no tags|named like a part of a data set"):
        check(tmp_path)


def test_a_licence_that_names_the_images_is_no_label_file(tmp_path):
    picture(tmp_path / "rose/a.jpg"), text(tmp_path / "LICENSE.txt", "rose/a.jpg CC-BY")
    assert read_tags(tmp_path).classes == ("rose",)


@pytest.mark.latin_1
def test_names_that_are_not_utf_8_are_read(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    picture(tmp_path / f"boxes/{name}.jpg", like="a"), text(tmp_path / f"boxes/{name}.txt", ROW)
    assert kinds(read_dataset(tmp_path / "boxes"), tmp_path / "boxes") == {f"{name}.jpg": "boxed"}
    picture(tmp_path / f"tags/{name}/{name}.jpg", like="a")
    assert read_tags(tmp_path / "tags").classes[0].encode() == rb"caf\udce9"
