"""The runs behind the papers' claims, most important first. Needs no torch."""

from dataclasses import dataclass, replace

from fewbox.config.layers import Layer, merge

SPLITS = (0, 1)
BURN_IN = 0.3  # of the steps
SHORTER = 0.5  # the steps of a run on all labels, as a share of the others'
UNBOXED = ("bird", "bus", "dog", "horse")
YOLO_SIZE, YOLO_SIZES = 256, (160, 192, 256, 320, 384)

COMMON = {"backbone": "convnext_atto.d2_in1k", "image_size": 224, "batch": 8, "unlabeled_batch": 16}
RCNN, FCOS = {"detector": "faster-rcnn"}, {"detector": "fcos"}
V2, STRONG_WEAK = {"method": "unbiased-teacher-v2"}, {"method": "strong-weak"}
YOLO = {"detector": "yolov2", "image_size": YOLO_SIZE, "batch": 16, "yolov2": {"stride": 32}}
# Faster R-CNN's nine anchors, which are for a longest side of 800 px.
HAND_PICKED = [
    round(side * YOLO_SIZE / 800 * ratio**power, 1)
    for side in (128, 256, 512)
    for ratio in (0.5, 1, 2)
    for power in (-0.5, 0.5)
]


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Layer  # as flags of `fewbox train`; all else is as that command would choose it
    split: int = 0  # also the seed
    fraction: float = 0.1  # of the images that keep their boxes
    burn_in: "Arm | None" = None  # that it goes on from, with its optimizer and along its cosine
    until: float = 1  # the share of the steps at which it ends
    length: float = 1  # its steps, as a share of --steps
    control: bool = False  # the labeled images, with their true boxes, stand in for the unlabeled ones
    tags: bool = False  # images of the unboxed classes have only those tags
    tree: bool = False
    sizes: tuple[int, ...] = ()  # at which it is also scored

    def steps(self, steps: int) -> tuple[range, int]:
        """The steps that it takes, and the length of the schedule."""
        total = round(self.length * steps)
        return range(
            round(self.burn_in.until * total) if self.burn_in else 0, round(self.until * total)
        ), total


def burn_in(name: str, split: int, *layers: Layer) -> Arm:
    settings = merge(COMMON, {"method": "supervised"}, *layers)
    return Arm(f"{name}-{split}-burn-in", settings, split, until=BURN_IN)


def after(start: Arm, name: str, *layers: Layer, control: bool = False) -> Arm:
    name, settings = start.name.replace("burn-in", name), merge(start.settings, *layers)
    return replace(start, name=name, settings=settings, burn_in=start, until=1, control=control)


def yolo(name: str, *layers: Layer, **own) -> Arm:
    settings = merge(COMMON, {"method": "supervised"}, YOLO, *layers)
    return Arm(name, settings, fraction=1, length=SHORTER, **own)


def plan() -> list[Arm]:
    """Every arm but the burn-ins, which the arms name."""
    rcnn, fcos = ([burn_in(own["detector"], split, own) for split in SPLITS] for own in (RCNN, FCOS))
    two_heads = [burn_in("two-heads", at, RCNN, {"faster_rcnn": {"heads": 2, "cbam": True}}) for at in SPLITS]
    standard, center = (
        burn_in(kind, 0, FCOS, {"fcos": {"assignment": kind}}) for kind in ("standard", "center")
    )
    no_passthrough = {"yolov2": {"passthrough": "none"}}
    return [
        *(after(start, "v2", V2) for start in rcnn + fcos),
        *(after(start, "strong-weak", STRONG_WEAK) for start in two_heads),
        *(after(start, "control", V2, control=True) for start in rcnn + fcos),
        *(after(start, "one-head", STRONG_WEAK, {"faster_rcnn": {"heads": 1}}) for start in two_heads),
        *(after(rcnn[0], kind, V2, {"pseudo": {"box_loss": kind}}) for kind in ("none", "confidence")),
        after(standard, "v2", V2),
        after(standard, "box-score", V2, {"pseudo": {"select_by": "box-score"}}),
        after(standard, "soft", V2, {"pseudo": {"labels": "soft"}}),
        after(center, "v2", V2),
        *(after(start, "supervised") for start in (rcnn[0], fcos[0])),
        after(
            rcnn[0],
            "unmixed",
            V2,
            {"augment": {"color": 1.0, "erase": 1.0}, "pseudo": {"mask": 0.0, "mixup": 0.0}},
        ),
        after(rcnn[0], "background", V2, {"pseudo": {"ignore_unsure": False}}),
        yolo("yolo-hand-picked", no_passthrough, {"yolov2": {"priors": HAND_PICKED}}),
        yolo("yolo-clusters", no_passthrough),
        yolo("yolo-passthrough", sizes=YOLO_SIZES),
        yolo("yolo-multi-scale", {"augment": {"scale": (0.75, 1.45), "scale_every": 10}}, sizes=YOLO_SIZES),
        yolo("yolo9000-tree", {"tagged_batch": 8}, tags=True, tree=True),
        yolo("yolo9000-flat", {"tagged_batch": 8}, tags=True),
    ]
