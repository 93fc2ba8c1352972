"""The default recipe: the labels alone, then rounds of pseudo boxes, if held-out images say that they pay."""

from collections.abc import Collection
from dataclasses import replace

import torch

from fewbox.batches import Images, Targets
from fewbox.data.mixing import mask, mix
from fewbox.data.views import Pose
from fewbox.detectors.base import Losses
from fewbox.methods.base import Labelling, Method, Source, Stage, Step, weigh
from fewbox.methods.sifting import sift
from fewbox.methods.supervised import labeled_inputs, supervised_losses
from fewbox.settings import Settings

LEAST_SCORE = 0.02  # of a box that a labelling pass keeps for `sift`
SECOND_GUESS_IOU = 0.4  # two pseudo boxes that overlap by more are seldom two objects
BLEND = 0.4


def student_inputs(source: Source, step: Step) -> tuple[Images, Targets]:
    """A student that saw what its teacher saw would only copy it, so pseudo-labeled images are made hard."""
    views, pseudo = step.views[source], step.settings.pseudo
    if source == "labeled":
        return labeled_inputs(views)
    return mix(*mask(*labeled_inputs(views), pseudo.mask, views.cell), mosaics=0, mixups=pseudo.mixup)


def losses_with_pseudo_boxes(step: Step) -> Losses:
    """Pseudo boxes are learnt as true ones are, each as far as its score goes."""
    images, targets = zip(*(student_inputs(source, step) for source in step.views), strict=True)
    outputs = step.see(*images)

    pseudo = [views for source, views in step.views.items() if source != "labeled"]
    taught = torch.cat([(views.targets.boxes.taught * views.targets.boxes.scores).sum(1) for views in pseudo])
    step.note("pseudo_boxes", taught.sum(), torch.cat([views.readable for views in pseudo]).sum())
    losses: Losses = {}
    for source, own, wanted in zip(step.views, outputs, targets, strict=True):
        name, weight = ("", 1.0) if source == "labeled" else (source, step.settings.pseudo.class_weight)
        matches = step.student.match(own, replace(wanted, graded=True))
        losses |= weigh(step.student.losses(matches), weight, weight, name)
    return losses


def labelling_poses(settings: Settings) -> tuple[Pose, ...]:
    """A teacher that sees each image several ways knows more than the student that it teaches."""
    flip, turn = settings.augment.flip > 0, settings.augment.upside_down > 0
    if settings.augment.cached_poses:  # each further pose would cost more than all of the training
        return (Pose(),)
    return tuple(
        dict.fromkeys([Pose(), Pose(1, 1, flip, turn), Pose(0.8, 1, flip), Pose(1.2, 1, False, turn)])
    )


def stages(settings: Settings, sources: Collection[Source]) -> list[Stage]:
    first = Stage("labels alone", 0.35, supervised_losses, contender="labels alone", takes_tags=False)
    all_labels = Stage(
        "all labels",
        0.65,
        supervised_losses,
        start="take the best",
        new_schedule=True,
        blend=BLEND,
        refit=True,
        takes_tags=False,
    )
    if len(sources) == 1:
        return [first, all_labels]

    # Tags must be learnt before they can guide a labelling pass.
    tags = Stage("tags", 0.1, supervised_losses, start="take the teacher", new_schedule=True)
    round_ = Stage(
        "first round",
        0.35,
        losses_with_pseudo_boxes,
        ("labeled", "unlabeled") if "unlabeled" in sources else ("labeled",),
        start="take the teacher",
        new_schedule=True,
        labelling=Labelling(LEAST_SCORE, labelling_poses(settings), SECOND_GUESS_IOU, sift),
        blend=BLEND,
    )
    last = replace(
        round_,
        name="second round",
        share=0.3,
        refit=True,
        instead={"labels alone": replace(all_labels, share=0.3)},
    )
    rounds = [replace(round_, contender="all images"), last]
    return [first, tags, *rounds] if "tagged" in sources else [first, *rounds]


AUTO = Method(
    stages,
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
