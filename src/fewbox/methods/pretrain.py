"""YOLOv2's classifier: most of the run at a low resolution, and its end at twice that."""

from fewbox.detectors.classifier import Classifier
from fewbox.methods.base import Method, Stage
from fewbox.methods.supervised import supervised_losses

HIGH_RESOLUTION_SHARE = 0.15

PRETRAIN = Method(
    lambda settings, sources: [
        Stage("low resolution", 1 - HIGH_RESOLUTION_SHARE, supervised_losses, size_factor=0.5),
        Stage("high resolution", HIGH_RESOLUTION_SHARE, supervised_losses, new_schedule=True, lr_factor=0.3),
    ],
    needs=Classifier,
    defaults={
        "batch": 16,
        "network": {"frozen_stride": 0, "score_floor": 0.0, "max_detections": 10},
        "augment": {"mosaic": 0.0, "zoom": (1.0, 1.4)},
    },
)
