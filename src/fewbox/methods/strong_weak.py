"""Strong and weak heads: clean pseudo-labels train both heads, and dirty ones only the weak head.

B is the number of images, and M of boxes.
"""

from dataclasses import dataclass

from torch import Tensor

from fewbox.config.two_stage import StrongWeakSettings
from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import iou, take
from fewbox.loading.mixing import mix
from fewbox.methods.base import Method, Step, weighted_total
from fewbox.methods.supervised import labeled_inputs, with_tags
from fewbox.methods.teacher import (
    LEAST_SCORE,
    TEACHER_SETTINGS,
    fully_trusted,
    most_boxes,
    pseudo_targets,
    thresholds,
)
from fewbox.models.base import Losses
from fewbox.models.protocols import HasTwoHeads, HeadMasks
from fewbox.models.suppression import gather, nms_indices


@dataclass(frozen=True)
class GradedBoxes(BoxBatch):
    """Pseudo-labels with the two tests that they passed, which follow them through any mixing."""

    confident: Tensor  # (B, M) c ≥ τ
    agreed: Tensor  # (B, M) q ≥ ε

    @property
    def clean(self) -> Tensor:
        return self.is_target & self.confident & self.agreed

    @property
    def dirty(self) -> Tensor:
        return self.is_target & ~self.clean


def grade(found: BoxBatch, quality: Tensor, threshold: Tensor, settings: StrongWeakSettings) -> GradedBoxes:
    """The paper's table, from the (B, M) q and τ. The boxes that it drops come back as ignored."""
    confident, agreed = found.scores >= threshold, quality >= settings.agreement
    dropped = ~confident & ~(agreed & (found.scores >= settings.floor))
    return GradedBoxes(found.boxes, found.labels, found.scores, dropped, found.uncertainty, confident, agreed)


def head_masks(boxes: GradedBoxes, settings: StrongWeakSettings) -> HeadMasks:
    if settings.dirty == "good-half":
        return HeadMasks(boxes.clean, weak_class=boxes.confident, weak_box=boxes.agreed)
    return HeadMasks(boxes.clean, weak_class=boxes.is_target, weak_box=boxes.is_target)


def teacher_grades(step: Step) -> GradedBoxes:
    """The strong head's boxes after NMS. q is the IoU with the weak head's box for the same proposal."""
    teacher, views, settings = step.teacher, step.views["unlabeled"], step.settings
    assert isinstance(teacher, HasTwoHeads)
    strong, weak = teacher.both_heads(teacher(views.weak))
    rows, labels = nms_indices(strong, LEAST_SCORE, settings.network.nms_iou, most_boxes(settings))
    found = gather(strong, rows, labels).where(views.readable[:, None])
    sure, lowest = thresholds(step, found)
    boxes = grade(found, iou(found.boxes, take(weak.boxes, rows)), sure, settings.strong_weak)
    counts = {"clean": boxes.clean, "dirty": boxes.dirty, "dropped": boxes.present & boxes.ignored}
    for name, counted in counts.items():
        step.log(f"{name}_boxes", counted.sum(), views.readable.sum())
    return boxes.where(boxes.is_target | (boxes.scores > lowest))


def mutual_learning(step: Step) -> Losses:
    student, own = step.student, step.settings.strong_weak
    assert isinstance(student, HasTwoHeads)
    labeled = step.student_losses(*mix(*labeled_inputs(step.views["labeled"]), own.mosaic, own.mixup))
    targets = fully_trusted(pseudo_targets(step, teacher_grades(step)))
    images, targets = mix(step.views["unlabeled"].strong, targets, own.mosaic, own.mixup)
    assert isinstance(targets.boxes, GradedBoxes)
    unlabeled = student.losses(student.match_heads(student(images), targets, head_masks(targets.boxes, own)))
    return weighted_total(with_tags(step, labeled), unlabeled, step.settings.pseudo)


STRONG_WEAK = Method(
    mutual_learning,
    reads=f"{TEACHER_SETTINGS} pseudo.box_weight pseudo.box_loss=none strong_weak",
    needs=HasTwoHeads,
    defaults={
        "faster_rcnn": {"heads": 2, "cbam": True},
        "augment": {"mosaic": 0.0},  # the method makes its own, after labelling
        "pseudo": {"box_weight": 1.0},
    },
)
