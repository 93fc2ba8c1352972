"""CSD (Jeong et al., 2019): one network must say the same of an image and of its mirror image.

B is the number of images, P of reference boxes per image, and K of classes.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.classes.space import ClassSpace
from fewbox.core.batches import Images
from fewbox.core.geometry import area
from fewbox.methods.base import Method, Step, weigh
from fewbox.methods.supervised import labeled_inputs, with_tags
from fewbox.models.base import Loss, Losses
from fewbox.models.protocols import HasReferenceBoxes, RegionPredictions
from fewbox.models.regions.coding import center_deltas

RISEN, FALLING = 32 / 120, 100 / 120  # shares of the run
SHIFT_SCALE, GROWTH_SCALE = 10, 5  # of SSD's deltas


def ramp(progress: float) -> float:
    """The weight of the consistency losses."""
    rise, fall = max(0, 1 - progress / RISEN), max(0, progress - FALLING) / (1 - FALLING)
    return math.exp(-5 * rise**2 - 12.5 * fall**2)


def mirror(boxes: Tensor, width: int) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([width - right, top, width - left, bottom], -1)


def log_distribution(predictions: RegionPredictions, classes: ClassSpace) -> Tensor:
    """(B, P, K + 1) over the classes and, last, the background."""
    logits = predictions.object_logits[..., None]
    of_classes = F.logsigmoid(logits) + classes.log_probabilities(predictions.class_logits)
    return torch.cat([of_classes, F.logsigmoid(-logits)], -1).log_softmax(-1)  # a tree's classes may overlap


def class_consistency(first: Tensor, second: Tensor) -> Tensor:
    """(B, P) the mean of the two KL divergences between log-distributions, each with its target fixed."""
    pairs = (first, second), (second, first)
    there, back = (F.kl_div(own, other.detach(), reduction="none", log_target=True) for own, other in pairs)
    return (there + back).sum(-1) / 2


def box_consistency(first: Tensor, second: Tensor) -> Tensor:
    """(B, P) the mean squared difference between the deltas of two (B, P, 4) boxes."""
    difference = center_deltas(first.detach(), first) - center_deltas(first.detach(), second)
    return (
        torch.cat([SHIFT_SCALE * difference[..., :2], GROWTH_SCALE * difference[..., 2:]], -1)
        .square()
        .mean(-1)
    )


def compare_with_mirror(step: Step, images: Images, outputs: Any, readable: Tensor | bool) -> Tensor:
    """The summed class and box consistency, and the number of reference boxes that hold an object."""
    student, width = step.student, images.pixels.shape[-1]
    assert isinstance(student, HasReferenceBoxes)
    mirrored = student(replace(images, pixels=images.pixels.flip(-1)))  # with its padding, so cells line up
    references = student.reference_boxes(outputs)
    own, other = (
        student.predict_regions(outputs, references),
        student.predict_regions(mirrored, mirror(references, width)),
    )
    first, second = (log_distribution(predictions, student.classes) for predictions in (own, other))
    paired = (first[..., :-1].amax(-1) > first[..., -1]) & (area(references) > 0) & readable
    apart = box_consistency(own.boxes, mirror(other.boxes, width))
    return (torch.stack([class_consistency(first, second), apart, torch.ones_like(apart)]) * paired).sum(
        (1, 2)
    )


def consistency_training(step: Step) -> Losses:
    student, pseudo, views = step.student, step.settings.pseudo, step.views["unlabeled"]
    images, targets = labeled_inputs(step.views["labeled"])
    outputs = student(images)
    labeled = compare_with_mirror(step, images, outputs, True)
    unlabeled = compare_with_mirror(step, views.weak, student(views.weak), views.readable[:, None])
    step.log("paired_places", unlabeled[2], views.readable.sum())
    classes, boxes, count = labeled + unlabeled
    weight, count = ramp(step.progress), count.detach()
    consistency = {"class": weight * Loss(classes, count), "box": weight * Loss(boxes, count)}
    supervised = with_tags(step, student.losses(student.match(outputs, targets)))
    return supervised | weigh(consistency, pseudo.class_weight, pseudo.box_weight, "consistency")


CSD = Method(consistency_training, reads="pseudo.class_weight pseudo.box_weight", needs=HasReferenceBoxes)
