"""The settings of Faster R-CNN, and of the method that gives it two heads."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from fewbox.config.ranges import Count, Factor, Share, Weight

Stride = Literal[4, 8, 16, 32]


@dataclass(frozen=True, kw_only=True)
class FasterRcnnSettings:
    """The detector `faster-rcnn`."""

    finest_stride: Stride = 8
    """The first level of the pyramid. Chosen from the sizes of the boxes, as the anchors are."""
    levels: Annotated[int, Meta(ge=1, le=8)] = 3
    """Each has twice the stride of the one before."""
    anchor_size: Factor = 4.0
    """The side of a square anchor, in strides of its level."""
    anchor_ratios: Annotated[tuple[Factor, ...], Meta(min_length=1)] = (0.5, 1.0, 2.0)
    """Height over width of the anchors at each location."""
    anchor_iou: Share = 0.5
    """An anchor that overlaps a box by this much learns it, and so does each box's best anchor."""
    candidates: Count = 300
    """The best anchors of each level, which go into NMS."""
    proposals: Count = 128
    """Proposals for each image, after NMS."""
    regions: Count = 64
    """Regions of each image that the head trains on."""
    region_cells: Factor = 7.0
    """A region is pooled from the coarsest level on which its side spans this many cells."""
    hidden: Count = 256
    """Width of the head's two fully connected layers."""
    focal_gamma: Weight = 0.0
    """γ of the softmax focal loss; 0 is the cross-entropy."""
    npll_weight: Weight = 0.05
    """Weight of the loss that trains each edge's uncertainty."""
    uncertainty_unit: Factor = 0.1
    """The share of a region's side that an uncertainty of 1, the largest, stands for."""
    cbam: bool = False
    """Put channel and spatial attention on the pooled features."""
    heads: Literal[1, 2] = 1
    """2 adds a weak head beside the strong one."""
    predict_with: Literal["strong", "weak"] = "strong"
    """The head whose boxes are reported, where there are two."""


@dataclass(frozen=True, kw_only=True)
class StrongWeakSettings:
    """The method `strong-weak`. Its τ is `pseudo.threshold`, and its CutOut is `augment.erase`."""

    agreement: Share | None = 0.6
    """ε, the IoU between the heads' boxes from which a pseudo-label counts as well placed. None fits it."""
    compare: Literal["proposal", "neighbours"] = "proposal"
    """The weak head's box is that for the same proposal, or those for all proposals on the object."""
    floor: Share = 0.5
    """A well placed box under the threshold is dirty from this score on, and dropped below it."""
    dirty: Literal["whole", "good-half"] = "whole"
    """Whether a dirty box teaches the weak head both its class and its place, or only the one that passed."""
    mixup: Share = 0.25
    """Chance that an image is blended with another."""
    mosaic: Share = 0.25
    """Chance that an image is tiled with three others."""
    mix_labeled: bool = True
    """The labeled images are blended and tiled too."""
    keep: Literal["teacher", "student"] = "teacher"
    """The model that the run saves."""
