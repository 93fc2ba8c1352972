"""Flat classes, and the interface that a class tree shares with them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fewbox.core.batches import one_hot


class ClassSpace(nn.Module):
    """Turns C logits into probabilities of the user's K classes. Here the classes are flat, and C = K."""

    tree: Any = None  # what a model file keeps of the class tree, if there is one

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = self.logit_names = tuple(names)

    @property
    def size(self) -> int:
        """C, the number of logits."""
        return len(self.logit_names)

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """(..., K) ln P(class | there is an object), for heads with a softmax."""
        return logits.log_softmax(-1)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(...) -ln P(label | there is an object)."""
        return -self.log_probabilities(logits).gather(-1, labels[..., None])[..., 0]

    def object_logit(self, logits: Tensor) -> Tensor:
        """(...) the logit of all classes together, to be set against that of the background."""
        return logits.logsumexp(-1)

    def presence_logits(self, logits: Tensor) -> Tensor:
        """(..., K) the logit of "this class is here", for heads with one sigmoid per class."""
        return logits

    def implications(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Two (..., K) masks: the classes that an object with this label is, and those that it may be."""
        certain = one_hot(labels, len(self.names))
        return certain, certain

    def unrelated(self, chosen: Tensor) -> Tensor:
        """(B, K) the classes that an object of the (B, K) chosen ones cannot also be."""
        return ~chosen
