"""Pascal VOC XML: one file per image. Coordinates are taken as written, as the labelling tools take them."""

import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from fewbox.data.files import read_xml
from fewbox.data.formats.listing import Box, Corners, Entry, Listing, enclose, enclose_turned, is_set, number
from fewbox.errors import InputError

EDGES = ("xmin", "ymin", "xmax", "ymax")


def read(files: Sequence[str], root: Path) -> Listing:
    return Listing.of([_read_file(file) for file in files])


def _read_file(file: str) -> tuple[Entry, list[Box]]:
    root = read_xml(file)
    sides = [(root.findtext(f"size/{side}") or "").strip() or "0" for side in ("width", "height")]
    width, height = (number(side, "the image's size", file) for side in sides)
    entry = Entry(file, (root.findtext("filename") or "").strip(), width, height)
    entry.path, entry.drawn = (root.findtext("path") or "").strip(), is_set(root.findtext("drawn_by_model"))
    return entry, [_box(each, f"object {at}", file) for at, each in enumerate(root.findall("object"), 1)]


def _box(element: Element, place: str, file: str) -> Box:
    name, score = element.findtext("name") or "", element.findtext("score")
    if not name.strip():
        raise InputError(f"{file}: {place} has no <name>. Give it its class.")
    return Box(
        name,
        _corners(element, place, file),
        number(score, f"<score> of {place}", file) if score else math.nan,
        difficult=is_set(element.findtext("difficult")),
    )


def _corners(element: Element, place: str, file: str) -> Corners:
    def value(parent: Element, tag: str) -> float:
        return number(parent.findtext(tag), f"<{tag}> of {place}", file)

    if (box := element.find("bndbox")) is not None:
        left, top, right, bottom = (value(box, edge) for edge in EDGES)
        # CVAT keeps a box's rotation among its attributes.
        degrees = element.findtext("attributes/attribute[name='rotation']/value") or "0"
        return enclose_turned((left, top, right, bottom), number(degrees, f"the rotation of {place}", file))
    if (box := element.find("robndbox")) is not None:  # roLabelImg's
        x, y, width, height, angle = (value(box, tag) for tag in ("cx", "cy", "w", "h", "angle"))
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return enclose_turned(corners, math.degrees(angle % math.tau))
    if points := element.findall("polygon/pt"):  # the LabelMe web tool's
        return enclose([(value(point, "x"), value(point, "y")) for point in points])
    return 0, 0, 0, 0
