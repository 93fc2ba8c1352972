"""A step beside a busy process, and the data loader alone on more and more cores."""

import os
import signal
import subprocess
import sys
import time
from itertools import islice

from common import DATA, split
from rows.training import train_watched
from turns import Side, alternate, line

STEPS = 5  # in a turn
BATCHES, BATCH, SIZE = 32, 8, 384  # of the loader, in a turn
# It works only while it is not stopped, and ends with its parent.
BUSY = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"


def keep_to_cores(count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def steps(turns, data, is_busy, spins):
    """Of `auto` on two cores. `spins` is GOMP_SPINCOUNT, if not the command's."""
    keep_to_cores(2)
    os.environ |= {"OMP_NUM_THREADS": "2"} | ({"GOMP_SPINCOUNT": str(spins)} if spins else {})
    rival, starts = subprocess.Popen([sys.executable, "-c", BUSY if is_busy else ""]), []
    rival.send_signal(signal.SIGSTOP)
    turns.at_exit = rival.kill

    def watch(_, take_step):
        if len(starts) == STEPS:
            rival.send_signal(signal.SIGSTOP)
            turns.report((time.perf_counter() - starts[0]) / STEPS)
            rival.send_signal(signal.SIGCONT)
            starts.clear()
        starts.append(time.perf_counter())
        return take_step()

    own = {
        "backbone": "convnext_atto",
        "image_size": 256,
        "augment": {"flip": 0.5, "upside_down": 0, "crop": 0},
    }
    run = {"labeled": f"{data}/labeled.json", "out": f"{data}/run-{os.getpid()}", "steps": 10_000}
    train_watched(watch, **run, **own, device="cpu")


def busy(folder, turns):
    data = split("bccd", 0.5, 0, folder)
    sides = [Side(steps, (data, is_busy, spins)) for spins in (None, 300_000) for is_busy in (False, True)]
    idle, beside, usual_idle, usual_beside = alternate(turns, *sides)
    yield line("A step of `auto` on two idle cores", "Itself beside a busy process", idle, beside)
    yield line(
        "The same with OpenMP's usual spinning", "Itself beside a busy process", usual_idle, usual_beside
    )
    yield line("A step of `auto` on two idle cores", "OpenMP's usual spinning", idle, usual_idle)


def batches(turns, cores, is_cached):
    """As for a GPU that takes no time. Each turn starts a loader, so that nothing was loaded ahead."""
    keep_to_cores(cores)

    import torch

    from fewbox.config.parsing import to_settings
    from fewbox.core.hardware import Hardware
    from fewbox.datasets.images import list_images
    from fewbox.loading.loader import DataLoader
    from fewbox.loading.reader import ImageReader

    Hardware.loaders = cores
    torch.set_num_threads(1)
    paths = list_images([DATA / "voc07"])[: BATCHES * BATCH]
    settings = to_settings({"image_size": SIZE, "batch": BATCH}, "loader")
    longest = round(SIZE * max(settings.augment.zoom)) + 1
    reader = ImageReader(Hardware(torch.device("meta"), "fp32"), None, longest, is_cached * 2**30)
    while True:
        started = time.perf_counter()
        loader = DataLoader({"labeled": paths}, 0, 1, settings, reader).steps(0)
        for _ in islice(loader, BATCHES):
            seconds = time.perf_counter() - started
        loader.close()
        turns.report(seconds)


def loader(_, turns):
    counts = [cores for cores in (1, 2, 4, 8, 16) if cores <= len(os.sched_getaffinity(0))]
    for source, is_cached in (("JPEGs", False), ("the image cache", True)):
        sides = alternate(turns, *(Side(batches, (cores, is_cached)) for cores in counts))
        for cores, side in zip(counts, sides, strict=True):
            rate = f"{BATCHES * BATCH / side.median:.0f} images/s"
            yield line(f"The loader from {source} on {cores} core(s): {rate}", "One core", side, sides[0])
