"""YOLOv2."""

from fewbox.detectors.yolov2.detector import YoloV2 as YoloV2
