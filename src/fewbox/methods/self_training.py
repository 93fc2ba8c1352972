"""Self-training with a noisy student, as `auto` does it: pseudo-labels made once are learnt through noise."""

from dataclasses import replace

import torch

from fewbox.core.batches import Images, Targets
from fewbox.loading.mixing import mask, mix
from fewbox.methods.base import Method, Step, weigh
from fewbox.methods.supervised import labeled_inputs
from fewbox.models.base import Losses


def student_inputs(source: str, step: Step) -> tuple[Images, Targets]:
    """A student that saw what its teacher saw would only copy it, so pseudo-labeled images are made hard."""
    views, pseudo = step.views[source], step.settings.pseudo
    if source == "labeled":
        return labeled_inputs(views)
    return mix(*mask(*labeled_inputs(views), pseudo.mask, views.stride), mosaics=0, mixups=pseudo.mixup)


def noisy_student(step: Step) -> Losses:
    """Pseudo-labels are learnt as true boxes are, each as far as its score goes."""
    images, targets = zip(*(student_inputs(source, step) for source in step.views), strict=True)
    outputs = step.student_outputs(*images)

    pseudo = [views for source, views in step.views.items() if source != "labeled"]
    taught = torch.cat(
        [(views.targets.boxes.is_target * views.targets.boxes.scores).sum(1) for views in pseudo]
    )
    step.log("pseudo_boxes", taught.sum(), torch.cat([views.readable for views in pseudo]).sum())
    losses: Losses = {}
    for source, own, wanted in zip(step.views, outputs, targets, strict=True):
        name, weight = ("", 1.0) if source == "labeled" else (source, step.settings.pseudo.class_weight)
        matches = step.student.match(own, replace(wanted, graded=True))
        losses |= weigh(step.student.losses(matches), weight, weight, name)
    return losses


SELF_TRAINING = Method(
    noisy_student,
    reads="pseudo.threshold pseudo.class_weight pseudo.mask pseudo.mixup augment.cached_poses "
    "tile_size second_backbone latency",
    defaults={
        "batch": 6,
        "unlabeled_batch": 10,
        "tagged_batch": 10,
        "network": {"frozen_depthwise": True},
        "augment": {"erase": 0.0},
        "pseudo": {"mask": 0.7, "mixup": 0.5},
        "fcos": {"assignment": "quality", "npll_weight": 0.0},
    },
)
