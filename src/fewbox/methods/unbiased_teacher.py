"""Unbiased Teacher (Liu et al., 2021): a moving average labels the weak view, for the class losses alone."""

from dataclasses import replace

from fewbox.detectors.base import Losses
from fewbox.methods.base import Method, Step
from fewbox.methods.pseudo_boxes import fully_trusted, pseudo_label
from fewbox.methods.supervised import supervised_beside
from fewbox.methods.teaching import teacher_and_student, weighted_total


def mutual_learning(step: Step) -> Losses:
    views, pseudo = step.views["unlabeled"], replace(step.settings.pseudo, box_loss="none")
    targets = fully_trusted(pseudo_label(step, step.ask_teacher(views.weak)))
    labeled, outputs = supervised_beside(step, views.strong)
    return weighted_total(labeled, step.student.losses(step.student.match(outputs, targets)), pseudo)


UNBIASED_TEACHER = Method(teacher_and_student(mutual_learning))
