"""COCO and VOC scores, their intervals, and the threshold at which a model works best."""
