"""Training on the labels alone: the baseline, and the first stage of most other methods."""

from typing import Any

from fewbox.batches import Images, Targets
from fewbox.data.views import Views
from fewbox.detectors.base import Losses
from fewbox.methods.base import Method, Stage, Step
from fewbox.methods.tags import tag_losses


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
    """On the labeled images, and on the tagged ones if the stage has any."""
    return with_tags(step, step.learn(*labeled_inputs(step.views["labeled"])))


def supervised_beside(step: Step, other: Images) -> tuple[Losses, Any]:
    """The same losses, and the student's outputs for another batch, from one pass where that can be."""
    images, targets = labeled_inputs(step.views["labeled"])
    outputs, other_outputs = step.see(images, other)
    return with_tags(step, step.student.losses(step.student.match(outputs, targets))), other_outputs


def with_tags(step: Step, losses: Losses) -> Losses:
    return losses | tag_losses(step) if "tagged" in step.views else losses


def burn_in(share: float) -> Stage:
    return Stage("burn-in", share, supervised_losses)


SUPERVISED = Method(lambda settings, sources: [Stage("supervised", 1, supervised_losses)])
