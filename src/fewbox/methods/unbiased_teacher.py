"""Unbiased Teacher (Liu et al., 2021): an EMA teacher labels the weak view, for the class losses alone."""

from dataclasses import replace

from fewbox.methods.base import Method, Step, weighted_total
from fewbox.methods.supervised import supervised_beside
from fewbox.methods.teacher import TEACHER_SETTINGS, fully_trusted, pseudo_label
from fewbox.models.base import Losses


def mutual_learning(step: Step) -> Losses:
    views, pseudo = step.views["unlabeled"], replace(step.settings.pseudo, box_loss="none")
    targets = fully_trusted(pseudo_label(step, step.teacher_candidates(views.weak)))
    labeled, outputs = supervised_beside(step, views.strong)
    return weighted_total(labeled, step.student.losses(step.student.match(outputs, targets)), pseudo)


UNBIASED_TEACHER = Method(
    mutual_learning,
    reads=f"{TEACHER_SETTINGS} pseudo.select_by pseudo.box_loss=none",
    by_detector={"faster-rcnn": {"faster_rcnn": {"focal_gamma": 1.5}, "pseudo": {"total": "sum"}}},
)
