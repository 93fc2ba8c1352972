"""The recipes of YOLOv2 and YOLO9000, as darknet's released .cfg files train them."""

from collections.abc import Callable

from fewbox.config.layers import Layer, merge

BATCH = 64
WARMUP_STEPS, PRIOR_WARMUP_IMAGES = 1000, 12_800


def darknet_recipe(steps: int, drops: tuple[int, int], image_size: int) -> Layer:
    return {
        "method": "supervised",
        "detector": "yolov2",
        "backbone": "darknet19",
        "image_size": image_size,
        "steps": steps,
        "batch": BATCH,
        "network": {
            "frozen_stride": 0,
            "width": 1024,
            "nms_iou": 0.45,
            "vote_iou": 0.0,
            "score_floor": 0.005,
        },
        "yolov2": {
            "stride": 32,
            "norm": "batch",
            "objectness": "squared",
            "helper_iou": 1.0,
            "spare_undeclared": False,
            "coord_scale": 1.0,
            "object_scale": 5.0,
            "prior_warmup": PRIOR_WARMUP_IMAGES / BATCH / steps,
        },
        "optimizer": {
            "name": "sgd",
            "lr": 0.001,
            "backbone_lr_factor": 1.0,
            "weight_decay": 5e-4,
            "warmup": WARMUP_STEPS / steps,
            "warmup_power": 4.0,
            "decay": "steps",
            "drops": tuple(drop / steps for drop in drops),
            "clip": 0.0,
            "ema": 0.0,
        },
        "augment": {
            "scale": (320 / image_size, 608 / image_size),
            "scale_every": 10,
            "stretch": 0.3,
            "mosaic": 0.0,
            "erase": 0.0,
            "labeled_views": "strong",
        },
    }


def yolov2() -> Layer:
    """On VOC. The five priors are fitted to the data, as in the paper."""
    return darknet_recipe(80_200, (40_000, 60_000), 416)


def yolo9000() -> Layer:
    """On COCO and ImageNet: one output layer with three priors, and four tagged images to each boxed one."""
    own = {
        "batch": 13,
        "tagged_batch": BATCH - 13,
        "tag_weight": 1.0,
        "tag_average": "together",
        "yolov2": {"head": "linear", "priors": (24.92, 36.5, 96.17, 138.01, 295.27, 307.83)},
        "augment": {"stretch": 0.2},
    }
    return merge(darknet_recipe(500_200, (400_000, 450_000), 544), own)


PRESETS: dict[str, Callable[[], Layer]] = {"yolov2": yolov2, "yolo9000": yolo9000}
