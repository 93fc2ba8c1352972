"""The recipes of the semi-supervised papers."""

from collections.abc import Callable

from fewbox.settings.layers import Layer, merge

PAPER_STEPS = 180_000


def resnet50_recipe() -> Layer:
    """What the semi-supervised papers share: Detectron2's ResNet-50 FPN, SGD, and a constant learning rate."""
    return {
        "backbone": "resnet50.tv_in1k",
        "image_size": 1066,  # a short side of 800 at 4:3
        "steps": PAPER_STEPS,
        "batch": 8,
        "unlabeled_batch": 8,
        "network": {"frozen_stride": 4, "width": 256, "score_floor": 0.05, "max_detections": 100},
        "optimizer": {
            "name": "sgd",
            "lr": 0.01,
            "backbone_lr_factor": 1.0,
            "weight_decay": 1e-4,
            "warmup": 1000 / PAPER_STEPS,
            "decay": "steps",
            "clip": 0.0,
        },
        "augment": {
            "scale": (0.5, 1.5),
            "zoom": (1.0, 1.0),
            "stretch": 0.0,
            "color": 1.0,
            "erase": 1.0,
            "labeled_views": "both",
        },
        "pseudo": {"ignore_unsure": False},
    }


def unbiased_teacher_v2_fcos() -> Layer:
    """At 10% of COCO's labels."""
    own = {
        "method": "unbiased-teacher-v2",
        "detector": "fcos",
        "network": {"nms_iou": 0.6},
        "fcos": {"strides": (8, 16, 32, 64, 128), "depth": 4, "reach": 8.0, "npll_weight": 0.0025},
        "optimizer": {"ema": 10_000 / PAPER_STEPS},
        "pseudo": {
            "burn_in": 30_000 / PAPER_STEPS,
            "threshold": 0.5,
            "class_weight": 2.0,
            "box_weight": 0.2,
            "total": "average",
            "sure": 0.2,
            "edge_set": True,
        },
    }
    return merge(resnet50_recipe(), own)


PRESETS: dict[str, Callable[[], Layer]] = {
    "unbiased-teacher-v2-fcos": unbiased_teacher_v2_fcos,
}
