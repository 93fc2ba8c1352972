import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from predictors.colours import BLUE, GREEN, RED, run, scene, write_truth, write_video
from pycocotools.coco import COCO

import fewbox
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.images import list_images
from fewbox.datasets.read import read_dataset


def test_predict_writes_a_whole_coco_file(photos):
    assert run("predict colours photos/a photos/b --out found.json") == 0
    coco = COCO("found.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a/1.png", "b/1.png", "b/2.png"]
    rows = [
        (coco.cats[a["category_id"]]["name"], a["bbox"], round(a["score"], 3)) for a in coco.anns.values()
    ]
    assert rows == [("red", [10, 20, 30, 40], 0.9), ("green", [50, 10, 40, 20], 0.6)]
    assert run("predict colours photos --out found.json --threshold 0.3 --overwrite") == 0
    assert len(COCO("found.json").anns) == 3


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "cvat", "labelme"])
def test_predictions_come_back_from_each_format_as_a_models(photos, colours, format):
    out = "found" + ("" if FORMATS[format].per_image else FORMATS[format].suffix)
    fewbox.predict(colours, photos, out=out, format=format)
    boxed = [each for each in read_dataset(out, images=photos).samples if len(each.boxes)]
    np.testing.assert_allclose([each.boxes[0] for each in boxed], [RED, GREEN], atol=0.01)
    np.testing.assert_allclose([each.scores[0] for each in boxed], [0.9, 0.6], atol=1e-4)


def test_a_corrupt_image_is_named_and_the_rest_are_done(photos, capsys, caplog):
    (photos / "a" / "0.jpg").write_bytes(b"not an image")
    assert run("predict colours photos --out found.json --draw drawn") == 1
    assert "0.jpg" in capsys.readouterr().err + caplog.text
    assert len(COCO("found.json").imgs) == len(list(Path("drawn").rglob("*.jpg"))) == 3


def test_each_image_has_its_own_drawing_and_drawings_are_not_inputs(photos):
    for _ in range(2):
        assert run("predict colours photos --out found.json --draw photos/drawn --overwrite") == 0
    drawings = sorted((photos / "drawn").rglob("*.jpg"))
    assert [each.as_posix() for each in drawings] == [f"photos/drawn/{n}.jpg" for n in ("a/1", "b/1", "b/2")]
    dark = [np.asarray(Image.open(each)).max(-1).min() < 50 for each in drawings]  # the rim of a box
    assert dark == [True, True, False]


def test_drawings_never_replace_the_originals(photos):
    scene((96, 64), red=RED).save(photos / "own.jpg")
    before = (photos / "own.jpg").read_bytes()
    assert run("predict colours photos --out found.json --draw photos --overwrite") == 2
    assert (photos / "own.jpg").read_bytes() == before


def test_predictions_never_replace_the_labels_in_the_folder_of_images(photos):
    write_truth(labels := photos / "annotations.json", {"a/1.png": {"red": RED}})
    before = labels.read_bytes()
    assert run("predict colours photos --out photos --overwrite") == 2
    assert labels.read_bytes() == before


@pytest.mark.parametrize("corrected", ["a/1.txt", "b/2.txt"], ids=["edited", "added"])
def test_corrected_pre_labels_are_kept_and_read(photos, corrected):
    line = "predict colours photos --format yolo --out photos/pre --overwrite"
    assert (run(line), run(line)) == (0, 0)
    (file := photos / "pre/labels/train" / corrected).write_text("2 0.5 0.5 0.5 0.5")
    assert (run(line), file.read_text()) == (2, "2 0.5 0.5 0.5 0.5")
    labels = [label for each in read_dataset(photos / "pre").samples for label in each.labels]
    assert sorted(labels) == ([1, 2] if "a/1" in corrected else [0, 1, 2])


@pytest.mark.parametrize("format", FORMATS)
def test_outputs_in_a_data_folder_do_not_change_what_it_holds(photos, colours, format):
    fewbox.predict(colours, photos, out="photos/first.json")
    assert len(list_images([photos])) == 3
    write_truth("photos.json", {"a/1.png": {"cat": RED}})  # beside the folder
    before = fewbox.check(photos)
    assert before.classes == {"cat": 1}
    fewbox.predict(colours, photos, out="photos/found", format=format, draw="photos/drawn")
    assert fewbox.check(photos) == before
    Path("photos.json").rename("photos/truth.json")
    fewbox.convert(photos, to=format, out="photos/copy")
    assert fewbox.check(photos) == before


