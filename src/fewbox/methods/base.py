"""What a method is: a function from a training step to losses."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fewbox.config import Settings
from fewbox.config.common import PseudoSettings
from fewbox.config.layers import Layer
from fewbox.core.batches import Images, Targets
from fewbox.loading.mixing import partners_for
from fewbox.loading.views import Views
from fewbox.models.base import Detector, Losses
from fewbox.models.suppression import Candidates


@dataclass(frozen=True)
class Step:
    """All that a method sees of one training step."""

    settings: Settings
    student: Detector
    teacher: Detector  # the student's EMA, which is the model that the run saves
    views: dict[str, Views]  # one batch for each source: "labeled", "unlabeled" or "tagged"
    progress: float  # through the phase, from 0 to 1
    boxes_per_image: Tensor  # (K,) of each class in the labeled set
    memory: dict[str, Tensor]  # the method's own; lasts from step to step, and is checkpointed
    sum_over_ranks: Callable[[Tensor], Tensor]  # every rank must call it, or none
    logged: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def log(self, name: str, total: Tensor, count: Tensor) -> None:
        """Have the ratio `total / count` shown and recorded. Like losses, log it on every step."""
        self.logged[name] = (total.detach(), count.detach())

    def with_partners(self, source: str, mosaics: float, mixups: float) -> "Step":
        """With the images of other parts of the batch that `mix_views` needs."""
        views = self.views[source].with_partners(partners_for(mosaics, mixups))
        return replace(self, views=self.views | {source: views})

    def student_losses(self, images: Images, targets: Targets) -> Losses:
        """The student's losses on some images."""
        return self.student.losses(self.student.match(self.student(images), targets))

    def student_outputs(self, *batches: Images) -> list[Any]:
        """The student's outputs for each batch. Batches of one shape go through together, which is faster."""
        if len({batch.pixels.shape[1:] for batch in batches}) > 1:
            return [self.student(batch) for batch in batches]
        joined = self.student(batches[0].cat(*batches[1:]))
        return [joined[start:end] for start, end in pairwise(accumulate(map(len, batches), initial=0))]

    @torch.no_grad()
    def teacher_candidates(self, images: Images) -> Candidates:
        return self.teacher.candidates(self.teacher(images))


@dataclass(frozen=True)
class Method:
    losses: Callable[[Step], Losses]
    reads: str = ""  # which of the settings that only some methods read, separated by spaces
    needs: type = Detector  # a protocol that the detector must follow
    defaults: Layer = field(default_factory=dict)  # settings that suit it on short runs
    by_detector: dict[str, Layer] = field(default_factory=dict)  # more of them, for some detectors


def weigh(losses: Losses, classes: float, boxes: float, name: str = "") -> Losses:
    """Weigh the class and the box losses, leave out a kind whose weight is 0, and prefix their names."""
    weights = {"class": classes, "box": boxes}
    weighted = ((key, weights[key.partition("/")[0]], loss) for key, loss in losses.items())
    return {f"{name}/{key}" if name else key: weight * loss for key, weight, loss in weighted if weight}


def weighted_total(labeled: Losses, unlabeled: Losses, pseudo: PseudoSettings) -> Losses:
    """labeled + λ · unlabeled for classes and for boxes; as an average, each over 1 + λ."""
    class_weight, box_weight = pseudo.class_weight, 0 if pseudo.box_loss == "none" else pseudo.box_weight
    classes, boxes = (1 / (1 + class_weight), 1 / (1 + box_weight)) if pseudo.total == "average" else (1, 1)
    unlabeled = weigh(unlabeled, class_weight * classes, box_weight * boxes, "pseudo")
    return weigh(labeled, classes, boxes) | unlabeled
