"""CVAT's XML 1.1: one file, with shapes by image or, for video, by track."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement

from fewbox.core.errors import InputError
from fewbox.datasets.conventions import split_name
from fewbox.datasets.dataset import Dataset, Kind
from fewbox.datasets.files import read_xml
from fewbox.datasets.formats.listing import FLAGS, Box, Entry, Listing, boxes_of
from fewbox.datasets.formats.markup import add, decimal, is_set, number, to_bytes
from fewbox.datasets.formats.shapes import NOT_A_BOX, Corners, enclose, enclose_ellipse, enclose_rotated
from fewbox.datasets.video import FRAME_MARK, split_frame

EDGES = ("xtl", "ytl", "xbr", "ybr")
UNTOUCHED = ("auto", "file")  # CVAT gives the source "file" to what it imports, until someone edits it
NO_SUBSET = ("", "default")  # of the images of a task that was given none


def read(files: Sequence[str]) -> Listing:
    return Listing.join([_read_file(file) for file in files])


def in_split(entries: Sequence[Entry], split: str) -> list[bool]:
    """Which images of the split's files are in it. In a file with subsets, those without are for training."""
    divided = {each.file for each in entries if each.split not in NO_SUBSET}
    subsets = (split, *NO_SUBSET) if split in ("train", "trainval") else (split,)
    return [each.file not in divided or each.split in subsets for each in entries]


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
        entry.split = split_name(image.get("subset", ""))
        entry.predicted = is_set(image.get("drawn_by_model"))
        entry.tags = tuple(each.get("label", "") for each in image.findall("tag"))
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
    images = []
    for at, boxes in sorted(frames.items()):
        path = f"{video}{FRAME_MARK}{at}" if video else ""
        images.append((Entry(file, f"frame_{at:06}", width, height, path=path), boxes))
    return images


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
            return enclose_rotated((left, top, right, bottom), degrees)
        case "polygon":
            points = [point.partition(",")[::2] for point in shape.get("points", "").split(";")]
            return enclose([[number(each, f"a point {place}", file) for each in point] for point in points])
        case "mask":
            left, top, width, height = values("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "ellipse":
            x, y, a, b = values("cx", "cy", "rx", "ry")
            return enclose_ellipse(x, y, a, b, degrees)
    return NOT_A_BOX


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

    for id, name, sample in zip(_ids(dataset), names, dataset.samples, strict=True):
        if not (sample.is_annotated or sample.kind is Kind.TAGGED):
            continue
        image = SubElement(root, "image", id=str(id), name=name)
        image.attrib |= {"width": str(sample.width), "height": str(sample.height)}
        if sample.scores is not None:
            image.set("drawn_by_model", "true")
        for tag in sample.tags:
            SubElement(image, "tag", label=dataset.classes[tag], source="manual")
        for box in boxes_of(sample, dataset.classes):
            shape = SubElement(image, "box", label=box.name, source="manual", occluded="0", z_order="0")
            shape.attrib |= dict(zip(EDGES, map(decimal, box.corners), strict=True))
            if sample.scores is not None:
                shape.attrib |= {"source": "auto", "score": decimal(box.score)}
            for flag in flags:
                SubElement(shape, "attribute", name=flag).text = str(getattr(box, flag)).lower()
    return to_bytes(root)


def _ids(dataset: Dataset) -> Sequence[int]:
    """CVAT puts an image whose name it does not know on the frame that has its id as number.

    That is right for the frames of one video. No frame has a negative number, so CVAT refuses other strays.
    """
    frames = [frame for each in dataset.samples if (frame := split_frame(each.path))]
    if len(frames) == len(dataset.samples) and len({video for video, _ in frames}) == 1:
        return [number for _, number in frames]
    return range(-1, -1 - len(dataset.samples), -1)
