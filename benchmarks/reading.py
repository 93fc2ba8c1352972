"""Time and peak memory of reading annotations, beside pycocotools (COCO) and supervision (YOLO).

    python benchmarks/reading.py --images 100000 --peer-python PYTHON_WITH_SUPERVISION

Each reading runs in a process of its own, after its imports. The images are links to one 640×480 JPEG.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

BOXES_PER_IMAGE = 7  # as in COCO
CLASSES = [f"class {at}" for at in range(80)]
PROBE = """
import resource, sys, time
root = sys.argv[1]
{imports}
start = time.process_time()
result = {call}
print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
FEWBOX = "from fewbox.data.read import read_dataset"
PYCOCOTOOLS = "from pycocotools.coco import COCO", "COCO(root + '/alone/coco/labels.json')"
ROWS = {  # name: (our call, the peer's imports, the peer's call)
    "COCO, annotations alone": (
        "read_dataset(root + '/alone/coco/labels.json', need_images=False)",
        *PYCOCOTOOLS,
    ),
    "COCO, and we also read each image's header": ("read_dataset(root + '/set/labels.json')", *PYCOCOTOOLS),
    "YOLO": (
        "read_dataset(root + '/set/data.yaml')",
        "from supervision import DetectionDataset",
        "DetectionDataset.from_yolo(root + '/set/images', root + '/set/labels', root + '/set/data.yaml')",
    ),
}


def make_data(root: Path, count: int) -> None:
    for folder in ("alone/coco", "set/images", "set/labels"):
        (root / folder).mkdir(parents=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    for at in range(count):
        if at % 50_000 == 0:  # a file can have only so many links
            Image.new("RGB", (640, 480)).save(source := root / f"{at}.jpg")
        os.link(source, root / f"set/images/{at:012}.jpg")
        images.append({"id": at, "file_name": f"{at:012}.jpg", "width": 640, "height": 480})
        rows = []
        for x, y, w, h in rng.uniform(5, 235, (BOXES_PER_IMAGE, 4)).round(2).tolist():
            label = len(annotations) % len(CLASSES)
            ids = {"id": len(annotations) + 1, "image_id": at, "category_id": label + 1}
            annotations.append(ids | {"bbox": [x, y, w, h], "area": round(w * h, 2), "iscrowd": 0})
            rows.append(
                f"{label} {(x + w / 2) / 640:.6f} {(y + h / 2) / 480:.6f} {w / 640:.6f} {h / 480:.6f}\n"
            )
        (root / f"set/labels/{at:012}.txt").write_text("".join(rows))
    categories = [{"id": at, "name": name} for at, name in enumerate(CLASSES, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "set/labels.json").write_text(json.dumps(content))
    os.link(root / "set/labels.json", root / "alone/coco/labels.json")
    (root / "set/data.yaml").write_text(f"train: images\nnames: {CLASSES}\n")


def measure(python: str, imports: str, call: str, root: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    script = PROBE.format(imports=imports, call=call)
    output = subprocess.run(
        [python, "-c", script, root], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    seconds, megabytes = output.split()[-2:]
    return float(seconds), float(megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-python", default=sys.executable, help="one with pycocotools and supervision")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # In a child, as Linux hands a parent's peak memory down to the processes that it starts.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(make_data, root := Path(folder), options.images).result()
        for name, (call, *peer) in ROWS.items():
            runs = [
                (*measure(sys.executable, FEWBOX, call, root), *measure(options.peer_python, *peer, root))
                for _ in range(options.repeats)
            ]
            seconds, memory, peer_seconds, peer_memory = map(statistics.median, zip(*runs, strict=True))
            ratios = [run[2] / run[0] for run in runs]
            print(
                f"{name}: {seconds:.2f} s, {memory:.0f} MB; "
                f"the peer {peer_seconds:.2f} s, {peer_memory:.0f} MB; "
                f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
