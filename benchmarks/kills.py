"""Kill a run at 20 random moments, resume it each time, and compare it with one that was left alone.

Moments are drawn in seconds, so they fall in steps, labelling passes and the writing of checkpoints alike.
Flags are passed on to `fewbox train`.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from common import FEWBOX, metrics
from safetensors.torch import load_file

from fewbox.core.stored import read_facts
from fewbox.datasets.synthetic import write_scenes

KILLS = 20
SETTINGS = "--backbone resnet18.a1_in1k --image-size 96 --batch 2 --steps 240 --checkpoint-every 2".split()


def start(*arguments):
    """Gives the process once it says that it trains, so that the seconds of start-up use up no kill."""
    process = subprocess.Popen([*FEWBOX, "train", *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if line.startswith("Training"))
    return process


def main():
    with tempfile.TemporaryDirectory() as name:
        whole, cut, data = (Path(name) / part for part in ("whole", "cut", "data"))
        write_scenes(data, count=260, labeled=40, size=96, seed=0)
        flags = ["--labeled", data, *SETTINGS, *sys.argv[1:]]
        process, started = start(*flags, "--out", whole), time.monotonic()
        process.communicate()
        length = time.monotonic() - started

        for kill in range(KILLS):
            process = start("--resume", cut) if kill else start(*flags, "--out", cut)
            time.sleep(random.uniform(0, 2.2 * length / KILLS))
            if process.poll() is not None:
                sys.exit(f"The run ended after {kill} kills. Give it more --steps.")
            assert not psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.communicate()
            record = read_facts(cut / "checkpoint.safetensors", "checkpoint")["record"]
            stage = ["start", *record["stages"]][-1]
            writing = ", during a write" if list(cut.glob(".*.partial")) else ""
            print(f"Kill {kill + 1}: checkpoint at step {record['steps']} ({stage}){writing}", flush=True)
        start("--resume", cut).communicate()

        first, second = (load_file(run / "model.safetensors") for run in (whole, cut))
        differing = [key for key in first if not torch.equal(first[key], second[key])]
        print(f"{len(differing)} of {len(first)} tensors differ after {metrics(cut)['steps']} steps.")
        sys.exit(bool(differing))


if __name__ == "__main__":
    main()
