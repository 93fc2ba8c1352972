"""CVAT's XML 1.1: one file, with shapes by image or, for video, by track."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from fewbox.data.conventions import split_name
from fewbox.data.dataset import Dataset, Kind
from fewbox.data.files import read_xml
from fewbox.data.formats.listing import Box, Corners, Entry, Listing, boxes_of, enclose, enclose_turned
from fewbox.data.formats.markup import add, decimal, is_set, number, to_bytes
from fewbox.data.video import FRAME_MARK
from fewbox.errors import InputError

EDGES = ("xtl", "ytl", "xbr", "ybr")
FLAGS = ("crowd", "difficult")
UNTOUCHED = ("auto", "file")  # CVAT gives the source "file" to what it imports, until someone edits it


def read(files: Sequence[str], root: Path) -> Listing:
    return Listing.join([_read_file(file) for file in files])


def _read_file(file: str) -> Listing:
    root = read_xml(file)
    labels = root.findall("meta/*/labels/label")
    labels = [each for each in labels if each.findtext("type") not in ("tag", "points", "skeleton")]
    classes = list(dict.fromkeys(each.findtext("name") or "" for each in labels))
    folder, images = root.findtext("meta/image_folder"), []
    for image in root.findall("image"):
        name = image.get("name", "")
        size = [number(image.get(side) or "0", f"the {side} of {name}", file) for side in ("width", "height")]
        entry = Entry(file, name, size[0], size[1], path=f"{folder}/{name}" if folder else "")
        entry.split, entry.drawn = split_name(image.get("subset", "")), is_set(image.get("drawn_by_model"))
        entry.tags = tuple(
            each.get("label", "") for each in image.findall("tag") if each.get("label") in classes
        )
        images.append((entry, [_box(shape, shape, name, file) for shape in image if shape.tag != "tag"]))
    return Listing.of(images + _frames(root, file), {file: classes})


def _frames(root: Element, file: str) -> list[tuple[Entry, list[Box]]]:
    """The frames on which a track is visible. CVAT exports the interpolated ones too."""
    size = [root.findtext(f"meta//original_size/{side}") or "0" for side in ("width", "height")]
    width, height = (number(side, "the video's size", file) for side in size)
    video, frames = root.findtext("meta//source"), dict[int, list[Box]]()
    if len({track.get("task_id") for track in root.findall("track")}) > 1:
        raise InputError(f"{file} holds the tracks of several videos. Export it as 'CVAT for images'.")
    for track in root.findall("track"):
        for shape in track.findall("*[@frame]"):
            if not is_set(shape.get("outside")):
                frame = int(number(shape.get("frame"), f"a frame of track {track.get('id')}", file))
                frames.setdefault(frame, []).append(_box(shape, track, f"frame {frame}", file))
    return [
        (
            Entry(file, f"frame_{at:06}", width, height, path=f"{video}{FRAME_MARK}{at}" if video else ""),
            boxes,
        )
        for at, boxes in sorted(frames.items())
    ]


def _box(shape: Element, owner: Element, image: str, file: str) -> Box:
    if not owner.get("label", "").strip():
        raise InputError(f"{file}: a <{shape.tag}> of {image} has no label. Give it its class.")
    attributes = {each.get("name"): each.text for each in shape.findall("attribute")}
    score = math.nan
    if owner.get("source") in UNTOUCHED:
        score = number(shape.get("score") or "1", f"a score of {image}", file)
    crowd, difficult = (is_set(attributes.get(flag) or attributes.get(f"is{flag}")) for flag in FLAGS)
    return Box(owner.get("label", ""), _corners(shape, image, file), score, crowd, difficult)


def _corners(shape: Element, image: str, file: str) -> Corners:
    place = f"of a <{shape.tag}> of {image}"

    def values(*keys: str) -> list[float]:
        return [number(shape.get(key), f"{key} {place}", file) for key in keys]

    degrees = number(shape.get("rotation") or "0", f"the rotation {place}", file)
    match shape.tag:
        case "box":
            left, top, right, bottom = values(*EDGES)
            return enclose_turned((left, top, right, bottom), degrees)
        case "polygon":
            points = [point.partition(",")[::2] for point in shape.get("points", "").split(";")]
            return enclose([[number(each, f"a point {place}", file) for each in point] for point in points])
        case "mask":
            left, top, width, height = values("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "ellipse":
            x, y, a, b = values("cx", "cy", "rx", "ry")
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
            return x - across, y - down, x + across, y + down
    return 0, 0, 0, 0  # points and lines have no area


def write(dataset: Dataset, names: Sequence[str]) -> bytes:
    root = Element("annotations")
    add(root, version="1.1")
    meta = SubElement(root, "meta")
    first = dataset.samples[0].path if dataset.samples else ""
    if first and first != names[0] and first.endswith(names[0]):
        add(meta, image_folder=first.removesuffix(names[0]))
    labels = SubElement(SubElement(meta, "task"), "labels")
    flags = [flag for flag in FLAGS if any(getattr(each, flag).any() for each in dataset.samples)]
    for name in dataset.classes:
        attributes = SubElement(add(SubElement(labels, "label"), name=name, type="any"), "attributes")
        for flag in flags:
            spec = add(SubElement(attributes, "attribute"), name=flag, mutable="False", input_type="checkbox")
            add(spec, default_value="false", values="false")

    for at, (name, sample) in enumerate(zip(names, dataset.samples, strict=True)):
        if not (sample.is_annotated or sample.kind is Kind.TAGGED):
            continue
        image = SubElement(root, "image", id=str(at), name=name)
        image.attrib |= {"width": str(sample.width), "height": str(sample.height)}
        if sample.scores is not None:
            image.set("drawn_by_model", "true")
        for tag in sample.tags:
            SubElement(image, "tag", label=dataset.classes[tag], source="manual")
        for box in boxes_of(sample, dataset.classes):
            shape = SubElement(image, "box", label=box.name, source="manual", occluded="0", z_order="0")
            shape.attrib |= dict(zip(EDGES, map(decimal, box.corners), strict=True))
            if sample.scores is not None:
                shape.attrib |= {"source": "auto", "score": f"{box.score:.6f}"}
            for flag in flags:
                SubElement(shape, "attribute", name=flag).text = str(getattr(box, flag)).lower()
    return to_bytes(root)
