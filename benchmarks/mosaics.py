"""Stitch a data set's images into mosaics, to test `auto` on large images with small objects.

python benchmarks/mosaics.py --data deeppcb -- --time 10m
"""

import argparse
import json
from pathlib import Path

import numpy as np
from common import DATA_SETS, fewbox, print_table, split
from PIL import Image

from fewbox.datasets.read import read_dataset


def stitch(data, folder, side):
    """Writes the mosaics and their COCO file. Each image keeps its pixels, and the last mosaic has gaps."""
    dataset, images, boxes = read_dataset(data), [], []
    cell = np.max([(sample.width, sample.height) for sample in dataset.samples], 0)
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(dataset.samples), side**2):
        mosaic = Image.new("RGB", (side * cell).tolist())
        for place, sample in enumerate(dataset.samples[start : start + side**2]):
            corner = cell * divmod(place, side)
            mosaic.paste(Image.open(sample.path), corner.tolist())
            for box, label, crowd in zip(sample.boxes, sample.labels, sample.ignored, strict=True):
                bbox = np.r_[box[:2] + corner, box[2:] - box[:2]].tolist()
                boxes.append(
                    {"image_id": start, "category_id": int(label), "bbox": bbox, "iscrowd": int(crowd)}
                )
        mosaic.save(folder / f"{start}.png", compress_level=1)
        images.append(
            {"id": start, "file_name": f"{start}.png", "width": mosaic.width, "height": mosaic.height}
        )
    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.classes)]
    (folder / "labels.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )
    return folder / "labels.json"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=DATA_SETS, default="deeppcb")
    parser.add_argument("--side", type=int, default=6, help="images along each side of a mosaic")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    folder = options.out / f"{options.data}-mosaics-{options.side}"
    labeled = stitch(
        split(options.data, 0.1, 0, options.out) / "labeled.json", folder / "train", options.side
    )
    val = stitch(DATA_SETS[options.data][1][0], folder / "val", options.side)
    trained = fewbox("train", "--labeled", labeled, "--out", folder / "run", "--overwrite", *options.flags)
    scores = json.loads(fewbox("eval", val, "--model", folder / "run", "--json").output)
    ap = scores["AP_uncapped"] or scores["AP"]  # a mosaic may have over 100 objects of a class
    print_table(
        ["AP", "Seconds", "Peak GB"],
        [[f"{100 * ap:.1f}", f"{trained.seconds:.0f}", f"{trained.peak_gb:.1f}"]],
    )
