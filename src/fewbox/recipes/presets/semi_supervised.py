"""The recipes of the semi-supervised papers. Without a suffix, each is for 10% of COCO's labels."""

from collections.abc import Callable
from functools import partial

from fewbox.config.layers import Layer, merge

PAPER_STEPS = 180_000


def resnet50_recipe() -> Layer:
    """What the papers share: Detectron2's ResNet-50 FPN, SGD, and a constant learning rate."""
    return {
        "backbone": "resnet50.tv_in1k",
        "image_size": 1066,  # a short side of 800 at 4:3
        "steps": PAPER_STEPS,
        "batch": 8,
        "unlabeled_batch": 8,
        "network": {
            "frozen_stride": 4,
            "width": 256,
            "vote_iou": 0.0,
            "score_floor": 0.05,
            "max_detections": 100,
        },
        "optimizer": {
            "name": "sgd",
            "lr": 0.01,
            "backbone_lr_factor": 1.0,
            "weight_decay": 1e-4,
            "warmup": 1000 / PAPER_STEPS,
            "warmup_steps": 100,  # without any, a short run at this rate diverges
            "decay": "steps",
            "clip": 0.0,
            "ema_ramp": 0.0,
        },
        "augment": {
            "scale": (0.5, 1.5),
            "zoom": (1.0, 1.0),
            "stretch": 0.0,
            "mosaic": 0.0,
            "color": 1.0,
            "erase": 1.0,
            "labeled_views": "both",
        },
        "pseudo": {
            "ignore_unsure": False,
            "total": "sum",
            "gate": "teacher-sure",
            "mask": 0.0,
            "mixup": 0.0,
        },
    }


def phases(burn_in: int, keep_rate: float, class_weight: float, steps: int = PAPER_STEPS) -> Layer:
    """The papers count in steps, and the settings in shares of the run."""
    return {
        "steps": steps,
        "optimizer": {"warmup": 1000 / steps, "ema": 1 / (1 - keep_rate) / steps if keep_rate else 0.0},
        "pseudo": {"burn_in": burn_in / steps, "class_weight": class_weight},
    }


FCOS = {
    "detector": "fcos",
    "network": {"nms_iou": 0.6},
    "fcos": {
        "strides": (8, 16, 32, 64, 128),
        "depth": 4,
        "towers": 2,
        "reach": 8.0,
        "assignment": "standard",
        "bin_weight": 0.0,
        "npll_weight": 0.0,
    },
}
FASTER_RCNN = {
    "detector": "faster-rcnn",
    "network": {"nms_iou": 0.5},
    "faster_rcnn": {
        "finest_stride": 4,
        "levels": 5,
        "anchor_size": 8.0,
        "anchor_ratios": (0.5, 1.0, 2.0),
        "anchor_iou": 0.7,
        "candidates": 2000,
        "proposals": 1000,
        "regions": 512,
        "region_cells": 14.0,
        "hidden": 1024,
        "focal_gamma": 0.0,
        "uncertainty_unit": 0.1,
        "npll_weight": 0.0,
    },
}


def unbiased_teacher_v2_fcos() -> Layer:
    own = {
        "method": "unbiased-teacher-v2",
        "fcos": {"npll_weight": 0.0025},
        "pseudo": {"threshold": 0.5, "box_weight": 0.2, "total": "average", "sure": 0.2, "edge_set": True},
    }
    return merge(resnet50_recipe(), FCOS, phases(30_000, 0.9999, 2.0), own)


def unbiased_teacher_v2_faster_rcnn() -> Layer:
    own = {
        "method": "unbiased-teacher-v2",
        "faster_rcnn": {"focal_gamma": 1.5, "npll_weight": 0.05},
        "pseudo": {"threshold": 0.7, "box_weight": 1.0, "sure": 0.5},
    }
    return merge(resnet50_recipe(), FASTER_RCNN, phases(2000, 0.9996, 4.0), own)


def strong_weak() -> Layer:
    own = {
        "method": "strong-weak",
        "batch": 16,
        "unlabeled_batch": 16,
        "faster_rcnn": {"heads": 2, "cbam": True},
        "optimizer": {"lr": 0.02},
        "augment": {"scale": (1.0, 1.0), "labeled_views": "strong"},
        "pseudo": {"threshold": 0.7, "box_weight": 1.0, "total": "average"},
        "strong_weak": {
            "agreement": 0.6,
            "compare": "proposal",
            "floor": 0.5,
            "mixup": 0.5,
            "mosaic": 0.5,
            "mix_labeled": True,
        },
    }
    return merge(resnet50_recipe(), FASTER_RCNN, phases(2000, 0.9999, 1.0), own)


