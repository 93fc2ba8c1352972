"""Every setting of a run. One field gives the flag, its help, the YAML key and the API argument.

The defaults here are the last resort: see `config.layers` for what overrides them. Lengths of
phases are shares of the run, so that any budget has every phase.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from fewbox.config.common import (
    AugmentSettings,
    FcosSettings,
    NetworkSettings,
    OptimizerSettings,
    PseudoSettings,
)
from fewbox.config.ranges import Count, Weight, Whole, parse_duration, parse_latency
from fewbox.config.two_stage import FasterRcnnSettings, StrongWeakSettings
from fewbox.config.yolo import YoloV2Settings

LEAST_TILE = 32  # pixels


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Train a detector."""

    labeled: tuple[str, ...] = ()
    """Data sets with boxes, in any format. Several are joined by class name."""
    unlabeled: tuple[str, ...] = ()
    """Images, folders, lists or videos, or `none`. By default, the labeled set's images without labels."""
    tagged: str | None = None
    """Images with classes but no boxes: class folders, or a CSV file."""
    val: str | None = None
    """Guides the run's choices. By default the validation split, else a part of the labeled images."""
    time: str | None = None
    """The budget for the whole command, such as 90s, 15m or 2h."""
    steps: Count | None = None
    """The budget in steps, which makes the run repeatable."""
    control: bool = False
    """Then train on the labels alone, for the same budget again, to measure what the other images added."""
    method: str = "auto"
    """auto, supervised, unbiased-teacher-v2, strong-weak, unbiased-teacher, stac, csd or soft-teacher."""
    detector: str = "fcos"
    """fcos, faster-rcnn or yolov2. By default, the first of these that the method can train."""
    backbone: str = "convnext_atto.d2_in1k"
    """Any timm model with feature maps. Chosen for the data, the machine and the budget."""
    image_size: Annotated[int, Meta(ge=32, le=4096)] = 384
    """The longest side in pixels. Chosen from the sizes of the boxes."""
    tile_size: Whole = 0
    """For `auto`: if not 0, images are cut into tiles of so many pixels, to train and to predict."""
    second_backbone: str | None = None
    """For `auto`: another backbone, or `none`. It is trained too, and teaches beside the first."""
    latency: str | None = None
    """For `auto`: the longest that the exported model may take for an image on this CPU, such as 20ms."""
    batch: Count = 8
    """Labeled images in a step."""
    unlabeled_batch: Count = 8
    """Unlabeled images in a step. Keeps its ratio to `batch` unless given."""
    tagged_batch: Count = 8
    """Tagged images in a step. Keeps its ratio to `batch` unless given."""
    tag_weight: Weight = 0.3
    """Weight of the class loss on tagged images."""
    tag_average: Literal["apart", "together"] = "apart"
    """Tagged and boxed images each have a mean loss, or share one, so that each image counts alike."""
    high_resolution: Annotated[float, Meta(ge=0, lt=1)] = 0.15
    """For `pretrain`: the share of the run, at its end, at twice the size."""
    init: str | None = None
    """A model to start from."""
    tree: str | None = None
    """A class tree, as `fewbox tree` writes it."""
    images: str | None = None
    """One more folder in which to look for the images that annotations name."""
    split: str | None = None
    """The split of the labeled data to train on."""
    no_boxes: Literal["empty", "unlabeled"] | None = None
    """What listed images without boxes are. Asked for when they are over a tenth of the set."""
    model_boxes: Literal["labels", "unlabeled"] | None = None
    """What images are whose boxes a model drew. Asked for when there are any."""
    video_stride: Count = 10
    """Every how many frames of a video are used."""
    seed: Whole = 0
    """Decides the first weights, the order of images and their views."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps, or the best one present."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """By default, 16 bits where the hardware gains from them."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default, one a minute."""
    parts: Count | None = None
    """A batch is accumulated in this many parts. By default, as few as fit in memory."""
    tensorboard: bool = False
    """Also write the curves for TensorBoard."""

    network: NetworkSettings = field(default_factory=NetworkSettings)
    fcos: FcosSettings = field(default_factory=FcosSettings)
    faster_rcnn: FasterRcnnSettings = field(default_factory=FasterRcnnSettings)
    yolov2: YoloV2Settings = field(default_factory=YoloV2Settings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    pseudo: PseudoSettings = field(default_factory=PseudoSettings)
    strong_weak: StrongWeakSettings = field(default_factory=StrongWeakSettings)

    def __post_init__(self) -> None:
        if self.seconds and self.steps:
            raise ValueError("give one budget, either time or steps")
        if self.latency:
            parse_latency(self.latency)
        if 0 < self.tile_size < LEAST_TILE:
            raise ValueError(f"tile_size must be 0, or at least {LEAST_TILE}")

    @property
    def seconds(self) -> float | None:
        return parse_duration(self.time) if self.time else None

    def batch_of(self, source: str) -> int:
        """A step's number of labeled, unlabeled or tagged images."""
        return self.batch if source == "labeled" else getattr(self, f"{source}_batch")
