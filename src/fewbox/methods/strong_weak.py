"""Strong and weak heads: clean pseudo boxes train both heads, and dirty ones only the weak head.

B is the number of images, and M of boxes.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import Tensor

from fewbox.batches import BoxBatch
from fewbox.data.mixing import mix
from fewbox.detectors.base import Losses
from fewbox.detectors.protocols import HasTwoHeads, Tiers
from fewbox.detectors.suppression import gather, survivors
from fewbox.geometry import iou, take
from fewbox.methods.base import Method, Source, Stage, Step
from fewbox.methods.pseudo_boxes import LEAST_SCORE, fully_trusted, most_boxes, pseudo_targets, thresholds
from fewbox.methods.supervised import labeled_inputs, with_tags
from fewbox.methods.teaching import teacher_and_student, weighted_total
from fewbox.settings import Settings
from fewbox.settings.two_stage import StrongWeakSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GradedBoxes(BoxBatch):
    """Pseudo boxes with the two tests that they passed, which follow them through any mixing."""

    confident: Tensor  # (B, M) c ≥ τ
    agreed: Tensor  # (B, M) q ≥ ε

    @property
    def clean(self) -> Tensor:
        return self.taught & self.confident & self.agreed

    @property
    def dirty(self) -> Tensor:
        return self.taught & ~self.clean


def grade(found: BoxBatch, quality: Tensor, threshold: Tensor, settings: StrongWeakSettings) -> GradedBoxes:
    """The paper's table, from the (B, M) q and τ. The boxes that it drops come back as ignored."""
    confident, agreed = found.scores >= threshold, quality >= settings.agreement
    dropped = ~confident & ~(agreed & (found.scores >= settings.floor))
    return GradedBoxes(found.boxes, found.labels, found.scores, dropped, found.uncertainty, confident, agreed)


def tiers(boxes: GradedBoxes, settings: StrongWeakSettings) -> Tiers:
    if settings.dirty == "good-half":
        return Tiers(boxes.clean, weak_class=boxes.confident, weak_box=boxes.agreed)
    return Tiers(boxes.clean, weak_class=boxes.taught, weak_box=boxes.taught)


def teacher_grades(step: Step) -> GradedBoxes:
    """The strong head's boxes after NMS. q is the IoU with the weak head's box for the same proposal."""
    teacher, views, settings = step.teacher, step.views["unlabeled"], step.settings
    assert isinstance(teacher, HasTwoHeads)
    strong, weak = teacher.both_heads(teacher(views.weak))
    rows, labels = survivors(strong, LEAST_SCORE, settings.network.nms_iou, most_boxes(settings))
    found = gather(strong, rows, labels).where(views.readable[:, None])
    sure, lowest = thresholds(step, found)
    boxes = grade(found, iou(found.boxes, take(weak.boxes, rows)), sure, settings.strong_weak)
    counts = {"clean": boxes.clean, "dirty": boxes.dirty, "dropped": boxes.present & boxes.ignored}
    for name, counted in counts.items():
        step.note(f"{name}_boxes", counted.sum(), views.readable.sum())
    return boxes.where(boxes.taught | (boxes.scores > lowest))


def mutual_learning(step: Step) -> Losses:
    student, own = step.student, step.settings.strong_weak
    assert isinstance(student, HasTwoHeads)
    labeled = step.learn(*mix(*labeled_inputs(step.views["labeled"]), own.mosaic, own.mixup))
    targets = fully_trusted(pseudo_targets(step, teacher_grades(step)))
    images, targets = mix(step.views["unlabeled"].strong, targets, own.mosaic, own.mixup)
    assert isinstance(targets.boxes, GradedBoxes)
    unlabeled = student.losses(student.match_tiers(student(images), targets, tiers(targets.boxes, own)))
    return weighted_total(with_tags(step, labeled), unlabeled, step.settings.pseudo)


def stages(settings: Settings, sources: Collection[Source]) -> list[Stage]:
    if settings.faster_rcnn.heads == 1:  # as an ablation, or taken over from the model of --init
        log.warning("With one head, dirty boxes teach nothing. --faster-rcnn.heads 2 adds the weak head.")
    planned = teacher_and_student(mutual_learning)(settings, sources)
    if settings.strong_weak.keep == "student":  # a run saves its teacher, so that ends as a copy
        planned.append(replace(planned[-1], name="keep the student", share=1e-9, lr_factor=0))
    return planned


STRONG_WEAK = Method(
    stages,
    needs=HasTwoHeads,
    defaults={
        "faster_rcnn": {"heads": 2, "cbam": True},
        "augment": {"mosaic": 0.0},  # the method makes its own, after labelling
        "pseudo": {"box_weight": 1.0},
    },
)
