"""Training on the labels alone: the baseline, and the burn-in of most other methods."""

from typing import Any

from fewbox.core.batches import Images, Targets
from fewbox.loading.views import Views
from fewbox.methods.base import Method, Step, weigh
from fewbox.methods.tags import tag_losses
from fewbox.models.base import Losses
from fewbox.models.classifier import Classifier


def labeled_inputs(views: Views) -> tuple[Images, Targets]:
    """The views of the labeled images that the student sees."""
    match views.augment.labeled_views:
        case "both":
            return views.weak.cat(views.strong), views.targets.cat(views.targets)
        case "weak":
            return views.weak, views.targets
        case "strong":
            return views.strong, views.targets
        case "either":
            return views.strong_where([seed % 2 == 1 for seed in views.seeds]), views.targets


def supervised_losses(step: Step) -> Losses:
    """On the labeled images, and on the tagged ones if the phase has any."""
    return with_tags(step, step.student_losses(*labeled_inputs(step.views["labeled"])))


def supervised_beside(step: Step, other: Images) -> tuple[Losses, Any]:
    """The same losses, and the student's outputs for another batch, from one pass where that can be."""
    images, targets = labeled_inputs(step.views["labeled"])
    outputs, other_outputs = step.student_outputs(images, other)
    return with_tags(step, step.student.losses(step.student.match(outputs, targets))), other_outputs


def with_tags(step: Step, losses: Losses) -> Losses:
    if "tagged" not in step.views:
        return losses
    settings, tags = step.settings, tag_losses(step)
    if settings.tag_average == "apart":
        return losses | tags
    boxed = settings.batch / (settings.batch + settings.tagged_batch)
    return weigh(losses, boxed, boxed) | weigh(tags, 1 - boxed, 1 - boxed)


SUPERVISED = Method(supervised_losses, reads="augment.cached_poses")
CLASSIFICATION = Method(
    supervised_losses,
    reads="high_resolution",
    needs=Classifier,
    defaults={
        "batch": 16,
        "network": {"frozen_stride": 0, "score_floor": 0.0, "max_detections": 10},
        "augment": {"mosaic": 0.0, "zoom": (1.0, 1.4)},
    },
)