def test_drawings_and_links_are_no_class_folders(photos, colours):
    fewbox.predict(colours, photos, out="photos/pre", format="yolo", draw="photos/drawn")
    assert fewbox.check(photos).classes == {"a": 1, "b": 2}


def test_the_images_of_an_output_are_not_replaced_while_they_are_inputs(photos, colours):
    fewbox.predict(colours, photos, out="pre", format="yolo")
    with pytest.raises(fewbox.InputError, match="is an input"):
        fewbox.predict(colours, "pre/images", out="pre", format="yolo", overwrite=True)


@pytest.mark.latin_1
def test_an_image_named_in_latin_1_is_named_and_the_rest_are_done(photos, colours):
    scene((96, 64)).save(odd := os.fsdecode(b"photos/caf\xe9.png"))
    written = fewbox.predict(colours, photos, out="found.json", draw="drawn")
    assert (written.unreadable, len(COCO("found.json").imgs)) == ([os.path.abspath(odd)], 3)


def test_a_large_image_is_taken_whole_and_tiles_are_mentioned(colours, capsys, caplog):
    scene((960, 400), red=(100, 100, 500, 300), green=(700, 300, 704, 304)).save("large.png")
    assert fewbox.predict(colours, "large.png", out="whole.json").dataset.samples[0].labels.tolist() == [0]
    assert "--tile" in capsys.readouterr().err + caplog.text
    assert 1 in fewbox.predict(colours, "large.png", out="tiled.json", tile=True).dataset.samples[0].labels


def test_video(colours):
    write_video("clip.mov", [scene((96, 64), (20 * n, 20 * n, 99), red=(n, 8, 60, 40)) for n in range(12)])
    samples = fewbox.predict(colours, "clip.mov", out="a.json", video_stride=5, draw="drawn").dataset.samples
    assert [each.boxes[0, 0] for each in samples] == pytest.approx([0, 5, 10])
    assert len(list(Path("drawn").glob("*.jpg"))) == 3
    picks = fewbox.suggest(colours, "clip.mov", out="next.json", count=2, video_stride=5).dataset.samples
    assert sorted(Path(each.path) for each in picks) == sorted(Path("next-frames").absolute().glob("*.jpg"))
    fewbox.suggest(colours, "clip.mov", out="next.json", count=1, video_stride=20, overwrite=True)
    assert all(Path(each.path).exists() for each in picks)  # a person's labels may refer to them
    assert len(list_images(["."], stride=20)) == 1


def test_descend_names_inner_nodes(untrained, shapes, tmp_path):
    tree = {"names": ["part", "bolt", "nut", "washer"], "parents": [-1, 0, 0, 0], "ids": [""] * 4}
    found = fewbox.predict(untrained(tree=tree), shapes, out=tmp_path / "a.json", descend=True, threshold=0)
    assert "part" in {found.dataset.classes[label] for each in found.dataset.samples for label in each.labels}


def test_eval_matches_classes_by_name_and_counts_a_missing_one_as_missed(photos, colours, capsys):
    write_truth("photos/truth.json", {"b/1.png": {"Green": GREEN, "pink": BLUE}, "a/1.png": {"blue": BLUE}})
    assert run("eval photos/truth.json --model colours --json --report report.html") == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["per_class"] == pytest.approx({"Green": 1, "pink": 0, "blue": 1})
    assert scores["AP"] == pytest.approx(2 / 3)
    assert "pink" in Path("report.html").read_text()

    fewbox.predict(colours, photos, out="found.json", threshold=0)
    (photos / "a" / "1.png").unlink()
    assert fewbox.evaluate("photos/truth.json", detections="found.json").to_json() == scores


def test_eval_takes_the_validation_split(colours):
    for split, box in {"train": BLUE, "valid": RED}.items():
        Path("data", split).mkdir(parents=True)
        scene((96, 64), red=RED).save(f"data/{split}/1.png")
        write_truth(f"data/{split}/_annotations.coco.json", {"1.png": {"red": box}})
    assert pytest.approx(1) == fewbox.evaluate("data", model=colours).AP
    assert fewbox.evaluate("data", model=colours, split="train").AP == 0


@pytest.mark.parametrize("kept_bytes", [0, 100, None], ids=["no header", "truncated", "gone"])
def test_eval_refuses_an_image_that_cannot_be_read(photos, colours, kept_bytes):
    write_truth("photos/truth.json", {"a/1.png": {"red": RED}, "b/2.png": {"red": RED}})
    image = photos / "b" / "2.png"
    image.unlink() if kept_bytes is None else image.write_bytes(image.read_bytes()[:kept_bytes])
    with pytest.raises(fewbox.InputError, match=r"2\.png"):
        fewbox.evaluate("photos/truth.json", model=colours)


