"""From a teacher's predictions on unlabeled images to pseudo-labels, within a step."""

from dataclasses import replace

import torch
from torch import Tensor

from fewbox.config import Settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.loading.mixing import mask, mix_views
from fewbox.methods.base import Step
from fewbox.models.suppression import Candidates, suppress
from fewbox.pseudo_labels.thresholds import count_matched, score_histogram

# The settings that every method with a teacher reads.
TEACHER_SETTINGS = (
    "pseudo.burn_in pseudo.threshold pseudo.ignore_unsure pseudo.labels pseudo.class_weight pseudo.total"
)
LEAST_SCORE = 0.05  # a teacher's box with a lower class probability is background
REMEMBERED_IMAGES = 500  # by the histogram that fitted thresholds come from
# Boxes per image that are taught, and that are at least ignored, as multiples of the labeled set's.
KEPT_RATE, UNSURE_RATE = 0.8, 2.5
LEAST_FITTED_THRESHOLD = 0.2  # unlabeled images may hold far fewer objects than labeled ones


def most_boxes(settings: Settings) -> int:
    """That a teacher draws on one image: 100, or more where the model is set up for crowds."""
    return max(100, settings.network.max_detections // 3)


def teacher_boxes(step: Step, candidates: Candidates) -> BoxBatch:
    """The boxes that survive NMS, on the unlabeled images that could be read."""
    found = suppress(candidates, LEAST_SCORE, step.settings.network.nms_iou, most_boxes(step.settings))
    return found.where(step.views["unlabeled"].readable[:, None])


def recent_histogram(step: Step, found: BoxBatch, name: str) -> Tensor:
    """(K, bins) the teacher's boxes per image over the recent steps, this one included."""
    counts = score_histogram(found.labels, found.scores, len(step.boxes_per_image))
    images = step.views["unlabeled"].readable.sum().expand(len(counts), 1)
    seen = step.sum_over_ranks(torch.cat([counts, images], 1))
    fading = (-seen[0, -1] / REMEMBERED_IMAGES).exp()
    step.memory[name] = seen = seen + fading * step.memory.get(name, 0)
    return seen[:, :-1] / seen[:, -1:].clamp(min=1)


def thresholds(step: Step, found: BoxBatch, name: str = "scores") -> tuple[Tensor, Tensor]:
    """Two (B, M) scores: over the first a box is taught, and over the second it is at least ignored."""
    pseudo = step.settings.pseudo
    if pseudo.threshold is None:
        histogram = recent_histogram(step, found, name)
        sure = count_matched(histogram, KEPT_RATE * step.boxes_per_image).clamp(min=LEAST_FITTED_THRESHOLD)
        unsure = count_matched(histogram, UNSURE_RATE * step.boxes_per_image)
    else:
        sure = torch.full_like(step.boxes_per_image, pseudo.threshold)
        unsure = sure * 0.4
    lowest = torch.minimum(sure, unsure) if pseudo.ignore_unsure else sure
    return sure[found.labels], lowest[found.labels]


def choose(step: Step, found: BoxBatch, name: str = "scores") -> BoxBatch:
    """Keep the boxes over their class's threshold, and mark those a little under it as ignored."""
    sure, lowest = thresholds(step, found, name)
    return replace(
        found.where(found.scores > lowest), ignored=found.ignored | (found.scores <= sure)
    ).compact()


def pseudo_targets(step: Step, boxes: BoxBatch) -> Targets:
    """The rest of an image is background only where the teacher has shown that it finds something."""
    pseudo, readable = step.settings.pseudo, step.views["unlabeled"].readable
    step.log("pseudo_boxes", boxes.is_target.sum(), readable.sum())
    has_boxes = boxes.is_target.any(1)
    trusted = has_boxes if pseudo.ignore_unsure else readable & (step.sum_over_ranks(has_boxes.sum()) > 0)
    # A class that has no true box cannot be found by the teacher, so its absence means nothing.
    return Targets(boxes, trusted[:, None] & (step.boxes_per_image > 0), soft=pseudo.labels == "soft")


def fully_trusted(targets: Targets) -> Targets:
    """A pseudo-label counts as much as a true one, whatever its score."""
    return replace(targets, boxes=replace(targets.boxes, scores=torch.ones_like(targets.boxes.scores)))


def pseudo_label(step: Step, candidates: Candidates) -> Targets:
    """The usual way from the teacher's predictions on the weak view to targets."""
    if step.settings.pseudo.select_by == "class-score":
        candidates = candidates.ranked_by(candidates.class_scores)
    return pseudo_targets(step, choose(step, teacher_boxes(step, candidates)))


def student_view(step: Step, targets: Targets, mosaics: float, mixups: float) -> tuple[Images, Targets]:
    """The strong view of the unlabeled images, masked and mixed once the teacher has labelled them."""
    views, most = step.views["unlabeled"], step.settings.pseudo.mask
    masked = mask(views.strong, targets, most, views.stride) if most else (views.strong, targets)
    return mix_views(views, *masked, mosaics, mixups)
