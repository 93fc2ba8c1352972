"""STAC (Sohn et al., 2020): a finished teacher labels the images once, and a new student learns from them."""

from collections.abc import Collection

from fewbox.data.mixing import Warp
from fewbox.detectors.base import Losses
from fewbox.methods.base import Labelling, Method, Source, Stage, Step
from fewbox.methods.pseudo_boxes import LEAST_SCORE, choose, fully_trusted, pseudo_targets
from fewbox.methods.supervised import supervised_losses
from fewbox.methods.teaching import weighted_total
from fewbox.settings import Settings

WITHIN_BOX = 0.5  # chance that the geometric change is of one box, and not of the image


def self_training(step: Step) -> Losses:
    views = step.views["unlabeled"]
    targets = fully_trusted(pseudo_targets(step, choose(step, views.targets.boxes)))
    warp = Warp.random(views.weak, targets, WITHIN_BOX)
    unlabeled = step.learn(warp.images(views.strong), warp.targets(targets, views.weak.sizes))
    return weighted_total(supervised_losses(step), unlabeled, step.settings.pseudo)


def stages(settings: Settings, sources: Collection[Source]) -> list[Stage]:
    pseudo = settings.pseudo
    return [
        Stage("teacher", pseudo.burn_in, supervised_losses),
        Stage(
            "student",
            1 - pseudo.burn_in,
            self_training,
            ("labeled", "unlabeled"),
            start="start again",
            new_schedule=True,
            labelling=Labelling(LEAST_SCORE if pseudo.ignore_unsure else pseudo.threshold or LEAST_SCORE),
        ),
    ]


STAC = Method(stages, defaults={"pseudo": {"box_weight": 1.0}})
