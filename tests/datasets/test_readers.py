"""Annotation files as tools and people write them."""

import json
import math

import numpy as np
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
    exif,
    kinds,
    messages,
    picture,
    region,
    text,
    voc,
    voc_object,
)
from PIL import Image
from pycocotools import mask

from fewbox.core.errors import InputError
from fewbox.datasets.images import load_image
from fewbox.datasets.read import read_dataset

DIAMOND = [[30, 20], [50, 40], [30, 60], [10, 40]]
SIDE = 40 / math.sqrt(2)  # of the square that is DIAMOND when turned by 45° about (30, 40)
LOW, HIGH = 30 - SIDE / 2, 30 + SIDE / 2


@pytest.fixture
def root(tmp_path):
    picture(tmp_path / "a.jpg")
    return tmp_path


def test_coco_classes_are_matched_by_name_across_files(tmp_path):
    for split, (cat, dog) in {"train": (7, 0), "val": (1, 90)}.items():
        picture(tmp_path / split / "a.jpg")
        classes = [{"id": cat, "name": "cat"}, {"id": dog, "name": "dog"}]
        coco(tmp_path / f"{split}.json", {"a.jpg": [{"bbox": BBOX, "category_id": dog}]}, classes)
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, boxes(dataset)) == (("dog", "cat"), [("dog", BOX)] * 2)


def test_coco_with_odd_ids_and_numbers_as_strings(root):
    annotations = [
        {"id": 0, "image_id": "5", "category_id": "1", "bbox": ["10", "20", "40", "40.0"], "iscrowd": "0"},
        {"id": 0, "image_id": 5, "category_id": 1.0, "bbox": [0, 0, 3, 4], "area": "7.5", "iscrowd": 1.0},
    ]
    images = [{"id": "5", "file_name": "a.jpg", "width": "100", "height": 80.0}]
    dump(
        root / "x.json",
        {"annotations": annotations, "images": images, "categories": [{"id": "1", "name": 3}]},
    )
    dataset = read_dataset(root)
    (sample,) = dataset.samples
    assert boxes(dataset) == [("3", BOX), ("3", [0, 0, 3, 4])]
    assert (sample.id, sample.areas.tolist(), sample.crowd.tolist()) == (5, [1600, 7.5], [False, True])


def test_only_cocos_boxes_stay_unclipped(root):
    file = coco(root / "x.json", {"a.jpg": [[90.123456789, -5, 20, 20]]})
    assert read_dataset(file).samples[0].boxes.tolist() == [[90.123456789, -5, 90.123456789 + 20, 15]]
    assert boxes(read_dataset(voc(root / "a.xml", voc_object(box=[90, -5, 110, 15])))) == [
        ("cat", [90, 0, 100, 15])
    ]


def labelme_shape(root, **shape):
    return dump(root / "a.json", {"imagePath": "..\\x\\a.jpg", "shapes": [{"label": "cat"} | shape]})


def cvat_shape(root, shape):
    return cvat(root / "x.xml", cvat_image("a.jpg", shape))


def studio_regions(root, *regions):
    return dump(root / "x.json", [{"data": {"img": "a.jpg"}, "annotations": [{"result": regions}]}])


def coco_mask(root, counts):
    return coco(root / "x.json", {"a.jpg": [{"segmentation": {"size": [80, 100], "counts": counts}}]})


def packed_mask():
    pixels = np.zeros((80, 100), np.uint8, order="F")
    pixels[20:60, 10:50] = 1
    return mask.encode(pixels)["counts"].decode()


