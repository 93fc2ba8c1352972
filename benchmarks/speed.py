"""A whole step of the presets, loading included, beside the same network work on stock torchvision.

    python benchmarks/speed.py [fcos] [faster-rcnn] [fcos-fp32] [faster-rcnn-fp32]

A step is 12 student and 4 teacher images. Stock torchvision gets random tensors of 384 × 288, with its
stem, first stage and batch norm frozen: a pass without gradients, then forward, backward and SGD.
fewbox reads bccd, and its scale jitter is centred on that size. Run it on an idle machine.
"""

import functools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
from common import fewbox, print_table, split

from fewbox.stored import read_facts
from fewbox.training.folder import RunFolder

ROWS = ("fcos", "faster-rcnn", "fcos-fp32", "faster-rcnn-fp32")
STOCK_STEPS, FEWBOX_STEPS = 3, 26  # after burn-in, three turns through the seven scales


def stock_steps(detector, fast):
    import torch
    from torchvision.models import detection, resnet50
    from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
    from torchvision.ops import FrozenBatchNorm2d
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    body, sizes = (
        resnet50(norm_layer=FrozenBatchNorm2d, zero_init_residual=True),
        {"min_size": 288, "max_size": 384},
    )
    if detector == "fcos":
        pyramid = _resnet_fpn_extractor(
            body, 3, returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256)
        )
        model = detection.FCOS(pyramid, num_classes=3, **sizes)
    else:
        model = detection.FasterRCNN(_resnet_fpn_extractor(body, 3), num_classes=4, **sizes)
    model.to(memory_format=torch.channels_last if fast else torch.contiguous_format)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-6, momentum=0.9)
    corners = torch.rand(12, 2) * 200
    targets = [
        {"boxes": torch.cat([corners, corners + 60], 1), "labels": torch.ones(12, dtype=torch.long)}
    ] * 12

    seconds = []
    for _ in range(1 + STOCK_STEPS):
        images, started = list(torch.rand(16, 3, 288, 384)), time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=fast), torch.no_grad():
            model.eval()(images[:4])
        with torch.autocast("cpu", torch.bfloat16, enabled=fast):
            loss = sum(model.train()(images[4:], targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    return seconds[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


@functools.cache
def stock(detector, fast):
    """Step times and peak GB, from a process of its own. `fast` is bf16 with channels last."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(stock_steps, detector, fast).result()


def ours(detector, precision, folder):
    data, run = split("bccd", 0.5, 0, folder), RunFolder(f"{folder}/{detector}-{precision}")
    finished = fewbox(
        *("train", "--preset", f"unbiased-teacher-v2-{detector}", "--image-size", 384, "--batch", 4),
        *("--labeled", data / "labeled.json", "--unlabeled", data / "unlabeled.txt", "--out", run.path),
        *("--steps", FEWBOX_STEPS, "--precision", precision, "--device", "cpu"),
    )
    return read_facts(run.checkpoint, "checkpoint")["record"]["stages"][-1]["step_seconds"], finished.peak_gb


def summary(seconds):
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for row in sys.argv[1:] or ROWS:
            detector, precision = row.removesuffix("-fp32"), "fp32" if row.endswith("-fp32") else "auto"
            own, own_gb = ours(detector, precision, folder)
            (plain, plain_gb), (fast, _) = stock(detector, False), stock(detector, True)
            ratios = (
                f"{average(plain) / average(own):.2f}×" for average in (statistics.median, statistics.fmean)
            )
            rows.append(
                [row, summary(own), summary(plain), summary(fast), *ratios, f"{own_gb:.1f} / {plain_gb:.1f}"]
            )
    print(f"Seconds a step on {psutil.cpu_count()} cores: median (least to most)")
    header = [
        "Row",
        "fewbox",
        "Stock, fp32",
        "Stock, bf16",
        "Ratio of medians",
        "Ratio of means",
        "GB, ours / stock",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
