"""Learning from images that have classes but no boxes, by YOLO9000's rule."""

import torch
from torch import Tensor

from fewbox.core.geometry import take
from fewbox.methods.base import Step
from fewbox.models.base import Loss, Losses

ASSUMED_IOU = 0.3  # of the chosen prediction with the object that nobody drew
OBJECTNESS_WEIGHT = 5


def objectness_hinge(objectness: Tensor) -> Tensor:
    return OBJECTNESS_WEIGHT / 2 * (ASSUMED_IOU - objectness).clamp(min=0) ** 2


def tag_losses(step: Step) -> Losses:
    """For each tag, the one prediction that is surest of it learns its class, and that it is an object.

    No other prediction is touched, since a tag says nothing about the rest of the image.
    """
    views, classes = step.views["tagged"], step.student.classes
    tagged, labels = views.tags.float().topk(max(1, int(views.tags.sum(1).max())))  # (B, T)
    objectness, logits = step.student.classify(step.student(views.weak))
    with torch.no_grad():
        log_probabilities = take(classes.log_probabilities(logits).transpose(1, 2), labels)  # (B, T, P)
        chosen = (objectness.log()[:, None] + log_probabilities).argmax(-1)
    cross_entropy = classes.cross_entropy(take(logits, chosen), labels)
    return {
        "class/tag": step.settings.tag_weight * Loss((cross_entropy * tagged).sum(), tagged.sum()),
        "class/tag_objectness": Loss(
            (objectness_hinge(take(objectness, chosen)) * tagged).sum(), tagged.sum()
        ),
    }
