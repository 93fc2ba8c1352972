"""Faster R-CNN with a feature pyramid, an uncertainty for each edge, and one or two heads."""

from fewbox.models.faster_rcnn.detector import FasterRcnn

__all__ = ["FasterRcnn"]