def test_eval_does_not_take_a_models_boxes_for_the_truth(photos, colours):
    write_truth("photos/truth.json", {"a/1.png": {"red": RED}}, score=0.9)
    with pytest.raises(fewbox.InputError, match="--model-boxes"):
        fewbox.evaluate("photos/truth.json", model=colours)


def test_mistakes_and_work_on_annotations_need_no_torch(photos):
    write_truth("photos/truth.json", {"a/1.png": {"red": RED}})
    write_truth("photos/cats.json", {"a/1.png": {"cat": RED}})
    for name in ("taken", "taken.onnx", "taken.xml", "weights.bin"):
        Path(name).write_text("mine")
    answers = {
        "check photos/truth.json": '"boxes": 1',
        "convert photos/truth.json --to voc --out voc": "1 boxes on 1 images",
        "eval photos/truth.json --detections voc": "100.0",
        "convert photos/truth.json --to coco --out photos/truth.json --overwrite": "never rewritten",
        "eval photos/truth.json": "one of --model",
        "eval photos/cats.json --model colours": "None is in both",
        "eval photos/truth.json --model colours --report taken": "already exists",
        "predict taken photos --out new": "not a fewbox model",
        "predict colours nowhere --out new": "does not exist",
        "predict colours --out new": "no images",
        "predict colours photos --out taken": "already exists",
        "predict colours photos --out taken/new": "not a folder",
        "predict colours photos --out new --draw photos": "is an input",
        "predict colours photos --out new --draw new": "its own path",
        "predict colours photos --out new --format pdf": "no format 'pdf'",
        "predict colours photos --out new.json --format voc": "voc is written as a folder",
        "predict colours photos --out new.xml --format coco": "written as a .json file",
        "predict colours photos --out new.mp4": "ends in .mp4",
        "predict colours photos --out new --draw new.mp4": "Give a folder",
        "predict colours photos --out new --draw new.webm": "ends in one of .mp4",
        "predict colours photos --out new --track": "is an image",
        "predict colours photos --out new --classes red pink": "no class 'pink'",
        "predict colours photos --out new --class-thresholds red 7": "from 0 to 1",
        "predict colours photos --out new --threshold 0.2 --min-recall 0.9": "Give one of them",
        "predict colours photos --out new --val photos": "only for --min-recall",
        "predict taken.onnx photos --out new": "not a file that `fewbox export` wrote",
        "predict taken.xml photos --out new": "taken.bin is missing",
        "export taken.onnx --out new.onnx": "an export itself",
        "export colours --out new.onnx --no-nms": "Add --size",
        "export colours --out new.onnx --size 640 0": "Each side",
        "export colours --out new.onnx --int8": "no images",
        "export colours --out weights.xml --overwrite": "weights.bin already exists",
        "predict colours photos --out photos/truth.json --overwrite": "did not write it",
        "predict colours photos --out photos --format labelme --overwrite": "did not write it",
        "suggest colours photos --count 1 --out photos/cats.json --overwrite": "did not write it",
        "eval photos/truth.json --model colours --report taken --overwrite": "did not write it",
        "export colours --out taken.onnx --overwrite": "did not write it",
        "import-darknet a.cfg a.weights --out colours --overwrite": "did not write it",
        "tree cat dog --out taken --overwrite": "did not write it",
        "split photos --out photos --overwrite": "holds the data set",
        "predict colours photos --out new --threshold 50": "from 0 to 1",
        "predict colours photos --out new --tile-size 0": "32 pixels or more",
        "predict colours photos --out new --descend": "needs a class tree",
        "suggest colours photos --out new --count 0": "1 or more",
        "suggest colours photos/a --out new --count 1 --labeled photos/truth.json": "labeled already",
        "export colours --out new": "ends in .onnx",
    }
    script = """
import sys
from fewbox.cli import main
sys.stderr = sys.stdout
for line in sys.argv[1:]:
    print("status", main(line.replace("check", "check --json").split()), "torch" in sys.modules, end="\\0")
"""
    output = subprocess.run([sys.executable, "-c", script, *answers], capture_output=True, text=True).stdout
    for at, (text, expected) in enumerate(zip(output.split("\0")[:-1], answers.values(), strict=True)):
        assert expected in text and text.endswith(f"status {0 if at < 3 else 2} False")
    assert Path("taken").read_text() == "mine" and not Path("new").exists()
