"""How many cores this process may use, and how it shares them with other programs. Needs no torch."""

import math
import os

import psutil

from fewbox.core.control_groups import cpu_quota

# Turns that a thread of GNU's OpenMP spins before it sleeps. With the usual 300,000 it keeps its core for
# milliseconds, while the thread that it waits for has none.
SPINS = 300


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def fewer_threads() -> int | None:
    """The threads to use in place of torch's one for each core, if a limit allows fewer and none were set."""
    is_limited = usable_cores() < (psutil.cpu_count(logical=False) or 0)
    return usable_cores() if is_limited and "OMP_NUM_THREADS" not in os.environ else None


def share_cores() -> None:
    """Tune OpenMP for a machine that runs other programs too, until the process ends.

    It reads its settings as torch is imported, so call this before.
    """
    if threads := fewer_threads():
        os.environ["OMP_NUM_THREADS"] = str(threads)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))
