"""CSV files of boxes and of tags."""

import csv
from dataclasses import replace

import av
import numpy as np
import pytest
from datasets.builders import BBOX, BOX, boxes, coco, kinds, picture, text

from fewbox.core.errors import InputError
from fewbox.datasets.check import check
from fewbox.datasets.dataset import Dataset, Kind, Sample
from fewbox.datasets.detections import read_detections
from fewbox.datasets.read import read_dataset
from fewbox.datasets.tags import read_tags
from fewbox.datasets.write import write_dataset

HEADER = "filename,xmin,ymin,xmax,ymax,class\n"


@pytest.fixture
def root(tmp_path):
    picture(tmp_path / "a.jpg")
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\n\na.jpg,100,80,cat,10,20,50,60\n",
        "a.jpg,100,80,cat,10,20,50,60",
        "C:\\shots\\a.jpg,10,20,50,60,cat\r\n",
        "Week 3,,,,,\na.jpg,10,20,50,60,cat",
        "\ufeffWeek 3\nLabel;X min;Y min;X max;Y max;File name\ncat;10,0;20,000;50;60;a.jpg",
        "id\timage_id\tx1\ty1\tx2\ty2\tclass_id\tclass_name\n7\ta\t10\t20\t5e1\t60\t3\tcat",
        "image,class,left,top,right,bottom,width,height\na.jpg,cat,10,20,50,60,40,40",
    ],
)
def test_a_table_with_corners_is_boxes_and_never_tags(root, table):
    file = text(root / "x.csv", table)
    for dataset in (read_dataset(file), read_dataset(root)):
        assert (dataset.format, boxes(dataset), dataset.problems) == ("csv", [("cat", BOX)], [])
    with pytest.raises(InputError, match="holds boxes and not tags"):
        read_tags(file)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("a.jpg,3,10,20,50,60", "has no header"),
        ("image,label,x,y,w,h\na.jpg,cat,10,20,40,40", "not clear what its numbers are"),
        ('image,label,bbox\na.jpg,cat,"[10, 20, 40, 40]"', "not clear what its numbers are"),
        ("image,xmin,ymin,xmax,ymax\na.jpg,10,20,50,60", "no column of their classes"),
        (HEADER + "a.jpg,0.1,0.25,0.5,0.75,cat", "fractions"),
        (HEADER + "\na.jpg,10,20,n/a,60,cat", "line 3: xmax is 'n/a'"),
        (HEADER + 'a.jpg,10,20,"1,050",60,cat', "line 2: xmax is '1,050'"),
        ("a.jpg;1.100;20;1.130;60;cat", "line 1: xmin is '1.100', where '.' may mark thousands"),
        ("a.jpg\t10,5\t20\t1.130\t60\tcat", "line 1: xmax is '1.130', where '.' may mark thousands"),
        (HEADER + "a.jpg,10,20,50", "line 2: ymax is missing"),
        (HEADER + "a.jpg,10,20,50,60,cat\n,1,2,3,4,dog", "line 3 names no image"),
        (HEADER + "a.jpg,10,20,50,60,cat, wild", "line 2 has more cells"),
        ("filename,cat,dog\na.jpg,1,0\nb.jpg,n/a,1", "line 3: cat is 'n/a'"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(root, table, cause):
    with pytest.raises(InputError, match=rf"x\.csv.*{cause}"):
        check(text(root / "x.csv", table))


def test_classes_named_like_coordinates_are_tags(root):
    result = check(text(root / "x.csv", "filename,box,left,right,x\na.jpg,1,1,0,0"))
    assert (result.tagged, result.classes) == (1, {"box": 1, "left": 1})


def test_predictions_in_another_format_do_not_displace_a_table_of_labels(root):
    found = coco(root / "found.json", {"a.jpg": [{"bbox": BBOX, "score": 0.5}]}, ["dog"])
    text(found, found.read_text().replace('"width"', '"drawn_by_model": true, "width"'))
    text(root / "x.csv", HEADER + "a.jpg,10,20,50,60,cat")
    assert boxes(read_dataset(root)) == [("cat", BOX)]


def test_roboflows_tables_of_classes_are_tags(tmp_path):
    for split, row in {"train": "1, 0", "valid": "1, 1"}.items():
        picture(tmp_path / split / "a.jpg")
        text(tmp_path / split / "_classes.csv", f"filename, bolt, nut\na.jpg, {row}\n")
    assert check(tmp_path).classes == check(tmp_path / "train").classes == {"bolt": 1}
    assert read_tags(tmp_path, split="val").classes == ("bolt", "nut")


def sample(path, **more):
    flags = np.zeros(1, bool)
    return Sample(str(path), Kind.BOXED, 100, 80, np.array([BOX], float), np.array([0]), flags, flags, **more)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_labels_have_tensorflows_columns_and_only_images_that_were_seen(root):
    empty, unseen = (str(picture(root / name)) for name in ("b.jpg", "c.jpg"))
    samples = [sample(root / "a.jpg"), Sample(empty, Kind.EMPTY, 100, 80), Sample(unseen, Kind.UNLABELED)]
    write_dataset(Dataset(("cat",), samples), "csv", root / "x.csv")
    assert [",".join(row[:8]) for row in rows(root / "x.csv")] == [
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        "a.jpg,100,80,cat,10,20,50,60",
        "b.jpg,100,80,,,,,",
    ]
    assert list(kinds(read_dataset(root / "x.csv"), root).values()) == ["boxed", "empty", "unlabeled"]


def test_a_models_boxes_have_their_frame_and_its_time(root):
    clip = root / "clip.mp4"
    with av.open(clip, "w") as container:
        stream = container.add_stream("mpeg4", 20, width=100, height=80)
        for _ in range(6):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((80, 100, 3), np.uint8))))
        container.mux(stream.encode())
    found = [sample(path, scores=np.array([0.75])) for path in (root / "a.jpg", f"{clip}#frame=5")]
    found.append(Sample(f"{clip}#frame=0", Kind.EMPTY, 100, 80, scores=np.zeros(0)))
    write_dataset(Dataset(("cat",), found), "csv", root / "x.csv")
    assert [",".join(row) for row in rows(root / "x.csv")] == [
        "image,frame,seconds,track,class,score,left,top,right,bottom",
        f"{root}/a.jpg,,,,cat,0.75,10,20,50,60",
        f"{clip},5,0.25,,cat,0.75,10,20,50,60",
        f"{clip},0,0,,,,,,,",
    ]
    again = read_dataset(root / "x.csv")
    assert [(each.path, each.scores.tolist()) for each in again.samples] == [
        (each.path, each.scores.tolist()) for each in found
    ]
    assert list(map(len, read_detections(root / "x.csv", again))) == [1, 1, 0]


