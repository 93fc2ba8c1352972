"""Strong and weak heads: clean pseudo-labels train both heads, and dirty ones only the weak head.

B is the number of images, and M of boxes.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from fewbox.config.two_stage import StrongWeakSettings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.core.geometry import EPSILON, iou, planar, take
from fewbox.loading.mixing import mix_views
from fewbox.methods.base import Method, Step, weighted_total
from fewbox.methods.supervised import labeled_inputs, with_tags
from fewbox.methods.teacher import (
    LEAST_SCORE,
    TEACHER_SETTINGS,
    fully_trusted,
    most_boxes,
    pseudo_targets,
    recent_histogram,
    student_view,
    thresholds,
)
from fewbox.models.base import Losses
from fewbox.models.protocols import HasTwoHeads, HeadMasks
from fewbox.models.suppression import Candidates, gather, nms_indices
from fewbox.pseudo_labels.thresholds import count_matched

NEIGHBOUR_IOU = 0.3  # a proposal that overlaps a box by this much is on the same object
AGREED_SHARE = 0.75  # of the confident boxes, that a fitted ε lets through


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


def grade(found: BoxBatch, confident: Tensor, agreed: Tensor, floor: float) -> GradedBoxes:
    """The paper's table, from its two (B, M) tests. The boxes that it drops come back as ignored."""
    dropped = ~confident & ~(agreed & (found.scores >= floor))
    return GradedBoxes(found.boxes, found.labels, found.scores, dropped, found.uncertainty, confident, agreed)


def head_masks(boxes: GradedBoxes, settings: StrongWeakSettings) -> HeadMasks:
    if settings.dirty == "good-half":
        return HeadMasks(boxes.clean, weak_class=boxes.confident, weak_box=boxes.agreed)
    return HeadMasks(boxes.clean, weak_class=boxes.is_target, weak_box=boxes.is_target)


def neighbour_agreement(found: BoxBatch, proposals: Tensor, weak: Candidates) -> Tensor:
    """(B, M) the mean IoU of each box with the weak head's boxes for the (B, R, 4) proposals on its object.

    Each counts by its score for the box's class. Two heads that learnt the same boxes make the same
    mistake on one proposal, but not from different ones.
    """
    near = iou(found.boxes[:, :, None], planar(proposals)[:, None]) >= NEIGHBOUR_IOU
    weights = near * take(weak.scores.mT, found.labels.clamp(min=0))
    overlaps = iou(found.boxes[:, :, None], planar(weak.boxes)[:, None])
    return (overlaps * weights).sum(-1) / weights.sum(-1).clamp(min=EPSILON)


def teacher_boxes_and_quality(step: Step) -> tuple[BoxBatch, Tensor]:
    """The strong head's boxes after NMS, and their (B, M) q."""
    teacher, views, settings = step.teacher, step.views["unlabeled"], step.settings
    assert isinstance(teacher, HasTwoHeads)
    proposals, strong, weak = teacher.both_heads(teacher(views.weak))
    rows, labels = nms_indices(strong, LEAST_SCORE, settings.network.nms_iou, most_boxes(settings))
    found = gather(strong, rows, labels).where(views.readable[:, None])
    if settings.strong_weak.compare == "proposal" or weak is strong:
        return found, iou(found.boxes, take(weak.boxes, rows))
    return found, neighbour_agreement(found, proposals, weak)


def least_agreement(step: Step, confident: BoxBatch, quality: Tensor) -> Tensor | float:
    """ε, as given or fitted to the recent confident boxes."""
    if (given := step.settings.strong_weak.agreement) is not None:
        return given
    if step.settings.faster_rcnn.heads == 1:
        return 0
    histogram = recent_histogram(step, replace(confident, scores=quality), "agreement").sum(0, keepdim=True)
    return count_matched(histogram, AGREED_SHARE * histogram.sum(1))


def teacher_grades(step: Step, found: BoxBatch, quality: Tensor) -> GradedBoxes:
    sure, lowest = thresholds(step, found)
    confident = found.scores >= sure
    agreed = quality >= least_agreement(step, found.where(confident), quality)
    boxes = grade(found, confident, agreed, step.settings.strong_weak.floor)
    counts = {"clean": boxes.clean, "dirty": boxes.dirty, "dropped": boxes.present & boxes.ignored}
    for name, counted in counts.items():
        step.log(f"{name}_boxes", counted.sum(), step.views["unlabeled"].readable.sum())
    return boxes.where(boxes.is_target | (boxes.scores > lowest))


def mixed_labeled_inputs(step: Step) -> tuple[Images, Targets]:
    own = step.settings.strong_weak
    if not own.mix_labeled:
        return labeled_inputs(step.views["labeled"])
    views = step.with_partners("labeled", own.mosaic, own.mixup).views["labeled"]
    (images, targets), count = labeled_inputs(views), len(views.seeds)
    each_view = (slice(start, start + count) for start in range(0, len(images), count))
    mixed = (mix_views(views, images[at], targets[at], own.mosaic, own.mixup) for at in each_view)
    (images, *more_images), (targets, *more_targets) = zip(*mixed, strict=True)
    return images.cat(*more_images), targets.cat(*more_targets)


def mutual_learning(step: Step) -> Losses:
    student, own = step.student, step.settings.strong_weak
    assert isinstance(student, HasTwoHeads)
    step = step.with_partners("unlabeled", own.mosaic, own.mixup)
    targets = fully_trusted(pseudo_targets(step, teacher_grades(step, *teacher_boxes_and_quality(step))))
    images, targets = student_view(step, targets, own.mosaic, own.mixup)
    assert isinstance(targets.boxes, GradedBoxes)
    labeled_images, truth = mixed_labeled_inputs(step)
    labeled_outputs, outputs = step.student_outputs(labeled_images, images)
    labeled = with_tags(step, student.losses(student.match(labeled_outputs, truth)))
    unlabeled = student.losses(student.match_heads(outputs, targets, head_masks(targets.boxes, own)))
    return weighted_total(labeled, unlabeled, step.settings.pseudo)


STRONG_WEAK = Method(
    mutual_learning,
    reads=f"{TEACHER_SETTINGS} pseudo.box_weight pseudo.box_loss=none pseudo.mask strong_weak",
    needs=HasTwoHeads,
    defaults={
        "faster_rcnn": {"heads": 2, "cbam": True},
        "pseudo": {"class_weight": 2.0, "box_weight": 1.0, "total": "sum", "mask": 0.5},
        "strong_weak": {"agreement": None, "compare": "neighbours", "mixup": 0.5, "mix_labeled": False},
    },
)
