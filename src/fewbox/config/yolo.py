"""The settings of `yolov2`. The defaults are darknet's; `YoloV2.defaults` overrides some for short runs."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from fewbox.config.ranges import Factor, Share, Weight

Priors = Annotated[tuple[Factor, ...], Meta(min_length=2, max_length=200)]


@dataclass(frozen=True, kw_only=True)
class YoloV2Settings:
    """The detector `yolov2`."""

    priors: Priors = (42.3, 55.4, 102.2, 128.3, 161.8, 259.2, 303.1, 154.9, 359.6, 320.2)
    """Width, height, width, height... of the anchor boxes in pixels. Fitted to the boxes unless given."""
    stride: Literal[8, 16, 32] = 32
    """Pixels in a cell of the grid. Chosen from the sizes of the boxes."""
    head: Literal["deep", "linear"] = "deep"
    """Three 3×3 convolutions with the passthrough, or YOLO9000's one output layer."""
    passthrough: Literal["narrow", "wide", "none"] = "narrow"
    """The finer feature map joins through a 1×1 convolution as released, whole as in the paper, or not."""
    norm: Literal["batch", "group", "none"] = "batch"
    """The normalisation in the head. `none` also takes batch norm out of darknet19."""
    location: Literal["direct", "offset"] = "direct"
    """A centre stays in its cell, or moves freely in units of its prior, as in a region proposal network."""
    objectness: Literal["squared", "cross-entropy"] = "squared"
    """The loss on objectness."""
    rescore: bool = True
    """The objectness of a responsible predictor learns its box's IoU, instead of 1."""
    helper_iou: Share = 1.0
    """Other priors of a box's cell learn it too if their shapes overlap it by more than this."""
    ignore_iou: Share = 0.6
    """A prediction that overlaps a true box by more than this is not taught as background."""
    spare_undeclared: bool = True
    """Nor is one as far as it names a class that the image's labellers did not look for."""
    coord_scale: Weight = 1.0
    """Weight of the box loss."""
    object_scale: Weight = 5.0
    """Weight of the objectness loss of responsible predictors."""
    noobject_scale: Weight = 1.0
    """Weight of the objectness loss of the others."""
    class_scale: Weight = 1.0
    """Weight of the class loss."""
    prior_warmup: Share = 0.0
    """Share of the run in which predictors without a box are pulled towards their priors."""
    layers: tuple[str, ...] = ()
    """The layers of an imported darknet network, which replace the backbone and all but the output layer."""

    def __post_init__(self) -> None:
        if len(self.priors) % 2:
            raise ValueError("priors needs a width and a height for each")
