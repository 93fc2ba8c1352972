"""A million unlabeled images, as links: the time to the first step, the index's size, and later growth."""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

import fewbox
from fewbox.config import Settings
from fewbox.datasets.synthetic import write_scenes
from fewbox.datasets.training_data import Origin, read_training_data

COUNT, PER_FOLDER, STEPS = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, 1000, 400


def resident_mb():
    return psutil.Process().memory_info().rss / 1e6


def make_links(folder):
    write_scenes(folder / "labeled", count=40, labeled=40, size=96, seed=0)
    write_scenes(folder / "originals", count=PER_FOLDER, labeled=0, size=96, seed=1)
    for part in range(COUNT // PER_FOLDER):
        (links := folder / "unlabeled" / f"camera-{part:04}").mkdir(parents=True)
        for number in range(PER_FOLDER):
            os.link(f"{folder}/originals/{number:04}.jpg", f"{links}/frame-{number:04}.jpg")


def main():
    with tempfile.TemporaryDirectory() as name:
        make_links(folder := Path(name))
        data = {"labeled": (str(folder / "labeled"),), "unlabeled": (str(folder / "unlabeled"),)}
        before = resident_mb()
        inputs = read_training_data(Settings(**data), Origin())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"{len(inputs.unlabeled)} images: {resident_mb() - before:.0f} MB, at most {peak - before:.0f}")
        del inputs

        started, marks = time.monotonic(), []
        # Loaded after the clock has started, as for a user.
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(
            lambda *_: marks.append((time.monotonic() - started, resident_mb()))
        )
        fewbox.train(
            **data, out=folder / "run", method="unbiased-teacher-v2", image_size=96, batch=2, steps=STEPS
        )
        print(f"First step after {marks[0][0]:.0f} s")
        print(f"Resident MB halfway and at the end: {marks[len(marks) // 2][1]:.0f}, {marks[-1][1]:.0f}")


if __name__ == "__main__":
    main()
