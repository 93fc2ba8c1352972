"""The settings that the user left open, chosen from the data, the machine and the budget."""

import logging

import numpy as np
import torch

from fewbox.detectors import DETECTORS
from fewbox.detectors.backbones import check_backbone
from fewbox.errors import InputError
from fewbox.hardware import Hardware
from fewbox.methods import METHODS
from fewbox.settings import Settings
from fewbox.settings.layers import Layer
from fewbox.stored import to_settings
from fewbox.training import ranks
from fewbox.training.config import look_up, parse_duration, stack
from fewbox.training.inputs import Inputs

log = logging.getLogger(__name__)

DEFAULT_TIME = "15m"
# Work is counted in quarters of an hour on two cores with bf16. These are rough speeds on that scale.
ACCELERATOR_SPEEDS = {"cuda": 40, "mps": 6}
STEPS_PER_UNIT = 3000  # so that a budget in steps is judged with no clock
# From this much work on: the backbone, the width of the head, and the batch.
NETWORKS = (
    (0, "convnext_atto.d2_in1k", 96, 8),
    (12, "convnext_tiny.fb_in22k", 128, 8),
    (60, "convnext_tiny.fb_in22k", 192, 16),
)
SMALL_BOX_PIXELS = 20  # what the side of a small box should come to, at one unit of work
LEAST_IMAGE_SIZE = 192


def check_pairing(settings: Settings) -> None:
    method = look_up(METHODS, settings.method, "method")
    if not issubclass(look_up(DETECTORS, settings.detector, "detector"), method.needs):
        able = [name for name, detector in DETECTORS.items() if issubclass(detector, method.needs)]
        raise InputError(
            f"{settings.method} cannot train {settings.detector}. It works with: {', '.join(able)}."
        )


def affordable_work(settings: Settings, hardware: Hardware) -> float:
    if settings.steps:
        return settings.steps / STEPS_PER_UNIT
    cpu_speed = (torch.get_num_threads() / 2) ** 0.7 * (0.5 if hardware.precision == "fp32" else 1)
    speed = ACCELERATOR_SPEEDS.get(hardware.device.type, cpu_speed) * ranks.count()
    return speed * parse_duration(settings.time or DEFAULT_TIME) / 900


def choose_image_size(inputs: Inputs, work: float) -> int:
    """Large enough for the small boxes, as far as the images' own size and the budget go."""
    growth = max(work, 0.3) ** 0.2
    small_box = np.quantile(np.sqrt(inputs.box_shares().prod(1)), 0.15)
    wanted = growth * max(LEAST_IMAGE_SIZE, SMALL_BOX_PIXELS / small_box)
    own = np.median([max(sample.width, sample.height) for sample in inputs.labeled])
    return 32 * round(min(wanted, max(own, 128), 512 * growth) / 32)


def choose(given: Layer, inputs: Inputs, hardware: Hardware) -> Settings:
    asked = to_settings(given, "Settings")
    if not asked.time and not asked.steps:
        log.info("No budget was given, so this run takes %s. --time or --steps sets another.", DEFAULT_TIME)
    work = min(ranks.gather(affordable_work(asked, hardware)))
    _, backbone, width, batch = max(network for network in NETWORKS if network[0] <= work)
    image_size = given.get("image_size") or choose_image_size(inputs, work)
    batch = max(batch, 2 * ranks.count())
    chosen = {
        "time": DEFAULT_TIME,
        "backbone": backbone,
        "image_size": image_size,
        "network": {"width": width},
    }
    chosen |= dict.fromkeys(("batch", "unlabeled_batch", "tagged_batch"), batch)
    for_detector = DETECTORS[asked.detector].defaults(
        image_size, torch.from_numpy(inputs.box_shares() * image_size)
    )
    settings = to_settings(stack(chosen, for_detector, METHODS[asked.method].defaults, given), "Settings")
    check_backbone(settings.backbone)
    return settings