PLACE = {"x": 10, "y": 25, "width": 40, "height": 50, "original_width": 100, "original_height": 80}
SHAPES = {
    "coco polygon": lambda root: coco(
        root / "x.json", {"a.jpg": [{"segmentation": [[30, 20, 50, 40], [30, 60, 10, 40]]}]}
    ),
    "coco turned": lambda root: coco(
        root / "x.json", {"a.jpg": [{"bbox": [LOW, LOW + 10, SIDE, SIDE], "attributes": {"rotation": 45}}]}
    ),
    "yolo polygon": lambda root: text(root / "a.txt", "0 0.3 0.25 0.5 0.5 0.3 0.75 0.1 0.5"),
    "yolo pose": lambda root: (
        text(root / "a.txt", ROW + " 0.9 0.9 2"),
        text(root / "data.yaml", "names: [cat]\nkpt_shape: [1, 3]"),
    ),
    "coco corners": lambda root: coco(root / "x.json", {"a.jpg": [{"bbox": BOX, "bbox_mode": 0}]}),
    "coco run lengths": lambda root: coco_mask(root, [820, *[40, 40] * 39, 40, 4020]),
    "coco packed run lengths": lambda root: coco_mask(root, packed_mask()),
    "yolo pose by its visibility": lambda root: text(root / "a.txt", ROW + " 0.2 0.3 2 0 0 0"),
    "yolo polygon by its task": lambda root: (
        text(root / "a.txt", "0 0.3 0.25 0.5 0.75 0.1 0.3 0.4 0.3"),
        text(root / "data.yaml", "names: [cat]\ntask: segment"),
    ),
    "yolo with a track id": lambda root: text(root / "a.txt", ROW + " 1"),
    "labelme polygon": lambda root: labelme_shape(root, shape_type="polygon", points=DIAMOND),
    "labelme circle": lambda root: labelme_shape(root, shape_type="circle", points=[[30, 40], [42, 56]]),
    "labelme from any corner": lambda root: labelme_shape(
        root, shape_type="rectangle", points=[[50, 20], [10, 60]]
    ),
    "cvat polygon": lambda root: cvat_shape(root, '<polygon label="cat" points="30,20;50,40;30,60;10,40"/>'),
    "cvat turned": lambda root: cvat_shape(
        root, f'<box label="cat" xtl="{LOW}" ytl="{LOW + 10}" xbr="{HIGH}" ybr="{HIGH + 10}" rotation="45"/>'
    ),
    "cvat ellipse": lambda root: cvat_shape(root, '<ellipse label="cat" cx="30" cy="40" rx="20" ry="20"/>'),
    "cvat mask": lambda root: cvat_shape(
        root, '<mask label="cat" left="10" top="20" width="40" height="40"/>'
    ),
    "studio polygon": lambda root: studio_regions(
        root, region(points=[[x, y / 0.8] for x, y in DIAMOND], polygonlabels=["cat"])
    ),
    "studio turned about its corner": lambda root: studio_regions(
        root, region(x=30, y=25, width=SIDE, height=SIDE / 0.8, rotation=45, rectanglelabels=["cat"])
    ),
    "studio with its label apart": lambda root: studio_regions(
        root, region(x=10, y=25, width=40, height=50) | {"id": "r"}, region(labels=["cat"]) | {"id": "r"}
    ),
    "studio ellipse": lambda root: studio_regions(
        root, region(x=30, y=50, radiusX=20, radiusY=25, ellipselabels=["cat"])
    ),
    "studio json-min of text": lambda root: dump(
        root / "x.json",
        [{"ocr": "a.jpg", "bbox": [PLACE], "label": [PLACE | {"labels": ["cat"]}], "transcription": "hi"}],
    ),
    "studio json-min": lambda root: dump(
        root / "x.json",
        [{"image": "a.jpg", "label": [region()["value"] | {"original_width": 100, "original_height": 80}]}],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_gives_its_enclosing_box(root, shape):
    SHAPES[shape](root)
    dataset = read_dataset(root)
    assert ([box for _, box in boxes(dataset)], dataset.problems) == ([BOX], [])


def test_cvat_tracks_and_tags(root):
    picture(root / "images/frame_000003.PNG"), picture(root / "images/frame_000004.PNG")
    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    track = f'<track label="cat">{box.format(3, 0)}{box.format(4, 1)}</track>'
    dataset = read_dataset(cvat(root / "x.xml", cvat_image("a.jpg", '<tag label="cat"/>') + track))
    assert list(kinds(dataset, root).values()) == ["tagged", "boxed", "unlabeled"]
    assert (dataset.samples[0].tags, boxes(dataset)) == ((0,), [("cat", BOX)])


@pytest.mark.parametrize(
    "content",
    [
        "0\t0.3\t0.5\t0.4\t0.5  \r\n\r\n",
        "\ufeff\n0.0 .3 5e-1 0.4 0.5",
        "0,0.3,0.5,0.4,0.5",
        "0, 0.3, 0.5, 0.4, 0.5,",
        "0 0,3 0,5 0,4 0,5",
        "0 0.3 0.5 0.4 0.5 0.87\n",
    ],
)
def test_yolo_rows_in_any_spelling(root, content):
    text(root / "a.txt", content)
    assert boxes(read_dataset(root)) == [("0", BOX)]


def test_yolo_slightly_outside_is_clipped(root):
    text(root / "a.txt", "0 0.5 0.5 1.02 1.001")
    assert boxes(read_dataset(root)) == [("0", [0, 0, 100, 80])]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 30 40 40 40", "pixels"),
        ("1" + ROW[1:], "past the 1 classes"),
        ("0 nan 0.5 0.1 0.1", "not a row"),
        ("0 0.5", "not a row"),
    ],
)
def test_a_wrong_yolo_row_is_named_by_file_and_line(root, row, cause):
    text(root / "a.txt", f"{ROW}\n\n{row}\n")
    text(root / "classes.txt", "cat")
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{cause}"):
        read_dataset(root)


