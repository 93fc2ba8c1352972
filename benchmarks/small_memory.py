"""The default run on a tenth of the labels, told that the machine has 4 GB, beside the usual one.

python benchmarks/small_memory.py [--data voc07] [--time 15m]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from common import DATA_SETS, fewbox, print_table, split


def rows(name, time, folder):
    data = split(name, 0.1, 0, folder)
    sources = ["--labeled", data / "labeled.json", "--unlabeled", data / "unlabeled.txt"]
    for memory, gigabytes in (("4 GB", "4"), ("All", "")):
        os.environ["FEWBOX_MEMORY_GB"], run = gigabytes, Path(folder, memory)
        trained = fewbox("train", *sources, "--time", time, "--device", "cpu", "--out", run)
        scores = json.loads(fewbox("eval", *DATA_SETS[name][1], "--model", run, "--json").output)
        yield memory, f"{trained.seconds:.0f}", f"{trained.peak_gb:.2f}", f"{100 * scores['AP']:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=DATA_SETS, default="voc07")
    parser.add_argument("--time", default="15m")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Memory", "Seconds", "Peak GB", "AP"], rows(options.data, options.time, folder))
