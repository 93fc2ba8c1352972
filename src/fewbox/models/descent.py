"""YOLO9000's way to name what it finds: by the most specific node of the tree that is sure enough."""

from dataclasses import replace

from fewbox.classes.tree_space import SURE, TreeSpace
from fewbox.core.batches import BoxBatch, Images
from fewbox.core.errors import InputError
from fewbox.core.geometry import EPSILON, take
from fewbox.models.base import Detector
from fewbox.models.suppression import gather, nms_indices


def detect_nodes(detector: Detector, images: Images, threshold: float = 0, sure: float = SURE) -> BoxBatch:
    """Boxes scored by objectness, whose labels index `detector.classes.logit_names`."""
    classes, network = detector.classes, detector.network
    if not isinstance(classes, TreeSpace):
        raise InputError("--descend needs a model with a class tree. Leave it out, or train with --tree.")
    outputs = detector(images)
    objectness, logits = detector.classify(outputs)
    candidates = detector.candidates(outputs).clipped(images.sizes)
    # Where a detector ranks by the quality of a box as well as by its class, so does this.
    quality = candidates.scores.amax(-1) / candidates.class_scores.amax(-1).clamp(min=EPSILON**4)
    scores = (objectness * quality).clamp(max=1)[..., None]
    objects = replace(candidates, class_scores=objectness[..., None], scores=scores * (scores >= threshold))
    rows, kept = nms_indices(objects, network.score_floor, network.nms_iou, network.max_detections)
    nodes = classes.descend(take(logits, rows), sure)
    return replace(gather(objects, rows, kept), labels=nodes.where(kept >= 0, -1))
