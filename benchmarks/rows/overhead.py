"""A whole step on bccd, beside a replay of the forward and backward passes of its networks alone.

What a step adds is loading, views, assignment, NMS, losses, the optimizer and the moving average.
"""

import csv
import statistics
import time
from pathlib import Path

from common import split
from rows.training import train_watched
from turns import Side, alternate, line

STEPS = 5  # in a turn
RUNS = {
    "`auto`": {"method": "auto"},
    "`strong-weak`": {"method": "strong-weak"},
    "`yolov2`": {"method": "supervised", "detector": "yolov2"},
    "`supervised` with tags": {"method": "supervised", "tagged": True},
    "the preset `strong-weak`": {"preset": "strong-weak", "batch": 1},
    "the preset `yolov2`": {"preset": "yolov2", "batch": 4, "network": {"weights": "random"}},
}


def record_passes(take_step):
    """Take a step. Gives its result, and each outermost call of a network's layers with its inputs."""
    import torch
    from torch.utils._pytree import tree_map_only

    from fewbox.models.base import Detector
    from fewbox.models.faster_rcnn.proposals import Rpn
    from fewbox.models.regions.pooling import WeightedRows
    from fewbox.models.roi_head import RoiHead
    from fewbox.training.trainer import LossModule

    passes, depth = [], 0

    def recording(call):
        def recorded(*inputs):
            nonlocal depth
            if depth or isinstance(inputs[0], LossModule | Detector | Rpn | RoiHead):
                return call(*inputs)
            leaves = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
            passes.append((call, leaves, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
            depth += 1
            outputs = call(*inputs)
            depth -= 1
            return outputs

        return recorded

    run_layer = torch.nn.Module.__call__
    torch.nn.Module.__call__, WeightedRows.apply = recording(run_layer), recording(WeightedRows.apply)
    result = take_step()
    torch.nn.Module.__call__ = run_layer
    del WeightedRows.apply
    return result, passes


def replay(passes):
    import torch
    from torch.utils._pytree import tree_leaves

    started, outputs = time.perf_counter(), []
    for call, inputs, learns, casts in passes:
        with torch.set_grad_enabled(learns), torch.autocast("cpu", enabled=casts):
            outputs += [each for each in tree_leaves(call(*inputs)) if getattr(each, "requires_grad", False)]
    torch.autograd.backward(outputs, [each.detach() for each in outputs])
    return time.perf_counter() - started


def steps(turns, data, settings, alone):
    """Both sides take the same steps. With `alone`, it is their replays that are timed."""
    seconds, ended = [], time.perf_counter()

    def watch(stage, take_step):
        nonlocal ended
        if settings.get("method") == "auto" and "unlabeled" not in stage.sources:
            return take_step()
        result, passes = record_passes(take_step) if alone else (take_step(), None)
        seconds.append(replay(passes) if alone else time.perf_counter() - ended)
        if len(seconds) == STEPS:
            turns.report(statistics.median(seconds))
            seconds.clear()
        ended = time.perf_counter()
        return result

    given = {"labeled": f"{data}/labeled.json", "image_size": 384, "steps": 120}
    given |= {"unlabeled": f"{data}/unlabeled.txt", "out": Path(data, f"run-{alone}"), "device": "cpu"}
    given |= {"augment": {"scale": (1, 1), "crop": 0}}
    train_watched(watch, **given | settings | {"tagged": settings.get("tagged") and f"{data}/tags.csv"})


def rows(folder, turns):
    data = split("bccd", 0.5, 0, folder)
    with (data / "tags.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            (path, "RBC") for path in (data / "unlabeled.txt").read_text().splitlines()
        )
    for name, settings in RUNS.items():
        sides = alternate(turns, *(Side(steps, (data, settings, alone)) for alone in (False, True)))
        yield line(f"A step of {name}", "Its networks alone", *sides)
