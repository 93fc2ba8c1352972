"""What a result can do, and which boxes it holds."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from predictors.colours import BLUE, GREEN, RED, assert_boxes, read_table, run, scene, write_truth
from torchvision.ops import batched_nms

import fewbox
from fewbox.datasets.dataset import Kind, Sample
from fewbox.evaluation.curves import threshold_for
from fewbox.predictors.overlaps import find_overlaps

TREE = {"names": ["dog", "cat", "terrier", "pug"], "parents": [-1, -1, 0, 0], "ids": [""] * 4}


class Fixed(fewbox.Predictor):
    """Finds the same (name, score, box) rows in each image."""

    def __init__(self, *rows, **facts):
        self.rows, self.classes = rows, tuple(dict.fromkeys(name for name, *_ in rows))
        vars(self).update(facts)

    def detect(self, samples, threshold=0):
        names, scores, boxes = map(np.array, zip(*self.rows, strict=True))
        labels = np.array(list(map(self.classes.index, names)))
        found = fewbox.Detections(boxes.astype(float), scores, labels, self.classes, (96, 64))
        return (found[scores >= threshold] for _ in samples)


@pytest.fixture
def found(colours):
    scene((96, 64), red=RED, green=GREEN, blue=BLUE).save("a.png")
    return fewbox.load(colours).predict("a.png", 0.1)


def test_a_result_is_filtered_sliced_and_counted(found):
    assert_boxes(found[found.scores > 0.5], red=RED, green=GREEN)
    assert_boxes(found[1:].only("blue", "red"), blue=BLUE)
    assert [each.names for each in found] == [["red"], ["green"], ["blue"]]
    assert found[[0, 0, -1]].counts() == {"red": 2, "blue": 1}
    assert (found[:0].rows(), found[:0].crops(), len(found[:0].to_supervision())) == ([], [], 0)
    with pytest.raises(fewbox.InputError, match="no class 'pink'"):
        found.only("pink")


def test_a_result_knows_its_image(found):
    assert (found.path, found.size, found.frame, found.seconds) == ("a.png", (96, 64), None, None)
    assert [crop.getcolors() for crop in found[:2].crops()] == [[(1200, (255, 0, 0))], [(800, (0, 255, 0))]]
    assert found[0].crops(margin=15)[0].size == (55, 59)  # cut at the left and the bottom
    changed = (np.asarray(found.draw()) != np.asarray(Image.open("a.png"))).any(-1)
    assert changed[40, 10] and not changed[62, 94]
    assert Image.open(io.BytesIO(found._repr_jpeg_())).size == (96, 64)


def test_supervision_reads_a_result(found):
    theirs = found.to_supervision()
    assert theirs[theirs.area > 500]["class_name"].tolist() == ["red", "green"]
    assert theirs.confidence == pytest.approx([0.9, 0.6, 0.4])


def test_the_table_has_the_rows_and_tells_an_empty_image_from_an_unread_one(photos, colours):
    (photos / "b" / "3.png").write_bytes(b"broken")
    written = fewbox.predict(colours, photos, out="found.csv")
    red, green, empty = read_table("found.csv")
    (row,) = fewbox.load(colours).predict(red["image"]).rows()
    assert list(red) == list(row) == "image frame seconds track class score left top right bottom".split()
    assert list(red.values())[1:] == ["", "", "", "red", "0.9", "10", "20", "40", "60"]
    assert list(row.values())[1:] == [None, None, None, "red", pytest.approx(0.9), *RED]
    assert (green["class"], empty["class"], empty["image"][-5:]) == ("green", "", "2.png")
    assert [len(each.boxes) for each in written.dataset.samples if each.is_annotated] == [1, 1, 0]


def test_a_class_is_no_formula_in_the_table(photos):
    written = fewbox.predict(Fixed(("=1+1", 0.9, RED)), photos / "a", out="found.csv")
    assert read_table("found.csv")[0]["class"] == "'=1+1"
    assert written.dataset.classes == ("=1+1",)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--classes Green blue", ["green"]),
        ("--class-thresholds blue 0.4 red 0.95", ["blue", "green"]),
        ("--threshold 0.8 --class-thresholds green 0.1", ["red", "green"]),
    ],
)
def test_classes_and_their_thresholds(photos, flags, names):
    assert run(f"predict colours photos --out found.csv {flags}") == 0
    assert [row["class"] for row in read_table("found.csv") if row["class"]] == names


def test_a_class_of_a_tree_includes_its_kinds():
    model = Fixed(("terrier", 0.9, RED), ("cat", 0.8, GREEN), ("pug", 0.5, BLUE), tree=TREE)
    assert model.predict(scene((8, 8)), classes=["dog"]).names == ["terrier", "pug"]
    assert model.predict(scene((8, 8)), class_thresholds={"pug": 0.4, "dog": 1}).names == ["cat", "pug"]


def test_an_object_has_one_class_unless_the_labels_have_such_overlaps():
    rows, image = [("dog", 0.9, RED), ("cat", 0.6, (11, 20, 40, 60)), ("cat", 0.5, GREEN)], scene((8, 8))
    assert Fixed(*rows, overlaps=[]).predict(image).scores.tolist() == [0.9, 0.5]
    assert Fixed(*rows, overlaps=[]).predict(image, classes=["cat"]).scores.tolist() == [0.5]
    assert len(Fixed(*rows, overlaps=[]).predict(image, threshold=0)) == 3
    assert len(Fixed(*rows, overlaps=[["cat", "dog"]]).predict(image)) == 3
    assert len(Fixed(*rows).predict(image)) == 3  # a model of 0.1.0

    found = Fixed(*rows).predict(image)
    sample = Sample("", Kind.BOXED).with_detections(found)
    assert find_overlaps([sample], found.classes) == [["dog", "cat"]]
    assert find_overlaps([replace(sample, crowd=found.labels == 0)], found.classes) == []


def test_nms_of_a_mosaic_is_torchvisions():
    random = np.random.default_rng(0)
    corners, labels = random.random((3000, 2)) * (2000, 100), random.integers(0, 2, 3000)
    boxes, scores = np.c_[corners, corners + random.uniform(10, 60, (3000, 2))], np.linspace(1, 0, 3000)
    kept = batched_nms(*map(torch.tensor, (boxes, scores, labels)), 0.3)
    assert (
        fewbox.Detections(boxes, scores, labels, ()).suppressed(0.3).scores.tolist() == scores[kept].tolist()
    )


def test_thresholds_for_a_recall_or_a_precision():
    def curve(right, wrong, objects):
        tp, fp = ([sum(s >= t for s in own) for t in range(1, 100)] for own in (right, wrong))
        return {"objects": objects, "tp": tp, "fp": fp}

    curves = {"nut": curve([90] * 6 + [50] * 3, [60, 20, 20], 10), "bolt": curve([10], [], 1)}
    assert [threshold_for(curves, "nut", "recall", wanted) for wanted in (0.6, 0.9)] == [0.9, 0.5]
    assert [threshold_for(curves, "nut", "precision", wanted) for wanted in (0.9, 1)] == [0.21, 0.61]
    assert threshold_for(curves, "bolt", "recall", 0.9) == 0.1  # 10 of all 11 objects
    with pytest.raises(fewbox.InputError, match=r"the most is 0\.9\."):
        threshold_for(curves, "nut", "recall", 0.95)
    with pytest.raises(fewbox.InputError, match="there are 1"):
        threshold_for({"bolt": curves["bolt"]}, "bolt", "recall", 0.5)


def test_a_recall_is_measured_on_val(photos, capsys):
    for number in range(10):
        scene((96, 64), blue=BLUE).save(f"{number}.png")
    write_truth("truth.json", {f"{number}.png": {"Blue": BLUE} for number in range(10)})
    assert run("predict colours photos/a --out found.csv --min-recall 1") == 2
    assert "--val DATA" in capsys.readouterr().err
    assert run("predict colours photos/a --out found.csv --min-recall 1 --val truth.json") == 0
    assert [row["class"] for row in read_table("found.csv")] == ["red", "blue"]


def test_training_calls_back_and_its_model_keeps_what_selecting_needs(shapes, tiny, tmp_path):
    updates = []
    run = fewbox.train(labeled=shapes, steps=3, out=tmp_path, callback=updates.append, **tiny)
    assert [each.step for each in updates if each.scores is None] == [1, 2, 3]
    assert (updates[-1].done, updates[-1].scores) == (1, run.metrics["val"])
    assert updates[0].values == run.metrics["history"][0]["values"]
    model = fewbox.load(run)
    assert model.overlaps == []
    scored = {name for name, AP in run.metrics["val"]["per_class"].items() if AP >= 0}
    assert {name for name, own in model.curves.items() if own["objects"]} == scored != set()
