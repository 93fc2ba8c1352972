"""CSV files with a column of images, as programs and spreadsheets save them."""

import csv
import io
import re
from dataclasses import dataclass

from fewbox.core.errors import InputError
from fewbox.datasets.files import IMAGE_SUFFIXES, is_image

IMAGE_COLUMN = re.compile(r"(image|img|file)s?[ _]?(file)?(name|path|id)?|path|id", re.IGNORECASE)
YES, NO = ("1", "1.0", "true", "yes", "x"), ("0", "0.0", "false", "no", "")
# Tags may be parted by the other marks, so the delimiter is the one that stands next to a file name.
DELIMITER = re.compile(f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})[\"' ]*([,;\t|])", re.IGNORECASE)
FORMULA = re.compile(r"['\s]*[-=+@]")


@dataclass(frozen=True)
class Table:
    header: list[str]  # empty if there is none
    rows: list[list[str]]  # none shorter than the header
    lines: list[int]  # of the rows
    image: int  # the column that names the images
    delimiter: str


def parse_table(text: str, file: str) -> Table:
    mark = DELIMITER.search(text)
    delimiter = mark[1] if mark else max(",;\t|", key=text.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, cells) for row in reader if any(cells := [*map(str.strip, row)])]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}. Save it again as CSV.") from error
    rows = [row for _, row in numbered]
    first = next((at for at, row in enumerate(rows) if any(map(is_image, row))), len(rows))
    # Above the header there may be a title.
    heads = [at for at, row in enumerate(rows[:first]) if any(map(IMAGE_COLUMN.fullmatch, row))]
    if first < len(rows):
        image = [*map(is_image, rows[first])].index(True)
        heads += [first - 1] if first and sum(map(bool, rows[first - 1])) > 1 else []
    elif heads:
        names = [name for name in rows[heads[0]] if IMAGE_COLUMN.fullmatch(name)]
        image = rows[heads[0]].index(max(names, key=len))  # `image_id` before `id`
    else:
        raise InputError(f"{file} names no images. Give it a column `image` with their file names.")
    header, start = (rows[heads[0]], heads[0] + 1) if heads else ([], first)
    body = {line: row for line, row in numbered[start:] if row != header}
    width = max(len(header), image + 1)
    padded = [row + [""] * (width - len(row)) for row in body.values()]
    return Table(header, padded, list(body), image, delimiter)


def escape(cell: str) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    return "'" + cell if FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
