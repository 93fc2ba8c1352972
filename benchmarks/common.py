"""What the benchmarks share: the public data sets, and running the command as a user would."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

DATA = Path(os.environ.get("FEWBOX_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
PEERS = Path(__file__).parents[1] / ".peers"  # the Makefile installs them
PEER_PYTHON, MMDET_PYTHON = (PEERS / name / "bin" / "python" for name in ("python", "mmdet"))
ULTRALYTICS_PYTHON = PEERS / "ultralytics" / "bin" / "python"
FEWBOX = [sys.executable, "-m", "fewbox"]
# For each data set: what is trained on, and the flags of `eval` for images that no run sees.
DATA_SETS = {
    "neu-det": (DATA / "neu-det" / "train", [DATA / "neu-det" / "val"]),
    "bccd": (DATA / "bccd", [DATA / "bccd", "--split", "test"]),
} | {
    name: (DATA / name / "train.json", [DATA / name / "val.json"])
    for name in ("voc07", "nwpu", "hit-uav", "deeppcb", "nuclei")
}


@dataclass
class Finished:
    output: str
    seconds: float
    cpu_seconds: float
    peak_gb: float


def fewbox(*arguments):
    """Run the command, and measure it."""
    started = time.monotonic()
    with subprocess.Popen([*FEWBOX, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"fewbox {' '.join(map(str, arguments))} failed")
    return Finished(
        output,
        time.monotonic() - started,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6),
    )


def split(name, fraction, seed, folder):
    """The folder of a split, which is made once."""
    out = Path(folder) / f"{name}-{fraction:g}-{seed}"
    if not (out / "unlabeled.txt").exists():
        fewbox(
            "split", DATA_SETS[name][0], "--fraction", fraction, "--seed", seed, "--out", out, "--overwrite"
        )
    return out


def metrics(run):
    return json.loads((Path(run) / "metrics.json").read_text())


def print_table(header, rows):
    for cells in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
