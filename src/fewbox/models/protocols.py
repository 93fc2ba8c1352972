"""What some methods need of a detector beyond `Detector`.

B is the number of images, P of reference boxes per image, M of target boxes, and C of class logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from fewbox.core.batches import Batched, Targets
from fewbox.models.suppression import Candidates


@dataclass(frozen=True)
class RegionPredictions(Batched):
    """What a detector makes of some reference boxes."""

    object_logits: Tensor  # (B, P) any class against the background
    class_logits: Tensor  # (B, P, C)
    boxes: Tensor  # (B, P, 4)


@runtime_checkable
class HasReferenceBoxes(Protocol):
    """A detector that can be asked about a reference box, so that two views of an image can be compared."""

    def reference_boxes(self, outputs: Any) -> Tensor:
        """(B, P, 4) the cell or proposal that each prediction starts from. One with no area is padding."""

    def predict_regions(self, outputs: Any, references: Tensor) -> RegionPredictions: ...


@runtime_checkable
class SamplesRegions(HasReferenceBoxes, Protocol):
    """A detector that can be asked about any box, and that learns from a sample of such regions."""

    def weigh_background(self, matches: Any, weight_of: Callable[[Tensor], Tensor]) -> Any:
        """The matches with their background reweighted. `weight_of` maps (B, P, 4) regions to (B, P)."""


@dataclass(frozen=True)
class HeadMasks:
    """Which head learns which of the target boxes. A head ignores the others. Each is a (B, M) mask."""

    strong: Tensor
    weak_class: Tensor
    weak_box: Tensor


@runtime_checkable
class HasTwoHeads(Protocol):
    """A detector with a strong and a weak head on the same regions."""

    def both_heads(self, outputs: Any) -> tuple[Tensor, Candidates, Candidates]:
        """(B, P, 4) regions, and row by row the strong and the weak head's predictions for them."""

    def match_heads(self, outputs: Any, targets: Targets, head_masks: HeadMasks) -> Any:
        """As `Detector.match`."""
