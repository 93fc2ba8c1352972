"""The settings that the user left open, chosen from the data, the machine and the budget."""

from typing import NamedTuple

import torch

from fewbox.config import Settings
from fewbox.config.layers import Layer, Request
from fewbox.core import ranks
from fewbox.datasets.training_data import TrainingData
from fewbox.methods.base import Method
from fewbox.models import DETECTORS
from fewbox.models.backbones import is_plain_vit
from fewbox.recipes.speed import work_in
from fewbox.runs.run import Run

SMALL_BOX_PIXELS, LEAST_IMAGE_SIZE = 20, 192  # at one unit of work, for a backbone that is trained
FROZEN_SIZE_FACTOR = 2  # a ViT's finest stride is twice as coarse, and its cached features cost nothing


class Networks(NamedTuple):
    least_work: float
    convnet: str  # which is trained
    vit: str  # which stays frozen
    width: int  # of the head


NETWORKS = (
    Networks(0, "convnext_atto.d2_in1k", "vit_small_patch14_dinov2.lvd142m", 64),
    Networks(10, "convnext_tiny.fb_in22k", "vit_base_patch14_dinov2.lvd142m", 128),
)


def affordable(run: Run) -> tuple[float, Networks]:
    asked = run.request.settings
    work = run.step("affordable work", lambda: work_in(asked.steps, asked.seconds, run.hardware))
    return work, max(networks for networks in NETWORKS if networks.least_work <= work)


def choose_image_size(data: TrainingData, work: float, frozen: bool) -> int:
    """Large enough for the small boxes, as far as the images' own size and the budget go."""
    growth = max(work, 0.1 if frozen else 0.3) ** 0.2
    small_box = data.small_box_share()
    wanted = (
        growth * max(LEAST_IMAGE_SIZE, SMALL_BOX_PIXELS / small_box) * (FROZEN_SIZE_FACTOR if frozen else 1)
    )
    own = max(data.source_size(), 128) * (1.3 if frozen else 1)
    return 32 * round(min(wanted, own, (384 if frozen else 512) * growth) / 32)


def choose(run: Run, method: Method, *preferred: Layer, request: Request | None = None) -> Settings:
    """`preferred` are the recipe's own choices, which beat these. `request` is the run's, by default."""
    (work, networks), request, data = affordable(run), request or run.request, run.data
    asked = request.over({"backbone": networks.convnet, "network": {"frozen_stride": 32}}, *preferred)
    frozen = is_plain_vit(asked.backbone) and asked.network.frozen_stride >= 32
    size = request.over({"image_size": choose_image_size(data, work, frozen)}, *preferred).image_size
    network = {"width": networks.width, "max_detections": max(300, 3 * data.crowd())}
    batch = method.defaults.get("batch", 8) * (2 if work >= 30 else 1)
    choices: list[Layer] = [
        {"backbone": asked.backbone, "image_size": size, "network": network},
        {"batch": 8, "unlabeled_batch": 8, "tagged_batch": 8},
        DETECTORS[asked.detector].defaults(size, torch.from_numpy(data.box_shares() * size), data.crowd()),
        method.defaults,
        {"batch": max(batch, 2 * ranks.count())},
    ]
    if frozen:  # a small head on a plain ViT
        head = {"frozen_stride": 32, "dropout": 0.25, "width": networks.width * 3 // 2}
        fcos = {"class_probe": True, "strides": [16, 32, 64]}
        choices.append({"network": head, "fcos": fcos, "optimizer": {"lr": 1.7e-3}})
    if asked.augment.cached_poses:
        choices.append({"augment": {"labeled_views": "weak", "color": 0, "erase": 0}})
    return request.over(*choices, *preferred)
