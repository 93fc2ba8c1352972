"""Unbiased Teacher (Liu et al., 2021): a moving average labels the weak view, for the class losses alone."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from fewbox.batches import Targets
from fewbox.detectors.base import Losses
from fewbox.methods.base import Method, Source, Stage, Step
from fewbox.methods.pseudo_boxes import pseudo_label
from fewbox.methods.supervised import burn_in, supervised_losses
from fewbox.methods.unbiased_teacher_v2 import weighted_total
from fewbox.settings import Settings


def fully_trusted(targets: Targets) -> Targets:
    """A pseudo box counts as much as a true one, whatever its score."""
    return replace(targets, boxes=replace(targets.boxes, scores=torch.ones_like(targets.boxes.scores)))


def teacher_and_student(settings: Settings, losses: Callable[[Step], Losses]) -> list[Stage]:
    """A burn-in, if it has a share of the run, and then the teacher's lessons."""
    share = settings.pseudo.burn_in
    lessons = Stage("mutual learning", 1 - share, losses, ("labeled", "unlabeled"), "copy student to teacher")
    return [burn_in(share), lessons] if share else [lessons]


def mutual_learning(step: Step) -> Losses:
    views, pseudo = step.views["unlabeled"], replace(step.settings.pseudo, box_loss="none")
    targets = fully_trusted(pseudo_label(step, step.ask_teacher(views.weak)))
    return weighted_total(supervised_losses(step), step.learn(views.strong, targets), pseudo)


def stages(settings: Settings, sources: Collection[Source]) -> list[Stage]:
    return teacher_and_student(settings, mutual_learning)


UNBIASED_TEACHER = Method(stages)
