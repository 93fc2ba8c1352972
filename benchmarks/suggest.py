"""Start at 5% of the labels, add 5% by `fewbox suggest` or at random, and compare the two models.

python benchmarks/suggest.py TRAIN VAL --out FOLDER [--steps 1000] [--splits 3]

Started again with the same flags, it goes on where it stopped.
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path
from statistics import mean

import fewbox
from fewbox.core.outputs import write_text
from fewbox.datasets.read import read_dataset
from fewbox.datasets.write import write_dataset

SHARE = 0.05


def trained(labels: Path, seed: int, options: argparse.Namespace) -> dict[str, float]:
    """Train on a file of labels, into the folder of its name. Gives the AP and the number of boxes."""
    run, result = labels.with_suffix(""), labels.with_suffix(".result")
    if not result.exists():
        if (run / "config.yaml").exists():
            fewbox.train(resume=run)
        else:
            settings = {"method": options.method, "steps": options.steps, "seed": seed, "no_boxes": "empty"}
            unlabeled = labels.with_suffix(".txt") if options.method != "supervised" else "none"
            fewbox.train(
                labeled=labels,
                unlabeled=unlabeled,
                config=options.config,
                out=run,
                overwrite=True,
                **settings,
            )
        boxes = sum(len(sample.boxes) for sample in read_dataset(labels).samples)
        write_text(
            result, json.dumps({"AP": 100 * fewbox.evaluate(options.val, model=run).AP, "boxes": boxes})
        )
    return json.loads(result.read_text())


def one_split(seed: int, options: argparse.Namespace) -> dict[str, dict[str, float]]:
    folder = options.out / f"{options.method}-{options.steps}-steps" / f"split-{seed}"
    first, hidden = fewbox.split(
        options.train, fraction=SHARE, seed=seed, out=folder / "split", overwrite=True
    )

    def with_labels_of(paths: list[str], name: str) -> dict[str, float]:
        chosen, labels = set(paths), folder / f"{name}.json"
        added = [sample for sample in hidden.samples if sample.path in chosen]
        write_dataset(replace(first, samples=first.samples + added), "coco", labels, overwrite=True)
        write_text(labels.with_suffix(".txt"), "\n".join(path for path in pool if path not in chosen))
        return trained(labels, seed, options)

    pool, count, picks = [sample.path for sample in hidden.samples], len(first.samples), folder / "picks.json"
    start = with_labels_of([], "start")
    if not picks.exists():
        fewbox.suggest(
            folder / "start", pool, count=count, labeled=folder / "split" / "labeled.json", out=picks
        )
    suggested = [image.get("path", image["file_name"]) for image in json.loads(picks.read_text())["images"]]
    return {
        "start": start,
        "random": with_labels_of(random.Random(seed).sample(pool, count), "random"),
        "suggest": with_labels_of(suggested, "suggest"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000, help="of each of a split's three runs")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--method", default="supervised")
    parser.add_argument("--config", help="more settings for every run")
    options = parser.parse_args()

    rows = {str(seed): one_split(seed, options) for seed in range(options.splits)}
    rows["mean"] = {
        name: {key: mean(row[name][key] for row in rows.values()) for key in cell}
        for name, cell in rows["0"].items()
    }
    print("| Split | AP at 5% (boxes) | +5% at random | +5% by `suggest` | Gain |\n|---|---|---|---|---|")
    for split, row in rows.items():
        cells = " | ".join(f"{cell['AP']:.1f} ({cell['boxes']:.0f})" for cell in row.values())
        print(f"| {split} | {cells} | {row['suggest']['AP'] - row['random']['AP']:+.1f} |")


if __name__ == "__main__":
    main()