def test_each_yolo_folder_has_its_own_classes_txt(tmp_path):
    for split, names in {"train": "cat\r\ndog\r\n", "val": "dog\ncat"}.items():
        picture(tmp_path / f"images/{split}/a.jpg")
        text(tmp_path / f"labels/{split}/a.txt", ROW)
        text(tmp_path / f"labels/{split}/classes.txt", names)
    assert boxes(read_dataset(tmp_path)) == [("cat", BOX), ("dog", BOX)]


def test_class_names_in_yaml_are_kept_as_typed(root):
    text(root / "a.txt", ROW)
    text(root / "data.yaml", "names: [no, 1, 1.50, null, 猫, K, k]")
    assert read_dataset(root).classes == ("no", "1", "1.50", "null", "猫", "K", "k")


def test_undeclared_names_that_differ_in_case_or_spaces_are_one_class(root):
    voc(root / "a.xml", voc_object("Cat") + voc_object(" cat ", [1, 1, 5, 5]))
    dataset = read_dataset(root)
    assert [name for name, _ in boxes(dataset)] == ["Cat", "Cat"]
    assert "' cat ' was read as 'Cat'" in messages(dataset)


@pytest.mark.parametrize("filename", ["a", "b.jpg"])
def test_voc_as_published(root, filename):
    picture(root / "b.jpg")
    part = voc_object("head", [1, 1, 5, 5]).replace("object", "part")
    objects = voc_object(box=["10.0", 20, 50.0, " 60 "], more=part) + voc_object(
        box=[1, 2, 3, 4], more="<difficult>1</difficult>"
    )
    voc(root / "a.xml", objects, filename, size=(0, 0))
    dataset = read_dataset(root)
    assert (boxes(dataset), dataset.problems) == ([("cat", BOX), ("cat", [1, 2, 3, 4])], [])
    sample = dataset.samples[0]
    assert (sample.path, sample.width, sample.ignored.tolist()) == (str(root / "a.jpg"), 100, [False, True])


def test_swapped_hollow_and_repeated_boxes(root):
    picture(root / "b.jpg")
    voc(
        root / "a.xml",
        voc_object(box=[50, 60, 10, 20]) + voc_object() + voc_object("dog") + voc_object(box=[5, 5, 5, 9]),
    )
    voc(root / "b.xml", voc_object(box=[200, 5, 300, 9]))
    dataset = read_dataset(root)
    assert boxes(dataset) == [("cat", BOX), ("dog", BOX)]
    assert kinds(dataset, root) == {"a.jpg": "boxed", "b.jpg": "unlabeled"}
    for what in (
        "a.jpg had their corners swapped",
        "a.jpg were exact",
        "a.jpg have no area",
        "b.jpg have no area",
    ):
        assert f"1 box(es) of {what}" in messages(dataset)


@pytest.mark.parametrize(
    ("size", "box", "expected"),
    [((200, 160), [20, 40, 100, 120], [BOX]), ((20, 20), BOX, [BOX]), ((70, 300), BOX, [])],
    ids=["image was shrunk", "size is wrong", "cannot be known"],
)
def test_a_wrong_recorded_size_is_reported(root, size, box, expected):
    dataset = read_dataset(voc(root / "a.xml", voc_object(box=box), size=size))
    assert [box for _, box in boxes(dataset)] == expected
    assert dataset.samples[0].kind == ("boxed" if expected else "unlabeled")
    assert f"{root / 'a.jpg'}: The image is 100×80" in messages(dataset)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_land_on_their_object_whichever_frame_was_recorded(tmp_path, orientation, suffix):
    stored = Image.new("L", (100, 80))
    stored.paste(255, (8, 16, 48, 32))
    stored.save(tmp_path / f"a.{suffix}", exif=exif(orientation))
    upright = load_image(tmp_path / f"a.{suffix}")
    lit = list(upright.point(lambda value: 255 * (value > 128)).getbbox())
    assert upright.size == (80, 100)
    for size, box in (((100, 80), [8, 16, 48, 32]), ((80, 100), lit)):
        (sample,) = read_dataset(voc(tmp_path / "a.xml", voc_object(box=box), size=size)).samples
        assert ((sample.width, sample.height), sample.boxes.tolist()) == (upright.size, [lit])


