"""The groups of settings that most runs use."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from fewbox.config.ranges import Count, Factor, Share, Weight, Whole


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """What all detectors share."""

    weights: str = "pretrained"
    """The backbone's first weights: `pretrained`, `random`, or a local safetensors file."""
    frozen_stride: Whole = 4
    """Backbone layers up to this stride stay as they are. 0 trains all, and 32 none."""
    frozen_depthwise: bool = False
    """The backbone's depthwise kernels stay as they are. On a CPU their gradients are a fifth of a step."""
    width: Count = 64
    """Channels of the feature pyramid and the head."""
    dropout: Share = 0.0
    """Share of the backbone's output channels that are dropped in training."""
    nms_iou: Share = 0.6
    """A box that overlaps a better one of its class by more than this is dropped."""
    vote_iou: Share = 0.0
    """If not 0, a reported box is the mean of the predictions that overlap it by this much."""
    score_floor: Share = 0.01
    """Boxes with a lower class probability are never reported, nor scored."""
    max_detections: Count = 300
    """The most boxes reported for one image."""


@dataclass(frozen=True, kw_only=True)
class FcosSettings:
    """The detector `fcos`."""

    strides: tuple[Count, ...] = (8, 16, 32)
    """The levels of the pyramid."""
    depth: Whole = 2
    """Convolutions in each tower."""
    towers: Literal[1, 2] = 2
    """Whether classes and boxes share a tower, or have one each."""
    class_probe: bool = False
    """Classes come straight from a linear layer on the backbone, which overfits less when that is frozen."""
    reach: Factor = 4.0
    """A level takes boxes whose farthest edge is up to this many of its strides away."""
    assignment: Literal["standard", "center", "quality"] = "standard"
    """Which locations learn a box: all inside it, those near its centre, or those that predict it best."""
    bin_weight: Weight = 0.0
    """Weight of a cross-entropy on the two bins around each true edge, which speeds up short runs."""
    npll_weight: Weight = 0.05
    """Weight of the loss that trains each edge's uncertainty."""
    regions: Whole = 0
    """If not 0, an RoI head scores and places the best boxes again: this many, or more in a crowd."""

    def __post_init__(self) -> None:
        first = self.strides[0] if self.strides else None
        if first not in (4, 8, 16, 32) or any(b != 2 * a for a, b in pairwise(self.strides)):
            raise ValueError("strides must start at 4, 8, 16 or 32, and double from there")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """How the weights move."""

    name: Literal["muon", "adamw", "sgd"] = "muon"
    """`muon` is AdamW with orthogonalised steps for the inner layers of the head. SGD has momentum 0.9."""
    lr: Factor = 1e-3
    """Peak learning rate."""
    backbone_lr_factor: Weight = 0.2
    """The backbone's learning rate, as a multiple of `lr`."""
    weight_decay: Weight = 0.05
    """Applied to kernels and matrices only."""
    warmup: Share = 0.03
    """Share of the run over which the learning rate rises."""
    warmup_steps: Whole = 0
    """It rises for at least this many steps, or a third of the run if that is less."""
    warmup_power: Factor = 1.0
    """1 rises linearly."""
    decay: Literal["cosine", "steps", "polynomial"] = "cosine"
    """How the learning rate falls. `steps` without `drops` keeps it constant."""
    drops: tuple[Share, ...] = ()
    """Shares of the run at which `steps` divides the learning rate by 10."""
    clip: Weight = 10.0
    """Largest gradient norm; 0 does not clip."""
    ema: Share = 0.05
    """The EMA teacher's memory, 1 / (1 - keep rate), as a share of the run. 0 copies the student."""
    ema_ramp: Share = 0.25
    """That memory is at most this share of the run so far. 0 keeps the rate constant."""


@dataclass(frozen=True, kw_only=True)
class AugmentSettings:
    """The weak and the strong view."""

    scale: tuple[Factor, Factor] = (1.0, 1.0)
    """Each batch is made at a size drawn from this range, in multiples of the image size."""
    scale_every: Count = 1
    """Steps between draws of that size."""
    zoom: tuple[Factor, Factor] = (0.7, 1.4)
    """Each image is enlarged and cropped, or shrunk and padded, by a factor from this range."""
    crop: Whole = 0
    """If not 0, training sees squares of so many pixels, cut from the scaled image, mostly around objects."""
    stretch: Share = 0.15
    """The aspect ratio changes by up to this share."""
    flip: Share = 0.5
    """Chance of a mirror image."""
    upside_down: Share = 0.0
    """Chance of an image turned upside down."""
    transpose: Share = 0.0
    """Chance that rows and columns change places. With both flips, that gives every quarter turn."""
    mosaic: Share = 0.3
    """Chance that a view is made of crops of four images."""
    cached_poses: Whole = 0
    """If not 0, a frozen ViT sees each labeled image under so many transforms, and its features are kept."""
    color: Share = 0.6
    """Strength of the strong view's colour jitter, greyscale and blur; 1 is as published."""
    erase: Share = 0.4
    """Strength of its three erasings; 1 is as published."""
    labeled_views: Literal["both", "weak", "strong", "either"] = "either"
    """Which views of a labeled image the student sees. `either` picks one at random."""

    def __post_init__(self) -> None:
        if self.scale[0] > self.scale[1] or self.zoom[0] > self.zoom[1]:
            raise ValueError("scale and zoom are ranges; give the smaller number first")


@dataclass(frozen=True, kw_only=True)
class PseudoSettings:
    """How a teacher's boxes on unlabeled images are used."""

    burn_in: Share = 0.3
    """Share of the run that trains on the labels alone."""
    threshold: Share | None = None
    """Score that a pseudo-label must exceed. None fits one per class, to the labels' boxes per image."""
    ignore_unsure: bool = True
    """Boxes just under the threshold, and images with no pseudo-label, are not taught as background."""
    select_by: Literal["class-score", "box-score"] = "class-score"
    """What ranks pseudo-labels. The box score includes centerness."""
    labels: Literal["hard", "soft"] = "hard"
    """Soft class targets are weighted by how well a location is placed in its box."""
    class_weight: Weight = 1.0
    """λu, the weight of the class losses on pseudo-labels."""
    box_weight: Weight = 0.2
    """λr, the weight of the box loss on pseudo-labels."""
    total: Literal["average", "sum"] = "average"
    """Whether the labeled and the unlabeled losses are joined by a weighted average or a weighted sum."""
    box_loss: Literal["listen2student", "confidence", "none"] = "listen2student"
    """Which edges of pseudo-labels are learnt: those that pass the gate, all, or none."""
    gate: Literal["teacher-sure", "paper", "relative"] = "teacher-sure"
    """Listen2Student's rule: the authors' code, their paper, or a margin in proportion to the student's δ."""
    margin: Share = 0.1
    """By how much the teacher's uncertainty must be under the student's."""
    sure: Share = 0.5
    """The uncertainty that divides sure from unsure."""
    edge_set: bool = False
    """Edges learn from a second set of pseudo-labels, ranked by class score and certainty together."""
    mask: Share = 0.0
    """The student sees a pseudo-labeled image with up to this share of it hidden, in squares."""
    mixup: Share = 0.0
    """The chance that it also sees another such image through it."""
