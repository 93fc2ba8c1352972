"""Work on annotation files of COCO's size, which are made up, and how soon a command starts."""

import json
import os
import subprocess
import sys
from pathlib import Path

from common import FEWBOX, PEER_PYTHON
from turns import Side, alternate, line

CLASSES, OBJECTS, DETECTIONS = 80, 7, 100  # the last two for each image
WIDTH, HEIGHT = 640, 480
PYCOCOTOOLS = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
run = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
run.evaluate(), run.accumulate(), run.summarize()
"""


def write_truth(path, images):
    """Gives the (N, 4) boxes, and their labels."""
    import numpy as np

    random, count = np.random.default_rng(0), images * OBJECTS
    boxes = np.c_[random.uniform(0, 250, (count, 2)), np.exp(random.uniform(2.5, 5.4, (count, 2)))].round(2)
    labels = random.integers(CLASSES, size=count)
    truth = {
        "info": {},
        "images": [
            {"id": k, "file_name": f"{k}.jpg", "width": WIDTH, "height": HEIGHT} for k in range(images)
        ],
        "categories": [{"id": k, "name": f"class {k}"} for k in range(CLASSES)],
        "annotations": [
            {"id": k + 1, "image_id": k // OBJECTS, "category_id": label, "bbox": box}
            | {"area": round(box[2] * box[3], 2), "iscrowd": 0}
            for k, (box, label) in enumerate(zip(boxes.tolist(), labels.tolist(), strict=True))
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(truth))
    return boxes, labels


def write_detections(path, boxes, labels):
    """Loose copies of the truth, a third of them misnamed."""
    import numpy as np

    random, firsts = np.random.default_rng(1), np.arange(0, len(boxes), OBJECTS).repeat(DETECTIONS)
    rows = firsts + random.integers(OBJECTS, size=len(firsts))
    shifts = random.normal(0, 0.2, (len(rows), 4)).clip(-0.8, 0.8)
    found = (boxes[rows] + shifts * np.tile(boxes[rows, 2:], 2)).round(2)
    named = np.where(random.random(len(rows)) < 1 / 3, random.integers(CLASSES, size=len(rows)), labels[rows])
    scores = random.beta(2, 1 + 40 * np.abs(shifts).mean(1)).round(4)
    columns = zip(*(each.tolist() for each in (rows // OBJECTS, named, found, scores)), strict=True)
    path.write_text(
        json.dumps(
            [dict(zip(("image_id", "category_id", "bbox", "score"), row, strict=True)) for row in columns]
        )
    )


def whole_command(turns, *words):
    for _ in turns:
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def scoring(folder, turns):
    truth, found = folder / "truth.json", folder / "found.json"
    write_detections(found, *write_truth(truth, 5000))
    ours = Side(whole_command, (*FEWBOX, "eval", truth, "--detections", found))
    peer = Side(whole_command, (PEER_PYTHON, "-c", PYCOCOTOOLS, truth, found))
    yield line("`eval`, 500,000 detections", "pycocotools", *alternate(1, ours, peer))


def our_reading(turns, path, need_images):
    from fewbox.datasets.read import read_dataset

    for _ in turns:
        read_dataset(path, need_images=need_images)


def pycocotools_reading(turns, path):
    import gc

    from pycocotools.coco import COCO

    for _ in turns:
        gc.collect()
        COCO(path)


def supervision_reading(turns, root):
    from supervision import DetectionDataset

    for _ in turns:
        DetectionDataset.from_yolo(f"{root}/images", f"{root}/labels", f"{root}/data.yaml")


def write_yolo(root, boxes, labels):
    """The images are links to one JPEG."""
    import numpy as np
    from PIL import Image

    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    shares = np.c_[boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]] / ([WIDTH, HEIGHT] * 2)
    rows = [
        f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n"
        for label, (x, y, w, h) in zip(labels, shares.tolist(), strict=True)
    ]
    for image in range(len(boxes) // OBJECTS):
        if image % 50_000 == 0:  # a file can have only so many links
            Image.new("RGB", (WIDTH, HEIGHT)).save(source := root.parent / f"source-{image}.jpg")
        os.link(source, root / f"images/{image}.jpg")
        (root / f"labels/{image}.txt").write_text("".join(rows[image * OBJECTS : (image + 1) * OBJECTS]))
    (root / "data.yaml").write_text(f"train: images\nnames: {[f'class {k}' for k in range(CLASSES)]}\n")


def reading(folder, turns):
    coco, root = folder / "alone" / "coco" / "labels.json", folder / "set"
    write_yolo(root, *write_truth(coco, 100_000))
    os.link(coco, root / "labels.json")
    alone, peer, with_images = alternate(
        turns,
        Side(our_reading, (coco, False)),
        Side(pycocotools_reading, (coco,), PEER_PYTHON),
        Side(our_reading, (root / "labels.json", True)),
    )
    yield line("Reading 100,000 images as COCO", "pycocotools", alone, peer, memory=True)
    yield line("The same, and each image's header", "pycocotools", with_images, peer, memory=True)
    sides = Side(our_reading, (root / "data.yaml", True)), Side(supervision_reading, (root,), PEER_PYTHON)
    yield line("Reading 100,000 images as YOLO", "supervision", *alternate(1, *sides), memory=True)


def our_anchors(turns, path):
    import fewbox

    for _ in turns:
        fewbox.anchors(path)


def anchors(folder, turns):
    paths = {boxes: folder / str(boxes) / "coco" / "labels.json" for boxes in (10_000, 1_000_000)}
    for boxes, path in paths.items():
        write_truth(path, boxes // OBJECTS)
    sides = alternate(turns, *(Side(our_anchors, (path,)) for path in paths.values()))
    yield line("`anchors` on 10,000 boxes", "Itself on a million", *sides, memory=True)


def start(folder, turns):
    from fewbox.datasets.synthetic import write_scenes

    write_scenes(data := Path(folder, "ten"), count=10, labeled=10, size=384, seed=0)
    peer, *ours = alternate(
        turns,
        Side(whole_command, (sys.executable, "-c", "import torch, torchvision")),
        Side(whole_command, (*FEWBOX, "--help")),
        Side(whole_command, (*FEWBOX, "check", data)),
    )
    for work, side in zip(("`fewbox --help`", "`check` on ten images"), ours, strict=True):
        yield line(work, "`import torch, torchvision`", side, peer)
