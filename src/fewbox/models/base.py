"""What every detector offers, and what some methods need beyond that.

B is the number of images, P of predictions per image, and K of classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.classes.tree_space import one_name_each
from fewbox.config.common import NetworkSettings
from fewbox.core.batches import Batched, BoxBatch, Images, Targets
from fewbox.models.suppression import Candidates, suppress
from fewbox.models.voting import vote

Outputs = TypeVar("Outputs", bound=Batched)
Matches = TypeVar("Matches")


@dataclass(frozen=True)
class Loss:
    """The loss `total / count`. The two stay apart so that counts can be added up over ranks."""

    total: Tensor
    count: Tensor

    def __rmul__(self, weight: float) -> "Loss":
        return replace(self, total=weight * self.total)


# A name is "class" or "box", or starts with "class/" or "box/": methods weigh the two kinds.
# The names never depend on the data, or ranks would disagree about what they add up.
Losses = dict[str, Loss]


class Detector(nn.Module, ABC, Generic[Outputs, Matches]):
    """Maps images to outputs, outputs and targets to losses, and outputs to boxes.

    It behaves alike in train and eval mode, and does not know where a target came from.
    """

    settings_group: ClassVar[str]  # the field of `Settings` that is its own
    progress = 1.0  # through the learning rate schedule, for losses that have a warm-up
    reports_class_scores = False  # in place of scores that take a box's quality into account

    def __init__(
        self, backbone: nn.Module, classes: ClassSpace, network: NetworkSettings, settings: Any
    ) -> None:
        """`network` holds the settings that all detectors share, and `settings` those of its own group."""
        super().__init__()
        self.backbone, self.classes, self.network, self.settings = backbone, classes, network, settings

    @classmethod
    def defaults(cls, image_size: int, box_sizes: Tensor, crowd: int) -> dict[str, Any]:
        """Settings that suit the data. `box_sizes` is (N, 2), in pixels at that image size.

        `crowd` is the number of boxes in a crowded image.
        """
        return {}

    @abstractmethod
    def forward(self, images: Images) -> Outputs: ...

    @abstractmethod
    def match(self, outputs: Outputs, targets: Targets) -> Matches:
        """Decide which prediction learns which target."""

    @abstractmethod
    def losses(self, matches: Matches) -> Losses: ...

    @abstractmethod
    def candidates(self, outputs: Outputs) -> Candidates:
        """Every prediction as a box with scores. No shape depends on the pixels, so that it exports."""

    @abstractmethod
    def classify(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Each prediction's (B, P) probability of being an object, and its (B, P, C) class logits."""

    @abstractmethod
    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        """For each parameter whose rows depend on the classes, what each row means: a logit's name, say."""

    def detect(self, images: Images, threshold: float = 0, wanted: Tensor | None = None) -> BoxBatch:
        """The boxes that reach the threshold. `wanted` is a (K,) mask of the classes to report."""
        network, candidates = self.network, self.candidates(self(images)).clipped(images.sizes)
        if self.reports_class_scores:
            candidates = candidates.ranked_by(candidates.class_scores)
        reported = candidates.scores >= threshold
        sure = candidates.ranked_by(
            candidates.scores.where(reported if wanted is None else reported & wanted, 0)
        )
        found = suppress(sure, network.score_floor, network.nms_iou, network.max_detections)
        found = one_name_each(found, self.classes, network.nms_iou)
        voted = vote(found.boxes, found.labels, candidates, network.vote_iou, network.max_detections)
        return replace(found, boxes=voted)


@dataclass(frozen=True)
class Edges:
    """Predicted edges beside those of their matched boxes, (B, P, 4) in the units of the box output."""

    predicted: Tensor
    target: Tensor
    uncertainty: Tensor  # δ of the prediction
    target_uncertainty: Tensor
    matched: Tensor  # (B, P); the other rows mean nothing
    count: Tensor | None = None  # what the detector divides box losses by; None is the edges learnt


@runtime_checkable
class HasUncertainEdges(Protocol):
    """A detector that says how unsure it is of each edge."""

    def edges(self, matches: Any) -> Edges: ...
