"""The detectors, by name."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbox.classes.tree_space import class_space
from fewbox.config import Settings
from fewbox.models.backbones import create_backbone
from fewbox.models.base import Detector
from fewbox.models.classifier import Classifier
from fewbox.models.faster_rcnn import FasterRcnn
from fewbox.models.fcos import Fcos
from fewbox.models.yolov2 import YoloV2

DETECTORS: dict[str, type[Detector]] = {
    "fcos": Fcos,
    "faster-rcnn": FasterRcnn,
    "yolov2": YoloV2,
    "classifier": Classifier,
}


@torch.inference_mode(False)  # a backbone finds its frozen layers by autograd, whatever the caller's mode
def create_detector(settings: Settings, class_names: Sequence[str], tree: Any) -> Detector:
    """`tree` is a class tree as JSON, or None for flat classes."""
    kind, network = DETECTORS[settings.detector], settings.network
    backbone = create_backbone(settings.backbone, network, settings.yolov2 if kind is YoloV2 else None)
    return kind(backbone, class_space(class_names, tree), network, getattr(settings, kind.settings_group))
