"""How much work a budget affords on this machine, from a few timed steps."""

import time
from itertools import repeat

import numpy as np
import torch

from fewbox.config.parsing import to_settings
from fewbox.core import ranks
from fewbox.core.hardware import Hardware
from fewbox.datasets.dataset import Kind, Sample
from fewbox.methods.supervised import supervised_losses
from fewbox.models import create_detector
from fewbox.predictors.model import Model
from fewbox.training.trainer import Phase, Position, Trainer

# A unit of work is about a quarter of an hour on two recent cores with bf16.
UNIT_IMAGES, UNIT_SECONDS, UNIT_STEPS = 67_500, 900, 3000
LEAST_TIMED = 60  # seconds; any smaller budget gets the smallest settings
SIDE, BATCHES, WARM_UP, TIMED = 160, (8, 64), 1, 3
QUICK_STEP = 0.1  # seconds, under which a device is waiting for Python, and is tried with more


def work_in(steps: int | None, seconds: float | None, hardware: Hardware) -> float:
    """A budget in steps is judged with no clock."""
    if seconds is None:
        return (steps or 0) / UNIT_STEPS
    if seconds < LEAST_TIMED:
        return seconds / UNIT_SECONDS
    for batch in (each * ranks.count() for each in BATCHES):
        if (step := seconds_per_step(batch, hardware)) > QUICK_STEP:
            break
    return seconds * batch / step / UNIT_IMAGES


def seconds_per_step(batch: int, hardware: Hardware) -> float:
    """The quickest of a few whole steps of the smallest default network, on noise."""
    network = {"weights": "random", "frozen_depthwise": True}
    fcos = {"towers": 1, "assignment": "quality", "regions": 100}
    settings = to_settings({"image_size": SIDE, "batch": batch, "network": network, "fcos": fcos}, "Settings")
    model = Model(hardware.place(create_detector(settings, ["object"], None)).eval(), settings, hardware)
    pixels = np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    box, unmarked = np.array([[0.3, 0.3, 0.6, 0.6]]) * SIDE, np.zeros(1, bool)
    sample = Sample("", Kind.BOXED, SIDE, SIDE, box, np.zeros(1, int), unmarked, unmarked, image=pixels)
    phase, positions = Phase("timing", supervised_losses, {"labeled": [sample]}), Position(0, 0, 0.01)
    steps = Trainer(model, torch.ones(1)).train(phase, 0, repeat(positions, WARM_UP + TIMED))
    return ranks.largest(float(np.diff([time.perf_counter() for _ in steps])[WARM_UP - 1 :].min()))