def test_a_corrupt_image_is_named_and_the_rest_is_read(root):
    text(root / "b.jpg", "not a picture")
    text(root / "a.txt", ROW), text(root / "b.txt", ROW)
    dataset = read_dataset(root)
    assert (kinds(dataset, root), dataset.unreadable) == ({"a.jpg": "boxed"}, [str(root / "b.jpg")])


@pytest.mark.parametrize("form", ["cvat", "darknet", "voc", "labelme"])
def test_one_public_data_set_in_each_of_its_forms(real_data, form):
    truth = read_dataset(real_data / "formats/coco")
    by_path = {each.path: each for each in truth.samples}
    dataset = read_dataset(real_data / "formats" / form)
    assert len(dataset.of_kind("boxed")) == (10 if form == "labelme" else 100)
    for sample in dataset.of_kind("boxed"):
        other = by_path[sample.path]
        nearest = abs(sample.boxes[:, None] - other.boxes).max(2).argmin(1)
        np.testing.assert_allclose(sample.boxes, other.boxes[nearest], atol=0.01)
        assert sorted(nearest) == list(range(len(other.boxes)))
        assert [dataset.classes[at] for at in sample.labels] == [
            truth.classes[at] for at in other.labels[nearest]
        ]


def test_what_cannot_be_seen_makes_no_new_class_and_a_blank_one_is_refused(root):
    shapes = [
        {"label": name, "points": [[0, 0], [5, at + 1]]}
        for at, name in enumerate(["sea lion", "sea\xa0lion\0"])
    ]
    assert read_dataset(dump(root / "a.json", {"shapes": shapes})).classes == ("sea lion",)
    with pytest.raises(InputError, match="blank class"):
        read_dataset(labelme_shape(root, label=" ", points=DIAMOND))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda root: coco(root / "x.json", {"a.jpg": [[0.1, 0.25, 0.4, 0.5]]}), r"x\.json: .* fractions"),
        (lambda root: voc(root / "a.xml", voc_object(box=[0.1, 0.25, 0.5, 1])), r"a\.xml: .* fractions"),
        (lambda root: coco(root / "x.json", {"a.jpg": [{"bbox": BOX, "bbox_mode": 2}]}), "bbox_mode 2"),
        (lambda root: coco_mask(root, [9000, 5]), "mask is broken"),
        (lambda root: text(root / "a.txt", "10 20 50 60 1"), r"a\.txt, line 1: .* is not YOLO"),
        (lambda root: text(root / "a.txt", "0 .75 .75 .25 .25 .7 .7 .8 .8"), r"a\.txt, line 1: .*kpt_shape"),
        (lambda root: text(root / "a.txt", "0 .5 .5 .7 .7 .2 .3 .8 .3 .5 .8\n" * 10), "kpt_shape"),
        (lambda root: studio_regions(root, region(labels=["cat"], sequence=[PLACE])), "tracks in a video"),
    ],
)
def test_numbers_that_are_not_what_they_seem_are_refused(root, make, cause):
    make(root)
    with pytest.raises(InputError, match=cause):
        read_dataset(root)


def test_one_speck_in_a_corner_is_no_sign_of_fractions(root):
    assert len(boxes(read_dataset(coco(root / "x.json", {"a.jpg": [BBOX, [0.1, 0.1, 0.5, 0.5]]})))) == 2


