"""Train and score a grid of data sets, fractions, methods and seeds, and print the table.

    python benchmarks/study.py --data neu-det voc07 --methods auto control --seeds 0 1 2 -- --time 15m

A method is NAME or NAME@DETECTOR. `control` is auto without the other images, and `tagged` is auto with
their classes. Flags after `--` go to `fewbox train`. Run again, it goes on where it stopped, even in a run.
"""

import argparse
import csv
import hashlib
import itertools
import json
import statistics
from pathlib import Path

from common import DATA_SETS, fewbox, metrics, print_table, split

from fewbox.datasets.read import read_dataset

COLUMNS = {"AP": 1, "AP50": 1, "AP75": 1, "pseudo_boxes_per_image": 2}  # each with its decimals
COLUMNS |= {"steps": 0, "seconds": 0, "cpu_seconds": 0, "peak_gb": 1}


def tags_of(hidden):
    """A CSV file with the classes of each image whose boxes are hidden."""
    dataset = read_dataset(hidden)
    with (path := hidden.with_name("tags.csv")).open("w", newline="", encoding="utf-8") as file:
        for sample in dataset.samples:
            csv.writer(file).writerow([sample.path, *sorted({dataset.classes[at] for at in sample.labels})])
    return path


def training_flags(data, method, fraction):
    method, _, detector = method.partition("@")
    alone = method in ("control", "supervised", "tagged") or fraction == 1
    return [
        *("--labeled", data / "labeled.json", "--unlabeled", "none" if alone else data / "unlabeled.txt"),
        *(("--tagged", tags_of(data / "hidden.json")) if method == "tagged" else ()),
        *(
            "--method",
            "auto" if method in ("control", "tagged") else method,
            "--detector",
            detector or "fcos",
        ),
    ]


def result(folder, name, fraction, method, seed, flags):
    variant = hashlib.sha256(repr(flags).encode()).hexdigest()[:6]
    run = folder / f"{name}-{fraction:g}-{method}-{seed}-{variant}"
    if not (stored := run / "study.json").exists():
        if (run / "config.yaml").exists():
            trained = fewbox("train", "--resume", run)
        else:
            own = training_flags(split(name, fraction, seed, folder), method, fraction)
            trained = fewbox("train", *own, "--out", run, "--seed", seed, *flags)
        scores = json.loads(fewbox("eval", *DATA_SETS[name][1], "--model", run, "--json").output)
        own = {key: metrics(run)[key] for key in ("steps", "pseudo_boxes_per_image")}
        cost = {"seconds": max(trained.seconds, metrics(run)["seconds"]), "peak_gb": trained.peak_gb}
        cost["cpu_seconds"] = trained.cpu_seconds
        stored.write_text(json.dumps(own | cost | {key: 100 * scores[key] for key in ("AP", "AP50", "AP75")}))
    return json.loads(stored.read_text())


def spread(values, digits):
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", nargs="+", default=["neu-det"], choices=DATA_SETS)
    parser.add_argument("--fractions", nargs="+", type=float, default=[0.1])
    parser.add_argument("--methods", nargs="+", default=["auto", "control"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()

    rows = []
    for cell in itertools.product(options.data, options.fractions, options.methods):
        results = [result(options.out, *cell, seed, options.flags) for seed in options.seeds]
        rows.append([*cell, *(spread([each[key] for each in results], COLUMNS[key]) for key in COLUMNS)])
    print_table(["Data", "Labels", "Method", *(key.replace("_", " ") for key in COLUMNS)], rows)


if __name__ == "__main__":
    main()
