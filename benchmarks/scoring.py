"""Time `fewbox eval --detections` beside pycocotools, each as a whole command, on COCO-sized made-up data.

python benchmarks/scoring.py [--images 5000] [--repeats 3]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CLASSES, OBJECTS, DETECTIONS = 80, 7, 100  # the last two for each image
FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100")
PYCOCOTOOLS = """
import json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
truth = COCO(sys.argv[1])
run = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
run.evaluate(), run.accumulate(), run.summarize()
print(json.dumps(run.stats.tolist()))
"""


def write_files(folder: Path, images: int) -> tuple[Path, Path]:
    """Ground truth with some crowds, and detections that are loose copies of it, a third of them misnamed."""
    rng = np.random.default_rng(0)
    count = images * OBJECTS
    boxes = np.c_[rng.uniform(0, 400, (count, 2)), np.exp(rng.uniform(2.5, 5.4, (count, 2)))].round(2)
    labels, crowd = rng.integers(CLASSES, size=count), rng.random(count) < 0.01
    rows = np.repeat(np.arange(images) * OBJECTS, DETECTIONS) + rng.integers(
        OBJECTS, size=images * DETECTIONS
    )
    shifts = rng.normal(0, 0.2, (len(rows), 4)).clip(-0.8, 0.8)
    found = (boxes[rows] + shifts * np.tile(boxes[rows, 2:], 2)).round(2)
    named = np.where(rng.random(len(rows)) < 1 / 3, rng.integers(CLASSES, size=len(rows)), labels[rows])
    scores = rng.beta(2, 1 + 40 * np.abs(shifts).mean(1)).round(4)
    truth = {
        "info": {},
        "images": [{"id": k, "file_name": f"{k}.jpg", "width": 640, "height": 640} for k in range(images)],
        "categories": [{"id": k, "name": f"class {k}"} for k in range(CLASSES)],
        "annotations": [
            {"id": k + 1, "image_id": k // OBJECTS, "category_id": int(labels[k]), "bbox": box}
            | {"area": box[2] * box[3], "iscrowd": int(crowd[k])}
            for k, box in enumerate(boxes.tolist())
        ],
    }
    results = [
        {"image_id": k // DETECTIONS, "category_id": int(named[k]), "bbox": box, "score": scores[k]}
        for k, box in enumerate(found.tolist())
    ]
    paths = folder / "truth.json", folder / "detections.json"
    for path, content in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(content))
    return paths


def timed(*arguments: str | Path) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        truth, results = write_files(Path(folder), flags.images)
        for _ in range(flags.repeats):
            ours, scores = timed("-m", "fewbox", "eval", truth, "--detections", results, "--json")
            theirs, printed = timed("-c", PYCOCOTOOLS, truth, results)
            expected = json.loads(printed.splitlines()[-1])
            gap = max(abs(json.loads(scores)[name] - expected[k]) for k, name in enumerate(FIGURES))
            print(f"fewbox {ours:.2f} s, pycocotools {theirs:.2f} s, figures within {gap:.0e}")
            if gap > 1e-6:
                sys.exit("The figures differ.")
            ratios.append(theirs / ours)
    print(
        f"eval --detections, {flags.images:,} images and {flags.images * DETECTIONS:,} detections: "
        f"{statistics.median(ratios):.1f}× pycocotools ({min(ratios):.1f} to {max(ratios):.1f})"
    )


if __name__ == "__main__":
    main()
