"""The settings that the user left open, chosen from the data, the machine and the budget."""

import numpy as np
import torch

from fewbox.data.stores import FEATURE_CACHE_BYTES
from fewbox.detectors import DETECTORS
from fewbox.detectors.backbones import PLAIN_STRIDE, is_plain_vit, plain_channels
from fewbox.detectors.regions.sampling import regions_for
from fewbox.errors import InputError
from fewbox.hardware import Hardware
from fewbox.methods import METHODS
from fewbox.settings import Settings
from fewbox.settings.layers import Layer
from fewbox.stored import to_settings
from fewbox.training import ranks
from fewbox.training.config import look_up, parse_duration, stack
from fewbox.training.inputs import Inputs

DEFAULT_TIME = "15m"
# Work is counted in quarters of an hour on two cores with bf16. These are rough speeds on that scale.
ACCELERATOR_SPEEDS = {"cuda": 40, "mps": 6}
STEPS_PER_UNIT = 3000  # so that a budget in steps is judged with no clock
# From this much work on: a backbone to train, one to keep frozen, and the width of the head.
NETWORKS = (
    (0, "convnext_atto.d2_in1k", "vit_small_patch14_dinov2.lvd142m", 64),
    (10, "convnext_tiny.fb_in22k", "vit_base_patch14_dinov2.lvd142m", 128),
)
SMALL_BOX_PIXELS, LEAST_IMAGE_SIZE = 20, 192  # at one unit of work, for a backbone that is trained
FROZEN_SIZE_FACTOR = 2  # a ViT's finest stride is twice as coarse, and its cached features cost nothing
POSES_PER_UNIT = 2400  # that a frozen ViT may encode, of all labeled images together
MEAN_POSE_AREA = 1.25  # in images, at most: zooming in adds more than zooming out saves


def paired(given: Layer, inherited: Layer) -> Layer:
    """Put the settings of `--init` under those given, and settle on a detector that the method can train."""
    name = to_settings(given, "Settings").method
    method = look_up(METHODS, name, "method")
    able = [key for key, detector in DETECTORS.items() if issubclass(detector, method.needs)]
    needed = {group: values for group, values in method.defaults.items() if group in inherited}
    given = stack({"detector": able[0]}, inherited, needed, given)
    look_up(DETECTORS, given["detector"], "detector")
    if given["detector"] not in able:
        raise InputError(f"{name} cannot train {given['detector']}. It works with: {', '.join(able)}.")
    return given


def affordable_work(settings: Settings, hardware: Hardware) -> float:
    if settings.steps:
        return settings.steps / STEPS_PER_UNIT
    cpu_speed = (torch.get_num_threads() / 2) ** 0.7 * (0.5 if hardware.precision == "fp32" else 1)
    speed = ACCELERATOR_SPEEDS.get(hardware.device.type, cpu_speed) * ranks.count()
    return speed * parse_duration(settings.time or DEFAULT_TIME) / 900


def network_for(given: Layer, hardware: Hardware) -> tuple[float, str, str, int]:
    """The work that the run affords, and the rest of its row of NETWORKS."""
    work = min(ranks.gather(affordable_work(to_settings(given, "Settings"), hardware)))
    return work, *max(network for network in NETWORKS if network[0] <= work)[1:]


def candidates(given: Layer, hardware: Hardware) -> list[str]:
    """The backbones that a trial may choose from. The first is taken if there is no trial."""
    asked, (_, trained, frozen, _) = to_settings(given, "Settings"), network_for(given, hardware)
    if "backbone" in given:
        return [asked.backbone]
    may_freeze = asked.detector == "fcos" and asked.network.weights == "pretrained"
    return [trained, frozen] if may_freeze else [trained]


def choose_image_size(inputs: Inputs, work: float, frozen: bool) -> int:
    """Large enough for the small boxes, as far as the images' own size and the budget go."""
    growth = max(work, 0.3) ** 0.2
    small_box = inputs.small_box_share()
    wanted = (
        growth * max(LEAST_IMAGE_SIZE, SMALL_BOX_PIXELS / small_box) * (FROZEN_SIZE_FACTOR if frozen else 1)
    )
    own = max(inputs.source_size(), 128) * (1.3 if frozen else 1)
    return 32 * round(min(wanted, own, (384 if frozen else 512) * growth) / 32)


def cached_poses(inputs: Inputs, work: float, size: int, channels: int) -> int:
    """As many poses of each labeled image as time and the cache allow, with room left for the others."""
    images, alone = inputs.labeled + inputs.val, not inputs.unlabeled and not inputs.tagged
    squareness = np.mean([min(s.width, s.height) / max(s.width, s.height) for s in images])
    pose_bytes = MEAN_POSE_AREA * squareness * (size / PLAIN_STRIDE) ** 2 * channels
    half = min(work * POSES_PER_UNIT * (384 / size) ** 2, FEATURE_CACHE_BYTES / 2 / pose_bytes)
    return int(np.clip(half * (2 if alone else 1) // len(images), 1, 8))


def frozen_recipe(width: int, poses: int) -> Layer:
    """A small head on a frozen plain ViT. With `poses`, the ViT's features are computed once."""
    recipe: Layer = {
        "network": {"frozen_stride": 32, "dropout": 0.25, "width": width * 3 // 2},
        "fcos": {"class_probe": True, "strides": [16, 32, 64]},
        "optimizer": {"lr": 1.7e-3},
    }
    return recipe | (
        {"augment": {"cached_poses": poses, "labeled_views": "weak", "color": 0, "erase": 0}} if poses else {}
    )


def choose(given: Layer, backbone: str, inputs: Inputs, hardware: Hardware) -> Settings:
    asked, (work, _, _, width) = to_settings(given, "Settings"), network_for(given, hardware)
    stays_frozen = given.get("network", {}).get("frozen_stride", 32) >= 32
    frozen = is_plain_vit(backbone) and stays_frozen
    size, crowd = given.get("image_size") or choose_image_size(inputs, work, frozen), inputs.crowd()
    chosen: Layer = {
        "time": DEFAULT_TIME,
        "backbone": backbone,
        "image_size": size,
        "network": {"width": width, "max_detections": max(300, 3 * crowd)},
    }
    box_sizes = torch.from_numpy(inputs.box_shares() * size)
    for_detector = DETECTORS[asked.detector].defaults(size, box_sizes, crowd)
    batches = {"batch": 8, "unlabeled_batch": 8, "tagged_batch": 8}
    chosen = stack(chosen, batches, for_detector, METHODS[asked.method].defaults)
    chosen = stack(chosen, {"batch": max(chosen["batch"] * (2 if work >= 30 else 1), 2 * ranks.count())})
    if asked.method == "auto":
        chosen = stack(chosen, {"fcos": {"regions": regions_for(crowd)}})
    if frozen:
        caches = asked.method == "auto" and asked.detector == "fcos" and hardware.device.type == "cpu"
        poses = cached_poses(inputs, work, size, plain_channels(backbone)) if caches else 0
        chosen = stack(chosen, frozen_recipe(width, poses))
    return to_settings(stack(chosen, given), "Settings")
