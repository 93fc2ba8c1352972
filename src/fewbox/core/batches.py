"""The batches that pass between data, methods and detectors.

B is the number of images, M of boxes per image (padded), and K of classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from fewbox.core.geometry import take

PADDING_GREY = 0.45  # close to the mean of photographs, so it is near zero after normalisation
PADDING_BYTE = round(255 * PADDING_GREY)


@dataclass(frozen=True)
class Batched:
    """A record whose tensors, and those of the records in it, all start with the dimension B."""

    def map(self, function: Callable[..., Tensor], *others: Self) -> Self:
        """Apply `function` to each tensor, together with the same tensor of each of the others."""

        def apply(value: Any, *rest: Any) -> Any:
            if isinstance(value, Batched):
                return value.map(function, *rest)
            if isinstance(value, list):
                return [apply(*items) for items in zip(value, *rest, strict=True)]
            return function(value, *rest) if isinstance(value, Tensor) else value

        records = (self, *others)
        return replace(self, **{f.name: apply(*(getattr(r, f.name) for r in records)) for f in fields(self)})

    def __getitem__(self, images: int | slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[images])

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def cat(self, *others: Self) -> Self:
        """This batch followed by others of the same shape."""
        return self.map(lambda *tensors: torch.cat(tensors), *others)


@dataclass(frozen=True)
class Images(Batched):
    pixels: Tensor  # (B, 3, H, W) RGB from 0 to 1, padded right and below; or cached features
    sizes: Tensor  # (B, 2) width and height without the padding

    def __len__(self) -> int:
        return len(self.pixels)


@dataclass(frozen=True)
class BoxBatch(Batched):
    """True, predicted or pseudo-labels. M is at least 1, so that a reduction over it is always defined."""

    boxes: Tensor  # (B, M, 4) in the pixels of the batch
    labels: Tensor  # (B, M) class indices; -1 is padding
    scores: Tensor  # (B, M) how much each is trusted; 1 for true boxes
    ignored: Tensor  # (B, M) neither target nor background
    uncertainty: Tensor  # (B, M, 4) δ of each edge; 0 for true boxes

    @classmethod
    def of(cls, boxes: Tensor, labels: Tensor, ignored: Tensor | None = None) -> Self:
        """True boxes."""
        ignored = torch.zeros_like(labels, dtype=torch.bool) if ignored is None else ignored
        return cls(boxes, labels, torch.ones_like(boxes[..., 0]), ignored, torch.zeros_like(boxes))

    @property
    def present(self) -> Tensor:
        return self.labels >= 0

    @property
    def is_target(self) -> Tensor:
        """(B, M) the boxes that are targets."""
        return self.present & ~self.ignored

    def where(self, keep: Tensor) -> Self:
        """Turn the boxes outside a (B, M) mask into padding."""
        return replace(self, labels=self.labels.where(keep, -1))

    def take(self, index: Tensor) -> Self:
        return self.map(lambda tensor: take(tensor, index))

    def union(self, *others: Self) -> Self:
        """Each image's boxes from all of the batches."""
        return self.map(lambda *tensors: torch.cat(tensors, 1), *others)

    def compact(self) -> Self:
        """Drop the padding that no image needs. This reads one number from the device."""
        order = self.present.byte().argsort(dim=1, descending=True, stable=True)
        return self.take(order[:, : max(1, int(self.present.sum(1).max()))])

    def cat(self, *others: Self) -> Self:
        most = max(batch.labels.shape[1] for batch in (self, *others))
        return Batched.cat(*(batch.padded(most) for batch in (self, *others)))

    def padded(self, count: int) -> Self:
        slots = torch.arange(count, device=self.labels.device).expand(len(self.labels), -1)
        return self.take(slots.clamp(max=self.labels.shape[1] - 1)).where(slots < self.labels.shape[1])


@dataclass(frozen=True)
class Targets(Batched):
    """What a detector is to learn from some images."""

    boxes: BoxBatch
    negatives: Tensor  # (B, K) the classes that are known to be absent outside the boxes
    soft: bool = False  # class targets are weighted by localisation quality
    graded: bool = False  # each box's score is the chance that it is real, and scales its class target

    def trust(self, boxes: BoxBatch) -> Tensor:
        """What scales the class targets of some of these boxes; 0 for padding."""
        return boxes.present * (boxes.scores if self.graded else 1.0)

    def cat(self, *others: Self) -> Self:
        boxes = self.boxes.cat(*(other.boxes for other in others))
        return replace(self, boxes=boxes, negatives=torch.cat([t.negatives for t in (self, *others)]))


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(..., K) booleans, all false for the label -1."""
    return labels[..., None] == torch.arange(classes, device=labels.device)
