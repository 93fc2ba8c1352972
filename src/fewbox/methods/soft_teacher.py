"""Soft Teacher (Xu et al., 2021): the teacher weighs the background, and tests its boxes by jittering them.

B is the number of images, and M of boxes.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import EPSILON, sides
from fewbox.loading.mixing import Warp
from fewbox.methods.base import Method, Step, weighted_total
from fewbox.methods.supervised import supervised_losses
from fewbox.methods.teacher import TEACHER_SETTINGS, choose, fully_trusted, pseudo_targets, teacher_boxes
from fewbox.models.base import Losses
from fewbox.models.protocols import SamplesRegions

CANDIDATE_SCORE = 0.5
COPIES, JITTER = 10, 0.06  # of each box, and their standard deviation in sides
MOST_SPREAD = 0.02  # sides


def jittered(boxes: Tensor) -> Tensor:
    """(B, M, COPIES, 4)"""
    noise = torch.randn(*boxes.shape[:2], COPIES, 4, device=boxes.device)
    return boxes[:, :, None] + JITTER * noise * sides(boxes).tile(2)[:, :, None]


def spread(refined: Tensor) -> Tensor:
    """(B, M) the standard deviation of each edge of the (B, M, COPIES, 4) boxes, in sides and averaged."""
    return (refined.std(2) / sides(refined.mean(2)).clamp(min=EPSILON).tile(2)).mean(-1)


def steady_boxes(found: BoxBatch, refine: Callable[[Tensor], Tensor]) -> BoxBatch:
    """The candidates whose jittered copies the teacher brings back to one place."""
    found = found.where(found.scores > CANDIDATE_SCORE).compact()
    copies = jittered(found.boxes)
    return found.where(spread(refine(copies.flatten(1, 2)).view_as(copies)) < MOST_SPREAD)


def soft_teaching(step: Step) -> Losses:
    student, teacher, views = step.student, step.teacher, step.views["unlabeled"]
    assert isinstance(student, SamplesRegions) and isinstance(teacher, SamplesRegions)
    seen = teacher(views.weak)
    found = teacher_boxes(step, teacher.candidates(seen))
    confident = fully_trusted(pseudo_targets(step, choose(step, found)))
    steady = steady_boxes(found, lambda copies: teacher.predict_regions(seen, copies).boxes)
    step.log("steady_boxes", steady.is_target.sum(), views.readable.sum())

    warp = Warp.random(views.weak, confident)
    outputs = student(warp.images(views.strong))
    for_classes, for_boxes = (
        student.match(outputs, warp.targets(targets, views.weak.sizes))
        for targets in (confident, replace(confident, boxes=steady))
    )

    def background_probability(regions: Tensor) -> Tensor:
        return (-teacher.predict_regions(seen, warp.inverse().boxes(regions)).object_logits).sigmoid()

    losses = student.losses(student.weigh_background(for_classes, background_probability))
    unlabeled = {name: losses[name] for name in ("class", "class/rpn", "box/rpn")}
    unlabeled["box"] = student.losses(for_boxes)["box"]
    return weighted_total(supervised_losses(step), unlabeled, step.settings.pseudo)


SOFT_TEACHER = Method(
    soft_teaching,
    reads=f"{TEACHER_SETTINGS} pseudo.box_weight pseudo.box_loss=none",
    needs=SamplesRegions,
    defaults={"pseudo": {"box_weight": 1.0}},
)
