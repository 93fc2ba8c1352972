"""YOLOv2."""

from fewbox.models.yolov2.detector import YoloV2 as YoloV2
