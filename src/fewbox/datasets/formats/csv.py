"""CSV with a row for each box: TensorFlow's columns, RetinaNet's, and our own for a model's boxes."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fewbox.core.boxes import NO_TRACK, PREDICTION_COLUMNS
from fewbox.core.errors import InputError
from fewbox.datasets import video
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.files import read_text
from fewbox.datasets.formats.listing import FLAGS, Box, Entry, Listing, boxes_of
from fewbox.datasets.formats.markup import decimal, is_set, number
from fewbox.datasets.tables import NO, YES, Table, escape, parse_table, unescape

TENSORFLOW = ("filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax")
RETINANET = ("filename", "xmin", "ymin", "xmax", "ymax", "class")
PREDICTION_HEADER = ",".join(PREDICTION_COLUMNS).encode() + b"\r\n"

# The names of columns, in lower case and with letters and digits only. The first that a table has counts.
CORNERS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("xtl", "ytl", "xbr", "ybr"),
)
COLUMNS = {
    "class": ("classname", "labelname", "categoryname", "class", "label", "category", "classid", "name"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "score": ("score", "confidence", "conf"),
    "crowd": ("crowd", "iscrowd"),
    "difficult": ("difficult",),
    "frame": ("frame",),
    "path": ("path",),
}
GEOMETRY = re.compile(
    r"(b?box|bounding|regionshape)\w*|left|(c|min|max|cent(er|re))?x(min|max|\d|c|cent(er|re)|tl)?"
)
NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
ADVICE = f"Give it a header with these columns, and corners in pixels: {','.join(RETINANET)}."


def sniff(head: bytes) -> bool:
    with suppress(InputError):
        return holds_boxes(parse_table(head.decode(errors="replace"), ""))
    return False


def holds_boxes(table: Table) -> bool:
    """Whether it has columns of coordinates, readable or not. A class `box` has a column of 0 and 1."""
    if not table.header:
        return any(sum(bool(NUMBER.fullmatch(cell)) for cell in row) >= 4 for row in table.rows)
    names = list(map(_plain, table.header))
    columns = [at for at, name in enumerate(names) if GEOMETRY.fullmatch(name)]
    if any(row[at].lower() not in YES + NO for at in columns for row in table.rows):
        return True
    return bool(_corner_columns(names) and set(names) & set(COLUMNS["class"]))


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _corner_columns(names: list[str]) -> list[int]:
    corners = next((each for each in CORNERS if set(each) <= set(names)), ())
    return [] if "x3" in names else [names.index(name) for name in corners]  # x3 is of a polygon


def _implied_header(table: Table) -> Sequence[str]:
    """A class that is a word shows which columns the numbers are. Among numbers alone, nothing does."""
    for row in table.rows:
        match [bool(NUMBER.fullmatch(cell)) for cell in row if cell]:
            case [False, True, True, True, True, False, *_]:
                return RETINANET + ("",) * (len(row) - len(RETINANET))
            case [False, True, True, False, True, True, True, True]:
                return TENSORFLOW
    return ()


def _decimal_marks(table: Table, columns: list[int]) -> set[str]:
    """The marks in numbers such as 12,5, which show what 1,250 is. Semicolons often go with commas."""
    cells = {row[at] for row in table.rows for at in columns if at < len(row)}
    marks = {
        mark for mark in ".," if any(mark in cell and not MAYBE_THOUSANDS.fullmatch(cell) for cell in cells)
    }
    return marks or (set() if table.delimiter == ";" else {"."})


def read(files: Sequence[str]) -> Listing:
    return Listing.of([image for file in files for image in _read_file(file)])


def _read_file(file: str) -> Iterator[tuple[Entry, list[Box]]]:
    table = parse_table(read_text(file), file)
    header = table.header or _implied_header(table)
    names = list(map(_plain, header))
    if not (edges := _corner_columns(names)):
        has = f"the columns {', '.join(header)[:200]}" if header else "no header"
        raise InputError(f"{file} has {has}, so it is not clear what its numbers are. {ADVICE}")
    columns = {
        role: found[0]
        for role, choices in COLUMNS.items()
        if (found := [names.index(each) for each in choices if each in names])
    }
    if columns.get("class", table.image) == table.image:
        raise InputError(f"{file} has boxes, but no column of their classes. {ADVICE}")
    numeric = edges + [columns[role] for role in ("width", "height", "score", "frame") if role in columns]
    marks = _decimal_marks(table, numeric)

    def cell(role: str) -> str:
        return row[columns[role]] if role in columns else ""

    def value(at: int) -> float:
        if (text := row[at])[-4:-3] not in marks and MAYBE_THOUSANDS.fullmatch(text):
            raise InputError(
                f"{place}: {header[at]} is {text!r}, where {text[-4]!r} may mark thousands or decimals. "
                "Save the table with commas between cells, decimal points and no marks of thousands."
            )
        return number(text.replace(",", ".") if marks == {","} else text, header[at], place)

    def optional(role: str, default: float) -> float:
        return value(columns[role]) if cell(role) else default

    images: dict[str, tuple[Entry, list[Box]]] = {}
    for line, row in zip(table.lines, table.rows, strict=True):
        place, name = f"{file}, line {line}", unescape(row[table.image])
        row += [""] * (len(header) - len(row))
        if not name:
            raise InputError(f"{place} names no image. Repeat the name in each of its rows.")
        if any(row[len(header) :]):
            raise InputError(f"{place} has more cells than there are columns. Put quotes around such text.")
        if video.is_video(name) and cell("frame"):
            name += f"{video.FRAME_MARK}{optional('frame', 0):.0f}"
        if name not in images:
            size = optional("width", 0), optional("height", 0)
            entry = Entry(file, name, *size, path=unescape(cell("path")), predicted="score" in columns)
            images[name] = entry, []
        entry, boxes = images[name]
        if any(row[at] for at in edges):
            left, top, right, bottom = map(value, edges)
            flags = is_set(cell("crowd")), is_set(cell("difficult"))
            score = optional("score", math.nan)
            boxes.append(Box(unescape(cell("class")), (left, top, right, bottom), score, *flags))
            if len(boxes) == 1 and math.dist((entry.width, entry.height), (right - left, bottom - top)) < 0.1:
                entry.width = entry.height = 0  # that is the size of the box
        elif cell("class"):
            entry.tags += (unescape(cell("class")),)
    yield from images.values()


def write(dataset: Dataset, names: Sequence[str], header: bool = True) -> bytes:
    """An image without boxes has one row, whose class and corners are empty."""
    by_model = any(each.scores is not None for each in dataset.samples)
    flags = [flag for flag in FLAGS if any(getattr(each, flag).any() for each in dataset.samples)]
    columns = [*PREDICTION_COLUMNS, *flags] if by_model else [*TENSORFLOW, *flags, "path"]
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore", lineterminator="\r\n")
    if header:
        writer.writeheader()
    for name, sample in zip(names, dataset.samples, strict=True):
        if sample.is_annotated:
            image = {"filename": escape(name), **_image_cells(sample)}
            boxes = [_box_cells(box, CORNERS[by_model]) for box in boxes_of(sample, dataset.classes)]
            writer.writerows(image | box for box in boxes or [{}])
    return text.getvalue().encode()


def _image_cells(sample: Sample) -> dict[str, object]:
    path = escape(sample.path)
    cells: dict[str, object] = {"image": path, "path": path}
    cells |= {"width": sample.width or "", "height": sample.height or ""}
    if frame := video.split_frame(sample.path):
        cells |= {"image": escape(frame[0]), "frame": frame[1], "seconds": decimal(video.seconds(*frame))}
    return cells


def _box_cells(box: Box, edges: Sequence[str]) -> dict[str, object]:
    corners = dict(zip(edges, map(decimal, box.corners), strict=True))
    flags = {flag: int(getattr(box, flag)) for flag in FLAGS}
    track = "" if box.track == NO_TRACK else box.track
    return {"track": track, "class": escape(box.name), "score": decimal(box.score), **corners, **flags}
