"""STAC (Sohn et al., 2020): a finished teacher labels the images once, and a new student learns from them."""

from fewbox.loading.mixing import Warp
from fewbox.methods.base import Method, Step, weighted_total
from fewbox.methods.supervised import supervised_losses
from fewbox.methods.teacher import TEACHER_SETTINGS, choose, fully_trusted, pseudo_targets
from fewbox.models.base import Losses

WITHIN_BOX = 0.5  # chance that the geometric change is of one box, and not of the image


def self_training(step: Step) -> Losses:
    views = step.views["unlabeled"]
    targets = fully_trusted(pseudo_targets(step, choose(step, views.targets.boxes)))
    warp = Warp.random(views.weak, targets, WITHIN_BOX)
    unlabeled = step.student_losses(warp.images(views.strong), warp.targets(targets, views.weak.sizes))
    return weighted_total(supervised_losses(step), unlabeled, step.settings.pseudo)


STAC = Method(
    self_training,
    reads=f"{TEACHER_SETTINGS} pseudo.select_by pseudo.box_weight pseudo.box_loss=none",
    defaults={"pseudo": {"box_weight": 1.0}},
)