@pytest.mark.parametrize("name", ["=1+1", "+a", "-1", "@a", "'=a", "'a"])
@pytest.mark.parametrize("scores", [None, np.ones(1)])
def test_no_name_becomes_a_formula_and_each_comes_back(tmp_path, name, scores):
    dataset = Dataset((name,), [sample(f"{name}.jpg", scores=scores)])
    write_dataset(dataset, "csv", tmp_path / "x.csv")
    assert not [cell for cell in rows(tmp_path / "x.csv")[1] if cell.startswith(tuple("=+-@"))]
    again = read_dataset(tmp_path / "x.csv", need_images=False)
    assert (again.samples[0].path, boxes(again)) == (f"{name}.jpg", [(name, BOX)])


def test_a_public_data_set_and_its_export_have_the_same_boxes(real_data, tmp_path):
    truth = read_dataset(real_data / "nwpu", split="train")
    write_dataset(truth, "csv", tmp_path / "x.csv")
    again = read_dataset(tmp_path / "x.csv")
    assert [each.path for each in again.samples] == [each.path for each in truth.samples]
    inside = [
        replace(each, boxes=each.boxes.clip(0, [each.width, each.height] * 2)) for each in truth.samples
    ]
    assert boxes(again) == boxes(replace(truth, samples=inside))
