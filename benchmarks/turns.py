"""Timing several programs side by side. Each has a process of its own, and they take turns.

A machine's speed drifts, so only times from neighbouring turns are divided. A side is a function whose first
argument is `Turns`. It imports what it needs itself, since a peer's environment has no fewbox.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field


class Turns:
    """In a side's process. Each pass of `for _ in turns` is timed, and the first only warms up."""

    def __init__(self):
        self.answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # whatever else is printed
        self.at_exit = lambda: None

    def report(self, seconds):
        """Wait for the next turn. The process ends if there is none."""
        print(json.dumps([seconds, peak_gb()]), file=self.answers)
        if not sys.stdin.readline():
            self.at_exit()
            os._exit(0)

    def __iter__(self):
        while True:
            started = time.perf_counter()
            yield
            self.report(time.perf_counter() - started)


def peak_gb():
    """Of this process. Linux's `ru_maxrss` would start at the parent's."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e9


@dataclass
class Side:
    work: object
    arguments: tuple = ()
    python: object = sys.executable
    seconds: list = field(default_factory=list)  # of each turn
    peak_gb: float = 0

    def start(self):
        line = [self.python, __file__, self.work.__module__, self.work.__name__]
        line.append(json.dumps(self.arguments, default=str))
        self.process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return self.process

    def answer(self):
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.work.__name__}{self.arguments} failed.")
        seconds, self.peak_gb = json.loads(line)
        return seconds

    def take_turn(self):
        print(file=self.process.stdin, flush=True)
        self.seconds.append(self.answer())

    @property
    def median(self):
        return statistics.median(self.seconds)

    def __str__(self):
        return f"{self.median:.3g}"


def alternate(turns, *sides):
    with ExitStack() as processes:
        for side in sides:
            processes.enter_context(side.start())
            side.answer()
        for _ in range(turns):
            for side in sides:
                side.take_turn()
    return sides


def ratio(over, under):
    """The median over the turns, with the least and the most."""
    ratios = [a / b for a, b in zip(over.seconds, under.seconds, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def line(work, against, ours, peer, tuned=None, memory=False):
    """A row of the table. `tuned` is the same peer in 16 bits with channels last."""
    gigabytes = f"{ours.peak_gb:.2f}; {peer.peak_gb:.2f}" if memory else ""
    return [work, against, ours, peer, ratio(peer, ours), ratio(tuned, ours) if tuned else "", gigabytes]


if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    getattr(importlib.import_module(module), function)(Turns(), *json.loads(arguments))
