"""Train and score a grid of data sets, fractions, methods and seeds, and print the table.

    python benchmarks/study.py --data neu-det voc07 --methods auto control --seeds 0 1 2 -- --time 15m

A method is NAME or NAME@DETECTOR; `control` is auto without the unlabeled images. Flags after `--` go
to `fewbox train`. Run again, it goes on where it stopped, even within a run.
"""

import argparse
import hashlib
import itertools
import json
import statistics
from pathlib import Path

from common import DATA_SETS, fewbox, metrics, print_table, split


def result(folder, name, fraction, method, seed, flags):
    variant = hashlib.sha256(repr(flags).encode()).hexdigest()[:6]
    run = folder / f"{name}-{fraction:g}-{method}-{seed}-{variant}"
    if not (stored := run / "study.json").exists():
        if (run / "config.yaml").exists():
            trained = fewbox("train", "--resume", run)
        else:
            data, (method, _, detector) = split(name, fraction, seed, folder), method.partition("@")
            alone = method in ("control", "supervised") or fraction == 1
            trained = fewbox(
                *("train", "--labeled", data / "labeled.json", "--out", run, "--seed", seed),
                *("--unlabeled", "none" if alone else data / "unlabeled.txt"),
                *(
                    "--method",
                    "auto" if method == "control" else method,
                    "--detector",
                    detector or "fcos",
                    *flags,
                ),
            )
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

    digits = {
        "AP": 1,
        "AP50": 1,
        "AP75": 1,
        "pseudo_boxes_per_image": 2,
        "steps": 0,
        "seconds": 0,
        "cpu_seconds": 0,
        "peak_gb": 1,
    }
    rows = []
    for cell in itertools.product(options.data, options.fractions, options.methods):
        results = [result(options.out, *cell, seed, options.flags) for seed in options.seeds]
        rows.append([*cell, *(spread([each[key] for each in results], digits[key]) for key in digits)])
    print_table(
        [
            "Data",
            "Labels",
            "Method",
            "AP",
            "AP50",
            "AP75",
            "Pseudo boxes",
            "Steps",
            "Seconds",
            "CPU seconds",
            "GB",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
