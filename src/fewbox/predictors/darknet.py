"""A model from darknet's .cfg and .weights, for networks that end in a region layer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from fewbox.classes.nodes import Tree, distinct_names
from fewbox.classes.tree_files import mapped, numbered_lines, read_names, read_tree, with_names
from fewbox.config import Settings
from fewbox.config.parsing import to_settings
from fewbox.core.errors import InputError
from fewbox.core.hardware import Hardware
from fewbox.models import create_detector
from fewbox.models.darknet import DARKNET19, SLOPES, Darknet, load_weights, weights_start
from fewbox.predictors.model import Model

DISPLAY_THRESHOLD = 0.5
MOST_LAYERS = 1000
KINDS = {"network": "net", "conv": "convolutional", "max": "maxpool"}  # darknet's other spellings
# Keys that would change what a layer computes, each with the one value that is supported.
NEUTRAL = {"groups": 1, "dilation": 1, "binary": 0, "xnor": 0, "flipped": 0, "antialiasing": 0, "reverse": 0}
NEUTRAL |= {"flatten": 0, "extra": 0, "coords": 4, "background": 0, "sqrt": 0, "log": 0, "channels": 3}
SCALES = ("coord_scale", "object_scale", "noobject_scale", "class_scale")


@dataclass(frozen=True)
class Section:
    kind: str
    place: str  # the file, the line and the heading
    values: dict[str, str] = field(default_factory=dict)

    def numbers(self, key: str, default: object = "", kind: type = int) -> list[Any]:
        text = self.values.get(key, str(default))
        try:
            return [kind(word) for word in text.rstrip(",").split(",")]
        except ValueError as error:
            raise InputError(f"{self.place} has {key}={text}. Give it as a number.") from error

    def number(self, key: str, default: object = "", kind: type = int) -> Any:
        return self.numbers(key, default, kind)[0]

    def require(self, key: str, default: object, supported: Collection[object]) -> str:
        value, choices = self.values.get(key, str(default)), [str(choice) for choice in supported]
        if value not in choices:
            raise InputError(f"{self.place} has {key}={value}, but only {' or '.join(choices)} is supported.")
        return value


def read_cfg(path: Path) -> list[Section]:
    sections: list[Section] = []
    for number, text in numbered_lines(path):
        line = "".join(text.partition("#")[0].partition(";")[0].split())
        key, equals, value = line.partition("=")
        if line.startswith("["):
            kind = line.strip("[]")
            sections.append(Section(KINDS.get(kind, kind), f"{path}, line {number}: {line}"))
        elif equals and sections:
            sections[-1].values.setdefault(key, value)
        elif line:
            raise InputError(f"{path}, line {number}: expected [section] or key=value. Give darknet's .cfg.")
    return sections


def layer(section: Section, index: int) -> str:
    """As `models.darknet` spells it."""
    stride = section.number("stride", 1)
    match section.kind:
        case "convolutional":
            size = section.number("size", 1)
            if not section.number("pad", 0):
                section.require("padding", 0, [size // 2])
            norm = "batch" if section.number("batch_normalize", 0) else "none"
            activation = section.require("activation", "logistic", SLOPES)
            return f"conv {section.number('filters', 1)} {size} {stride} {norm} {activation}"
        case "maxpool":
            size = section.number("size", stride)
            section.require("padding", size - 1, [size - 1])
            return f"maxpool {size} {stride}"
        case "reorg":
            return f"reorg {stride}"
        case "route":
            return "route " + " ".join(str(at + index * (at < 0)) for at in section.numbers("layers"))
    raise InputError(
        f"{section.place} is not supported here. A YOLOv2 or YOLO9000 network has [convolutional], "
        "[maxpool], [route] and [reorg] layers, and ends with [region]."
    )


def describe(cfg: Path) -> tuple[Settings, Darknet, Section]:
    """The settings of the network, its shape without weights, and its region section."""
    sections = read_cfg(cfg)
    layers = [layer(section, index) for index, section in enumerate(sections[1:-1])]
    if not 2 <= len(layers) <= MOST_LAYERS or (sections[0].kind, sections[-1].kind) != ("net", "region"):
        found = f"{sections[-1].place} ends the network" if sections else f"{cfg} is empty"
        raise InputError(f"{found}. A YOLOv2 network is [net], 2 to {MOST_LAYERS} layers, and then [region].")
    for section in sections:
        for key, value in NEUTRAL.items():
            section.require(key, value, [value])
    net, *_, output, region = sections
    region.require("softmax", 0, [0, 1] if "tree" in region.values else [1])
    anchors, priors = region.numbers("anchors", kind=float), region.number("num", 1)
    filters = priors * (5 + region.number("classes", 20))
    if len(anchors) != 2 * priors:
        raise InputError(f"{region.place} has num={priors}. Give it {2 * priors} numbers as anchors.")
    if layers[-1] != f"conv {filters} 1 1 none linear":
        raise InputError(
            f"{output.place} must be linear, with size=1 and filters={filters}, to fit [region]."
        )
    try:
        with torch.device("meta"):
            shape = Darknet(layers)
    except (InputError, RuntimeError, TypeError) as error:  # the last two: more numbers than can be counted
        raise InputError(
            f"{cfg}: {str(error).splitlines()[0]} Give the file that darknet trained with."
        ) from error

    stride = shape.strides[-1]
    own = {"layers": layers[:-1], "head": "linear", "stride": stride, "priors": [a * stride for a in anchors]}
    own |= {"rescore": bool(region.number("rescore", 0)), "ignore_iou": region.number("thresh", 0.5, float)}
    own |= {name: region.number(name, 1, float) for name in SCALES}
    values = {
        "detector": "yolov2",
        "backbone": DARKNET19,
        "image_size": max(net.number("width"), net.number("height")),
        "network": {"weights": "random", "frozen_stride": 0, "nms_iou": 0.45, "score_floor": 0.005},
        "yolov2": own,
    }
    return to_settings(values, cfg), shape, region


def named_file(cfg: Path, region: Section, key: str) -> Path:
    """Darknet reads it from its working folder, which is usually the one above the .cfg."""
    path, folder = Path(PureWindowsPath(region.values[key]).as_posix()), cfg.absolute().parent
    for place in (folder / path, folder.parent / path, folder / path.name):
        if place.is_file():
            return place
    raise InputError(f"{region.place} names {path}, which is not there. Put it beside {cfg.name}.")


def read_classes(cfg: Path, region: Section, names: Path | None) -> tuple[Sequence[str], Tree | None]:
    """With a tree, `names` names all of its nodes, or the classes of the network's map."""
    count = region.number("classes", 20)
    numbers = [str(index) for index in range(count)]
    if "tree" not in region.values:
        classes = read_names(names) if names else numbers
        if len(classes) != count:
            raise InputError(
                f"{names} has {len(classes)} names, but {cfg} has {count} classes. Give one each."
            )
        return distinct_names(classes, numbers), None

    tree = read_tree(path := named_file(cfg, region, "tree"))
    if len(tree.names) != count or not tree.is_in_order():
        raise InputError(
            f"{path} must have {count} nodes, with parents first and siblings next to each other."
        )
    if names and "map" in region.values and len(read_names(names)) != count:
        nodes = mapped(tree, named_file(cfg, region, "map"), names)
        return list(nodes.values()), tree.named(nodes)
    tree = with_names(tree, names) if names else tree
    return tree.names, tree


def import_model(cfg: Path, weights: Path, names: Path | None = None) -> Model:
    settings, shape, region = describe(cfg)
    weights_start(shape, weights)  # before any memory is spent on a network that has no weights
    classes, tree = read_classes(cfg, region, names)
    detector = create_detector(settings, classes, tree.to_json() if tree else None)
    load_weights(detector, weights)
    return Model(detector.eval().requires_grad_(False), settings, Hardware.choose("cpu"), DISPLAY_THRESHOLD)
