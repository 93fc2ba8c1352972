"""Test the papers' claims on voc07: train every arm, and make the tables and the plot from their results.

    python benchmarks/papers.py --jobs 14 --out runs/papers
    python benchmarks/papers.py --tables-only --out runs/papers

Each arm writes NAME.json as it ends. Run again, the command trains only the arms that have none.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from claims.arms import plan

STEPS = 2000


def train(*arguments):
    from claims.training import train  # the tables need no torch

    train(*arguments)


def warm_up():
    import claims.training

    claims.training.voc07()


def new_worker():
    """Each has a pool of its own, so that one that crashes takes no other arm with it."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    worker.submit(warm_up)
    return worker


def still_to_train(arms, options):
    """The burn-ins come first, since the other arms wait for them."""

    def is_done(arm):
        path, (numbers, _) = options.out / f"{arm.name}.json", arm.steps(options.steps)
        if path.exists() and json.loads(path.read_text())["steps"] != [numbers.start, numbers.stop]:
            raise SystemExit(f"{path} is from a run with other --steps. Give another --out.")
        return path.exists()

    arms = [arm for arm in arms if re.search(options.only, arm.name) and not is_done(arm)]
    starts = {arm.burn_in.name: arm.burn_in for arm in arms if arm.burn_in}
    kept = {path.stem for path in options.out.glob("burn-ins/*.safetensors")}
    return [start for name, start in starts.items() if not (is_done(start) and name in kept)] + arms


def train_all(waiting, options):
    """Gives the names of the arms that failed."""
    if options.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    idle, running, failed = [new_worker() for _ in range(min(options.jobs, len(waiting)))], {}, []
    started, shared = time.monotonic(), (options.out, options.steps, options.images, options.settings)
    while waiting or running:
        unfinished = waiting + [arm for arm, _ in running.values()]
        for arm in [arm for arm in waiting if arm.burn_in not in unfinished][: len(idle)]:
            waiting.remove(arm)
            worker = idle.pop()
            running[worker.submit(train, arm, *shared)] = arm, worker
        for job in wait(running, return_when=FIRST_COMPLETED).done:
            arm, worker = running.pop(job)
            if error := job.exception():
                traceback.print_exception(error)
                failed.append(arm.name)
                worker.shutdown(wait=False)  # an error on the device would spoil its later arms
                worker = new_worker()
            idle.append(worker)
            print(
                f"{time.monotonic() - started:5.0f} s: {arm.name} {'failed' if error else 'ended'}",
                file=sys.stderr,
            )
    for worker in idle:
        worker.shutdown()
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    parser.add_argument("--jobs", type=int, default=1, help="worker processes, which share the device")
    parser.add_argument("--steps", type=int, default=STEPS, help="of an arm, with its burn-in")
    parser.add_argument("--only", default="", help="a regular expression for the names of the arms")
    parser.add_argument("--images", type=int, default=800, help="to score on")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON, over those of every arm")
    parser.add_argument("--tables-only", action="store_true", help="train nothing")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    failed = [] if options.tables_only else train_all(still_to_train(plan(), options), options)
    timed, speeds = next(arm for arm in plan() if arm.sizes), options.out / "yolo-speed.json"
    if re.search(options.only, speeds.stem) and not options.tables_only and not speeds.exists():
        from claims.training import time_on_cpu

        time_on_cpu(timed, speeds)

    from claims.tables import write_tables

    print(write_tables(options.out))
    if failed:
        raise SystemExit(f"These arms failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
