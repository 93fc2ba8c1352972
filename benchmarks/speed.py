"""The table of docs/speed.md, or some rows of it. It needs Linux and an idle machine.

python benchmarks/speed.py [--turns 3] [ROW...]
"""

import argparse
import tempfile
from functools import partial
from itertools import groupby
from pathlib import Path

from common import print_table
from rows import deploying, files, machines, overhead, predicting, training, views

ROWS = {
    "fcos": partial(training.preset, "fcos"),
    "faster-rcnn": partial(training.preset, "faster-rcnn"),
    "soft-teacher": training.soft_teacher,
    "gpu": training.on_gpu,
    "memory": training.memory,
    "busy": machines.busy,
    "loader": machines.loader,
    "overhead": overhead.rows,
    "views": views.rows,
    "predict": predicting.beside_torchvision,
    "yolov2": predicting.beside_opencv,
    "growth": predicting.growth,
    "tree": predicting.tree_loss,
    "eval": files.scoring,
    "reading": files.reading,
    "anchors": files.anchors,
    "start": files.start,
    "deploy": deploying.speed,
    "exports": deploying.accuracy,
}
HEADER = ["Work", "Against", "Our seconds", "Its seconds", "Its over ours", "The same in 16 bits", "Peak GB"]
OWN_HEADERS = {"exports": deploying.ACCURACY_HEADER}


def measured(names, turns):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield from ROWS[name](Path(folder), turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    for header, names in groupby(options.rows or ROWS, lambda name: OWN_HEADERS.get(name, HEADER)):
        print_table(header, measured(names, options.turns))
        print()


if __name__ == "__main__":
    main()
