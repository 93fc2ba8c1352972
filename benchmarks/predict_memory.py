"""Peak memory and time of a whole command on 1,000 and on 10,000 images, as links to those of a folder.

python benchmarks/predict_memory.py MODEL IMAGES [--command predict|suggest] [--counts 1000 10000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from fewbox.data.images import list_images

FLAGS = {"predict": [], "suggest": ["--count", "100"]}


def measure(command: str, model: str, images: list[str], count: int) -> tuple[float, float]:
    """Megabytes and CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        for number, image in zip(range(count), cycle(images)):
            Path(folder, f"{number}{Path(image).suffix}").symlink_to(image)
        line = [command, model, folder, "--out", f"{folder}/found.json", *FLAGS[command]]
        process = subprocess.Popen([sys.executable, "-m", "fewbox", *line], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fewbox {command} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--command", choices=FLAGS, default="predict")
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    options = parser.parse_args()

    images = list_images([options.images])
    rows = [(count, *measure(options.command, options.model, images, count)) for count in options.counts]
    print("| Images | Peak memory, results included | CPU time |\n|---|---|---|")
    for count, memory, seconds in rows:
        print(f"| {count:,} | {memory:.0f} MB ({memory / rows[0][1]:.2f}×) | {seconds:.0f} s |")


if __name__ == "__main__":
    main()