def unbiased_teacher() -> Layer:
    own = {
        "method": "unbiased-teacher",
        "faster_rcnn": {"focal_gamma": 1.5},
        "augment": {"scale": (0.8, 1.0)},
        "pseudo": {"threshold": 0.7},
    }
    return merge(resnet50_recipe(), FASTER_RCNN, phases(2000, 0.9996, 4.0), own)


def stac() -> Layer:
    """The teacher and the student each have a full schedule."""
    own = {
        "method": "stac",
        "faster_rcnn": {"regions": 64},
        "optimizer": {"warmup": 1000 / PAPER_STEPS},
        "augment": {"scale": (0.625, 1.0), "labeled_views": "weak"},
        "pseudo": {"threshold": 0.9, "box_weight": 2.0},
    }
    return merge(resnet50_recipe(), FASTER_RCNN, phases(PAPER_STEPS, 0, 2.0, 2 * PAPER_STEPS), own)


def csd() -> Layer:
    own = {
        "method": "csd",
        "augment": {"scale": (1.0, 1.0), "labeled_views": "weak"},
        "pseudo": {"box_weight": 1.0},
    }
    return merge(resnet50_recipe(), FASTER_RCNN, phases(0, 0, 1.0, 120_000), own)


def soft_teacher() -> Layer:
    own = {
        "method": "soft-teacher",
        "unlabeled_batch": 32,
        "optimizer": {"drops": (120_000 / PAPER_STEPS, 160_000 / PAPER_STEPS), "ema_ramp": 1.0},
        "augment": {"labeled_views": "weak"},
        "pseudo": {"threshold": 0.9, "box_weight": 4.0},
    }
    return merge(resnet50_recipe(), FASTER_RCNN, phases(0, 0.999, 4.0), own)


def on_fcos(recipe: Callable[[], Layer]) -> Layer:
    """A baseline on FCOS as it was before Unbiased Teacher v2: with centre sampling and the box score.

    The threshold is FCOS's, since its sigmoid scores seldom reach those of a softmax.
    """
    pseudo = {"threshold": 0.5, "total": "average", "select_by": "box-score"}
    return merge(recipe(), FCOS, {"fcos": {"assignment": "center"}, "pseudo": pseudo})


def variant(recipe: Callable[[], Layer], changes: Layer) -> Layer:
    return merge(recipe(), changes)


# The second version has no published settings for 0.5%, VOC or COCO-additional. They are taken from 1%,
# and from the first version.
VOC = phases(30_000, 0.999, 2.0)
VARIANTS: dict[str, dict[str, Layer]] = {
    "unbiased-teacher-v2-fcos": {
        "coco-0.5": phases(10_000, 0.9999, 3.0),
        "coco-1": phases(10_000, 0.9999, 3.0),
        "coco-2": phases(15_000, 0.9999, 3.0),
        "coco-5": phases(20_000, 0.9999, 2.0),
        "coco-additional": phases(90_000, 0.9999, 2.0, 720_000),
        "voc": VOC,
    },
    "unbiased-teacher-v2-faster-rcnn": {
        "coco-0.5": phases(2000, 0.9996, 4.0),
        "coco-1": phases(2000, 0.9996, 4.0),
        "coco-2": phases(2000, 0.9996, 3.0),
        "coco-5": phases(2000, 0.9996, 2.0),
        "coco-additional": phases(90_000, 0.9996, 2.0, 720_000),
        "voc": VOC,
    },
    "unbiased-teacher": {"coco-additional": phases(90_000, 0.9996, 2.0, 360_000), "voc": VOC},
}

PRESETS: dict[str, Callable[[], Layer]] = {
    "unbiased-teacher-v2-fcos": unbiased_teacher_v2_fcos,
    "unbiased-teacher-v2-faster-rcnn": unbiased_teacher_v2_faster_rcnn,
    "strong-weak": strong_weak,
    "unbiased-teacher": unbiased_teacher,
    "stac": stac,
    "csd": csd,
    "soft-teacher": soft_teacher,
}
PRESETS |= {f"{name}-fcos": partial(on_fcos, PRESETS[name]) for name in ("unbiased-teacher", "stac", "csd")}
PRESETS |= {
    f"{name}-{protocol}": partial(variant, PRESETS[name], changes)
    for name, protocols in VARIANTS.items()
    for protocol, changes in protocols.items()
}