@pytest.mark.parametrize("count", [1, 50])
def test_rotated_boxes_are_not_taken_for_poses(root, count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        turns = rng.uniform(0, math.tau, (count, 1)) + np.array([0, 1, math.pi, math.pi + 1])
        points = rng.uniform(0.2, 0.8, (count, 1, 2)) + 0.1 * np.stack([np.cos(turns), np.sin(turns)], 2)
        np.savetxt(root / "a.txt", np.c_[np.zeros(count), points.reshape(count, 8)], "%g")
        expected = np.hstack([points.min(1), points.max(1)]) * [100, 80, 100, 80]
        np.testing.assert_allclose(read_dataset(root).samples[0].boxes, expected, atol=0.01)


@pytest.mark.parametrize(
    ("ends", "scores"),
    [(["1", "0"], None), (["1.0", "2.0"], None), (["1", "0.5"], [1, 0.5]), (["0.9 7", "0.5 1"], [0.9, 0.5])],
)
def test_a_track_id_is_no_score(root, ends, scores):
    text(root / "a.txt", f"{ROW} {ends[0]}\n1{ROW[1:]} {ends[1]}")
    dataset = read_dataset(root)
    found = dataset.samples[0].scores
    assert (boxes(dataset), found if found is None else found.tolist()) == ([("0", BOX), ("1", BOX)], scores)


def test_labelmes_groups_are_one_object_and_its_ignored_regions_are_crowds(root):
    shapes = [
        {"label": "cat", "group_id": 0, "points": [[10, 20], [20, 30]]},
        {"label": "dog", "group_id": 0, "points": [[1, 2], [3, 4]]},
        {"label": "cat", "group_id": 0, "points": [[40, 50], [50, 60]]},
        {"label": "cat", "group_id": 1, "points": [[5, 6], [7, 8]]},
        {"label": "__ignore__", "points": [[60, 0], [90, 9]]},
    ]
    dataset = read_dataset(dump(root / "a.json", {"shapes": shapes}))
    assert boxes(dataset)[:3] == [("cat", BOX), ("dog", [1, 2, 3, 4]), ("cat", [5, 6, 7, 8])]
    assert boxes(dataset)[3:] == [("cat", [60, 0, 90, 9]), ("dog", [60, 0, 90, 9])]
    assert (dataset.classes, dataset.samples[0].crowd.tolist()) == (("cat", "dog"), [0, 0, 0, 1, 1])


CAT = {"label": "cat", "points": [BOX[:2], BOX[2:]]}
HEAD = {"label": "head", "shape_type": "point", "points": [[5, 5]]}
CVAT_HEAD = '<points label="head" points="5,5"/>'
STUDIO_HEAD = region(x=5, y=5, width=0.5, keypointlabels=["head"])
# a.jpg has a box and something else, and b.jpg only that.
NOT_BOXES = {
    "labelme point": lambda root: (
        dump(root / "a.json", {"shapes": [CAT, HEAD]}),
        dump(root / "b.json", {"shapes": [HEAD]}),
    ),
    "labelme flag": lambda root: (
        dump(root / "a.json", {"shapes": [CAT], "flags": {"head": True, "tail": False}}),
        dump(root / "b.json", {"shapes": [], "flags": {"head": True}}),
    ),
    "cvat point": lambda root: cvat(
        root / "x.xml",
        cvat_image("a.jpg").replace("<box", CVAT_HEAD + "<box") + cvat_image("b.jpg", CVAT_HEAD),
    ),
    "coco label": lambda root: coco(
        root / "x.json",
        {"a.jpg": [{"bbox": BBOX, "category_id": 2}, {}], "b.jpg": [{"bbox": []}]},
        ["head", "cat"],
    ),
    "studio point": lambda root: dump(
        root / "x.json",
        [
            {"data": {"image": "a.jpg"}, "annotations": [{"result": [STUDIO_HEAD, region()]}]},
            {"data": {"image": "b.jpg"}, "annotations": [{"result": [region(choices=["head"])]}]},
        ],
    ),
}


@pytest.mark.parametrize("kind", NOT_BOXES)
def test_what_is_no_box_is_counted_and_makes_no_class_and_no_empty_image(root, kind):
    picture(root / "b.jpg"), NOT_BOXES[kind](root)
    dataset = read_dataset(root)
    assert (dataset.classes, boxes(dataset)) == (("cat",), [("cat", BOX)])
    assert kinds(dataset, root) == {"a.jpg": "boxed", "b.jpg": "unlabeled"}
    assert len(dataset.problems) == 1 and ": 2 point(s)" in messages(dataset)


def test_camera_traps_label_whole_images(root):
    picture(root / "b.jpg"), picture(root / "c.jpg")
    classes = [{"id": 0, "name": "empty"}, {"id": 1, "name": "deer"}]
    coco(root / "x.json", {"a.jpg": [BBOX], "b.jpg": [{"category_id": 0}], "c.jpg": [{}]}, classes)
    dataset = read_dataset(root)
    assert list(kinds(dataset, root).values()) == ["boxed", "empty", "tagged"]
    assert (dataset.classes, dataset.category_ids, dataset.samples[2].tags) == (("deer",), {1: 0}, (0,))


@pytest.mark.parametrize("clue", ["contributor", "another image", "percent"])
def test_upright_boxes_are_not_turned_again(tmp_path, clue):
    for name in "ab":
        picture(tmp_path / f"{name}.jpg", exif=exif(6))
    low = {"b.jpg": [[10, 70, 20, 25]]} if clue == "another image" else {}
    file = coco(tmp_path / "x.json", {"a.jpg": [BBOX]} | low)
    if clue == "contributor":
        dump(file, json.loads(file.read_text()) | {"info": {"contributor": "Label Studio"}})
    elif clue == "percent":
        studio_regions(tmp_path, region(x=12.5, y=20, width=50, height=40, rectanglelabels=["cat"]))
    assert [box for _, box in boxes(read_dataset(file))] == [BOX] + [[10, 70, 30, 95]] * len(low)
