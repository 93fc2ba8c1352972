"""Classes without boxes: move every image with one of some classes into class folders, train, and score them.

    python benchmarks/tags.py --unboxed bird bus dog horse -- --time 20m

With `--boxed`, the same classes keep their boxes, for comparison. Flags after `--` go to `fewbox train`.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from common import DATA_SETS
from common import fewbox as command

import fewbox
from fewbox.datasets.prepare import with_classes
from fewbox.datasets.read import read_dataset
from fewbox.datasets.write import write_dataset


def move_to_folders(dataset, unboxed, folder):
    """Write boxed.json, and tagged/ with links to the other images."""
    kept = []
    for sample in dataset.samples:
        names = {dataset.classes[label] for label in sample.labels} & set(unboxed)
        kept += [] if names else [sample]
        for name in names:
            (folder / "tagged" / name).mkdir(parents=True, exist_ok=True)
            (folder / "tagged" / name / Path(sample.path).name).symlink_to(sample.path)
    rest = with_classes(
        replace(dataset, samples=kept), [name for name in dataset.classes if name not in unboxed]
    )
    write_dataset(rest, "coco", folder / "boxed.json", overwrite=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--unboxed", nargs="+", default=["bird", "bus", "dog", "horse"])
    parser.add_argument("--boxed", action="store_true")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()

    train, (val,) = DATA_SETS["voc07"]
    with tempfile.TemporaryDirectory() as name:
        folder, dataset = Path(name), read_dataset(train)
        move_to_folders(dataset, options.unboxed, folder)
        fewbox.tree(list(dataset.classes), out=folder / "classes.tree")
        data = [train] if options.boxed else [folder / "boxed.json", "--tagged", folder / "tagged"]
        command(
            "train",
            "--labeled",
            *data,
            "--unlabeled",
            "none",
            "--tree",
            folder / "classes.tree",
            "--out",
            folder / "run",
            *options.flags,
        )

        truth, model = read_dataset(val), fewbox.load(folder / "run")
        fewbox.predict(
            folder / "run", [each.path for each in truth.samples], out=folder / "found.json", threshold=0
        )
        others = [name for name in model.classes if name not in options.unboxed]
        for group, names in (("Unboxed", options.unboxed), ("Others", others)):
            write_dataset(with_classes(truth, names), "coco", folder / f"{group}.json", overwrite=False)
            scores = fewbox.evaluate(folder / f"{group}.json", detections=folder / "found.json")
            print(f"{group}: AP {100 * scores.AP:.1f}, AP50 {100 * scores.AP50:.1f}")


if __name__ == "__main__":
    main()
