"""`torchrun.py NODES ARGUMENTS...` runs torchrun for each node, on this machine.

Importing torch takes longer than the tests' runs. So it is done once, and on Linux all processes are forks.
"""

import multiprocessing
import sys

from torch.distributed.run import main

import fewbox.recipes.table  # noqa: F401

if __name__ == "__main__":
    method = "fork" if sys.platform == "linux" else "spawn"
    arguments = ["--start-method", method, "--run-path", *sys.argv[2:]]
    context = multiprocessing.get_context(method)
    nodes = [context.Process(target=main, args=[arguments]) for _ in range(int(sys.argv[1]))]
    for node in nodes:
        node.start()
    for node in nodes:
        node.join()
    sys.exit(any(node.exitcode for node in nodes))
