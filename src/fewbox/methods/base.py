"""What a method is made of: stages, and for each a function from a step to losses."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fewbox.batches import Images, Targets
from fewbox.data.dataset import Sample
from fewbox.data.views import Pose, Views
from fewbox.detectors.base import Detector, Losses
from fewbox.detectors.suppression import Candidates
from fewbox.settings import Settings

Source = Literal["labeled", "unlabeled", "tagged"]


@dataclass(frozen=True)
class Step:
    """All that a method sees of one training step."""

    settings: Settings
    student: Detector
    teacher: Detector  # the moving average of the student, which is the model that the run saves
    views: dict[Source, Views]  # one batch for each of the stage's sources
    progress: float  # through the stage, from 0 to 1
    boxes_per_image: Tensor  # (K,) of each class in the labeled set
    memory: dict[str, Tensor]  # the method's own; lasts from step to step, and is checkpointed
    sum_over_ranks: Callable[[Tensor], Tensor]  # every rank must call it, or none
    notes: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def note(self, name: str, total: Tensor, count: Tensor) -> None:
        """Have the ratio `total / count` shown and recorded. Like losses, note it on every step."""
        self.notes[name] = (total.detach(), count.detach())

    def learn(self, images: Images, targets: Targets) -> Losses:
        """The student's losses on some images."""
        return self.student.losses(self.student.match(self.student(images), targets))

    def see(self, *batches: Images) -> list[Any]:
        """The student's outputs for each batch. Batches of one shape go through together, which is faster."""
        if len({batch.pixels.shape[1:] for batch in batches}) > 1:
            return [self.student(batch) for batch in batches]
        joined = self.student(batches[0].cat(*batches[1:]))
        return [joined[start:end] for start, end in pairwise(accumulate(map(len, batches), initial=0))]

    @torch.no_grad()
    def ask_teacher(self, images: Images) -> Candidates:
        return self.teacher.candidates(self.teacher(images))


@dataclass(frozen=True)
class Labelling:
    """A pass in which the teacher draws boxes on many images, once."""

    floor: float  # the least score of a box
    poses: tuple[Pose, ...] = (Pose(),)  # what it sees in these is fused
    nms_iou: float | None = None  # by default, the network's
    # Judges all of the images together, given the labeled set's (K,) boxes per image.
    sift: Callable[[list[Sample], np.ndarray], list[Sample]] = lambda labelled, boxes_per_image: labelled


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # of the run's budget
    losses: Callable[[Step], Losses]
    sources: tuple[Source, ...] = ("labeled",)
    start: Literal["go on", "copy student to teacher", "take the teacher", "take the best", "start again"] = (
        "go on"
    )
    takes_tags: bool = True  # whether tagged images, if there are any, are one more source
    new_schedule: bool = False  # the learning rate rises and falls again from here
    lr_factor: float = 1.0
    size_factor: float = 1.0  # of the image size

    labelling: Labelling | None = None  # comes first. Its boxes are the targets of the other sources' views

    blend: float = 0  # at the end, this share of the teacher's weights is taken from the best model so far
    contender: str | None = None  # if set, the teacher is scored at the end, and kept if it is the best
    instead: dict[str, "Stage"] = field(default_factory=dict)  # what runs in its place if that contender won
    refit: bool = False  # the held-out images have done their job, and are trained on too

    def with_tags(self) -> "Stage":
        return replace(self, sources=(*self.sources, "tagged")) if self.takes_tags else self

    def given_winner(self, contender: str | None) -> "Stage":
        return self.instead.get(contender or "", self)


@dataclass(frozen=True)
class Method:
    stages: Callable[[Settings, Collection[Source]], list[Stage]]  # given the sources that have images
    needs: type = Detector  # a protocol that the detector must follow
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that suit it on short runs


def weigh(losses: Losses, classes: float, boxes: float, name: str = "") -> Losses:
    """Weigh the class and the box losses, leave out a kind whose weight is 0, and prefix their names."""
    weights = {"class": classes, "box": boxes}
    weighted = ((key, weights[key.partition("/")[0]], loss) for key, loss in losses.items())
    return {f"{name}/{key}" if name else key: weight * loss for key, weight, loss in weighted if weight}
