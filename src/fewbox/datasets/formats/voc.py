"""Pascal VOC XML: one file per image. Coordinates are taken as written, as the labelling tools take them."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.files import read_xml
from fewbox.datasets.formats.listing import Box, Entry, Listing, boxes_of
from fewbox.datasets.formats.markup import add, decimal, is_set, number, to_bytes
from fewbox.datasets.formats.shapes import NOT_A_BOX, Corners, enclose, enclose_rotated

EDGES = ("xmin", "ymin", "xmax", "ymax")


def read(files: Sequence[str]) -> Listing:
    return Listing.of([_read_file(file) for file in files])


def _read_file(file: str) -> tuple[Entry, list[Box]]:
    root = read_xml(file)
    sides = [(root.findtext(f"size/{side}") or "").strip() or "0" for side in ("width", "height")]
    width, height = (number(side, "the image's size", file) for side in sides)
    name, path = ((root.findtext(tag) or "").strip() for tag in ("filename", "path"))
    entry = Entry(file, name, width, height, path=path, predicted=is_set(root.findtext("drawn_by_model")))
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
        return enclose_rotated((left, top, right, bottom), number(degrees, f"the rotation of {place}", file))
    if (box := element.find("robndbox")) is not None:  # roLabelImg's
        x, y, width, height, angle = (value(box, tag) for tag in ("cx", "cy", "w", "h", "angle"))
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return enclose_rotated(corners, math.degrees(angle % math.tau))
    if points := element.findall("polygon/pt"):  # the LabelMe web tool's
        return enclose([(value(point, "x"), value(point, "y")) for point in points])
    return NOT_A_BOX


def write(dataset: Dataset, names: Sequence[str], out: Path) -> Iterator[tuple[str, bytes]]:
    for name, sample in zip(names, dataset.samples, strict=True):
        if not sample.is_annotated:
            continue
        path = Path(sample.path)
        root = add(Element("annotation"), folder=path.parent.name, filename=path.name, path=sample.path)
        add(SubElement(root, "size"), width=sample.width, height=sample.height, depth=3)
        if sample.scores is not None:
            add(root, drawn_by_model=1)
        for box in boxes_of(sample, dataset.classes):
            element = add(SubElement(root, "object"), name=box.name, pose="Unspecified", truncated=0)
            add(element, difficult=int(box.difficult or box.crowd))
            add(SubElement(element, "bndbox"), **dict(zip(EDGES, map(decimal, box.corners), strict=True)))
            if sample.scores is not None:
                add(element, score=decimal(box.score))
        yield f"{name}.xml", to_bytes(root)
