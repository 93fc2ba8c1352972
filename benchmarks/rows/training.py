"""A whole step of a preset on bccd, loading included, beside its peer's network work on random tensors.

A turn of ours is the median of one step at each of the preset's seven scales, which are centred on 384 px.
"""

import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from common import MMDET_PYTHON, split
from rows.stock import HEIGHT, WIDTH, stock_detector
from turns import Side, alternate, line

SCALES = 7
SOFT_TEACHER_BATCH = 1, 4  # labeled and unlabeled, as on each GPU of MMDetection's recipe


def train_watched(watch, **settings):
    """Train, with `watch(stage, take_step)` in the place of each step."""
    import fewbox

    fewbox.keep_freed_memory()  # as the command does
    fewbox.share_cores()
    from fewbox.training.trainer import Trainer

    step = Trainer.step
    Trainer.step = lambda self, stage, *rest: watch(stage, lambda: step(self, stage, *rest))
    fewbox.train(**settings, checkpoint_every=10**6, overwrite=True)


def our_steps(turns, data, settings):
    ends = [time.perf_counter()]

    def watch(stage, take_step):
        result = take_step()
        ends[:] = [*ends, time.perf_counter()] if "unlabeled" in stage.sources else [time.perf_counter()]
        if len(ends) > SCALES:
            turns.report(statistics.median(b - a for a, b in pairwise(ends)))
            ends[:] = [time.perf_counter()]
        return result

    train_on(data, watch, settings)


def train_on(data, watch, settings):
    sources = {"labeled": f"{data}/labeled.json", "unlabeled": f"{data}/unlabeled.txt"}
    short = {"image_size": WIDTH, "steps": 1000, "pseudo": {"burn_in": 0.0}}
    train_watched(watch, **sources, **short, **settings, out=Path(data, f"run-{time.time_ns()}"))


def stock_steps(turns, detector, tuned, device="cpu"):
    """A pass without gradients over 4 images, then forward, backward and SGD over 12."""
    import torch

    model = stock_detector(detector, tuned, device)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-6, momentum=0.9)
    corners = torch.rand(12, 2, device=device) * 200
    boxes = {"boxes": torch.cat([corners, corners + 60], 1), "labels": torch.ones(12, device=device).long()}
    images = list(torch.rand(16, 3, HEIGHT, WIDTH, device=device))
    for _ in turns:
        with torch.autocast(device, torch.bfloat16, enabled=tuned), torch.no_grad():
            model.eval()(images[:4])
        with torch.autocast(device, torch.bfloat16, enabled=tuned):
            loss = sum(model.train()(images[4:], [boxes] * 12).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the device


def mmdet_steps(turns):
    import mmcv
    import numpy as np
    import torch

    mmcv.__version__ = "2.1.0"  # mmdet refuses the build that conda-forge has
    import mmdet
    from mmdet.registry import MODELS
    from mmdet.structures import DetDataSample
    from mmengine import Config
    from mmengine.registry import init_default_scope
    from mmengine.structures import InstanceData

    init_default_scope("mmdet")
    name = "soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco.py"
    model = MODELS.build(Config.fromfile(Path(mmdet.__file__).with_name(".mim") / "configs" / name).model)
    model.train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-6, momentum=0.9)
    shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape", "batch_input_shape"), (HEIGHT, WIDTH))
    facts = shapes | {"scale_factor": (1, 1), "homography_matrix": np.eye(3, dtype=np.float32)}

    def sample():
        corners = torch.rand(12, 2) * 200
        truth = InstanceData(bboxes=torch.cat([corners, corners + 60], 1), labels=torch.ones(12).long())
        return DetDataSample(metainfo=facts, gt_instances=truth)

    labeled, unlabeled = SOFT_TEACHER_BATCH
    counts = {"sup": labeled, "unsup_teacher": unlabeled, "unsup_student": unlabeled}
    images = {branch: torch.rand(count, 3, HEIGHT, WIDTH) for branch, count in counts.items()}
    for _ in turns:
        samples = {branch: [sample() for _ in range(count)] for branch, count in counts.items()}
        optimizer.zero_grad()
        model.parse_losses(model.loss(images, samples))[0].backward()
        optimizer.step()


def ours(folder, work=our_steps, **settings):
    return Side(work, (split("bccd", 0.5, 0, folder), {"batch": 4, "device": "cpu"} | settings))


def preset(detector, folder, turns):
    name = f"unbiased-teacher-v2-{detector}"
    own, plain, own_fp32, tuned = alternate(
        turns,
        ours(folder, preset=name),
        Side(stock_steps, (detector, False)),
        ours(folder, preset=name, precision="fp32"),
        Side(stock_steps, (detector, True)),
    )
    yield line(f"A step of `{name}`", "torchvision", own, plain, tuned, memory=True)
    yield line("The same in fp32", "torchvision", own_fp32, plain, memory=True)


def our_peak(turns, data, settings):
    """Steps at the peers' size, the first of which has no optimizer's state yet."""

    def watch(_, take_step):
        started, result = time.perf_counter(), take_step()
        turns.report(time.perf_counter() - started)
        return result

    train_on(data, watch, settings | {"augment": {"scale": (1, 1)}})


def memory(folder, turns):
    for detector in ("fcos", "faster-rcnn"):
        name = f"unbiased-teacher-v2-{detector}"
        sides = alternate(turns, ours(folder, our_peak, preset=name), Side(stock_steps, (detector, False)))
        yield line(f"A step of `{name}` at 384 px alone", "torchvision", *sides, memory=True)


def soft_teacher(folder, turns):
    if not MMDET_PYTHON.exists():
        print("soft-teacher is left out: `make .peers/mmdet` installs its peer.", file=sys.stderr)
        return
    own = ours(folder, preset="soft-teacher", batch=SOFT_TEACHER_BATCH[0])
    sides = alternate(turns, own, Side(mmdet_steps, python=MMDET_PYTHON))
    yield line("A step of `soft-teacher`, batch 1+4", "MMDetection", *sides, memory=True)


def on_gpu(folder, turns):
    import torch

    if not torch.cuda.is_available():
        print("gpu is left out: there is no CUDA device.", file=sys.stderr)
        return
    for detector in ("fcos", "faster-rcnn"):
        own = ours(
            folder, preset=f"unbiased-teacher-v2-{detector}", device="cuda", network={"weights": "random"}
        )
        sides = alternate(10 * turns, own, Side(stock_steps, (detector, True, "cuda")))
        yield line(f"A step of `unbiased-teacher-v2-{detector}` on a GPU", "torchvision in bf16", *sides)
