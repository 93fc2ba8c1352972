"""The detectors, by name."""

from fewbox.detectors.base import Detector
from fewbox.detectors.classifier import Classifier
from fewbox.detectors.faster_rcnn import FasterRcnn
from fewbox.detectors.fcos import Fcos
from fewbox.detectors.yolov2 import YoloV2

DETECTORS: dict[str, type[Detector]] = {
    "fcos": Fcos,
    "faster-rcnn": FasterRcnn,
    "yolov2": YoloV2,
    "classifier": Classifier,
}
