"""The time of the tree loss over that of a flat softmax loss of the same size, forward and backward.

python benchmarks/tree_loss.py darknet/data/9k.tree
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.classes.tree_files import read_tree
from fewbox.classes.tree_space import TreeSpace

ROWS = (64, 867)  # a classifier's batch, and YOLO9000's predictors in one image
REPEATS = 15


def cpu_seconds(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> float:
    started = time.process_time()
    torch.autograd.grad(loss(logits, labels).sum(), logits)
    return time.process_time() - started


def main(path: Path) -> None:
    tree = read_tree(path)
    space = TreeSpace(tree.names, tree.to_json())
    torch.manual_seed(0)
    for rows in ROWS:
        inputs = torch.randn(rows, space.size, requires_grad=True), torch.randint(space.size, (rows,))
        ratios = [
            cpu_seconds(space.cross_entropy, *inputs) / cpu_seconds(F.cross_entropy, *inputs)
            for _ in range(1 + REPEATS)
        ][1:]
        low, middle, high = statistics.quantiles(ratios)
        print(f"{rows} rows of {space.size} nodes: {middle:.2f}× flat (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
