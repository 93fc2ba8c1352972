"""Images with classes but no boxes: class folders, or a CSV file."""

import csv
import io
import os
import re
from pathlib import Path

from fewbox.data.conventions import IMAGE_FOLDER, folder_split, split_name
from fewbox.data.dataset import Dataset, Kind, Problem, Sample
from fewbox.data.files import IMAGE_SUFFIXES, is_image, list_folder, read_text, walk
from fewbox.data.formats.listing import Entry
from fewbox.data.locate import Locator
from fewbox.data.names import merge_names
from fewbox.errors import InputError

IMAGE_COLUMN = re.compile(r"(image|img|file)s?[ _]?(name|path|id)?|path|id", re.IGNORECASE)
TAG_COLUMN = re.compile(r"(tags?|labels?|class(es)?|categor(y|ies))[ _]?(names?|\d+)?", re.IGNORECASE)
YES, NO = ("1", "1.0", "true", "yes", "x"), ("0", "0.0", "false", "no", "")


def read_tags(path: str | Path, *, images: Path | None = None, split: str = "train") -> Dataset:
    """Read a folder with a folder per class, or a CSV file. Of folders per split, `split` is taken."""
    path, problems = Path(os.path.abspath(path)), list[Problem]()
    tagged = _from_folders(path, split) if path.is_dir() else _from_table(path, images, problems)
    names = sorted(
        {name for each in tagged.values() for name in each}, key=lambda name: (name.casefold(), name)
    )
    if not names:
        raise InputError(f"{path} has no tags. Give a folder with a folder per class, or a CSV: image,tag.")
    classes, class_of = merge_names(names, [names] if path.is_dir() else [])
    label = dict(zip(names, class_of, strict=True))
    samples = [
        Sample(
            image, Kind.TAGGED if tags else Kind.UNLABELED, tags=tuple(sorted({label[tag] for tag in tags}))
        )
        for image, tags in tagged.items()
    ]
    return Dataset(classes, samples, "class-folders" if path.is_dir() else "csv", problems)


def has_class_folders(root: Path) -> bool:
    folders = [name for name in list_folder(str(root))[1] if not IMAGE_FOLDER.fullmatch(name)]
    return any(any(map(is_image, walk(root / name))) for name in folders)


def _from_folders(root: Path, split: str) -> dict[str, list[str]]:
    folders = list_folder(str(root))[1]
    # A folder named `train` may hold trains.
    if all(map(folder_split, folders)) and folders and list_folder(str(root / folders[0]))[1]:
        root = next(
            (root / each for each in folders if folder_split(each) == split_name(split)), root / split
        )
    files, folders = list_folder(str(root))
    tagged: dict[str, list[str]] = {str(root / name): [] for name in files if is_image(name)}
    return tagged | {image: [name] for name in folders for image in walk(root / name) if is_image(image)}


def _from_table(file: Path, images: Path | None, problems: list[Problem]) -> dict[str, list[str]]:
    rows = _rows(file)
    first = next((at for at, row in enumerate(rows) if any(map(is_image, row))), None)
    heads = [at for at, row in enumerate(rows[:first]) if any(map(IMAGE_COLUMN.fullmatch, row))]
    if first is not None:
        header, body = (
            rows[heads[0] if heads else first - 1] if first else [],
            rows[heads[0] + 1 if heads else first :],
        )
        column = [*map(is_image, rows[first])].index(True)
    elif heads:
        header, body = rows[heads[0]], rows[heads[0] + 1 :]
        column = [bool(IMAGE_COLUMN.fullmatch(name)) for name in header].index(True)
    else:
        raise InputError(f"{file} names no images. Write one row for each: image.jpg,tag,another tag.")
    body = [row + [""] * (max(len(header), column + 1) - len(row)) for row in body if row != header]
    tags = _tags(header, body, column, file)

    entries = [Entry(str(file), row[column]) for row in body]
    found = Locator(file.parent, [], images).find(entries, per_image=False)
    if not any(found):
        found = Locator(file.parent, [], file.parent).find(entries, per_image=False)
    tagged: dict[str, list[str]] = {}
    for entry, image, names in zip(entries, found, tags, strict=True):
        if image:
            tagged.setdefault(image, []).extend(names)
        else:
            problems.append(Problem(str(file), f"{entry.name} was not found. Give its folder with --images."))
    if problems and not tagged:
        raise InputError(f"{file}: {problems[0].message}")
    return tagged


def _rows(file: Path) -> list[list[str]]:
    text = read_text(file)
    # Tags may be parted by the other marks, so the delimiter is the one that stands next to a file name.
    suffix = "|".join(map(re.escape, IMAGE_SUFFIXES))
    mark = re.search(f"(?:{suffix})[\"' ]*([,;\t|])", text, re.IGNORECASE) or re.search("([,;\t|])", text)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=mark[1] if mark else ",", skipinitialspace=True
    )
    try:
        return [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}. Save it again as CSV.") from error


def _tags(header: list[str], body: list[list[str]], image: int, file: Path) -> list[list[str]]:
    """Each row's tags: from columns of names, or from one column of 0 and 1 for each class."""
    others = [at for at, name in enumerate(header) if name and at != image]
    named = [at for at in others if TAG_COLUMN.fullmatch(header[at])]
    if others and not named and all(row[at].lower() in YES + NO for row in body for at in others):
        return [[header[at] for at in others if row[at].lower() in YES] for row in body]
    if len(others) > 1 and not named:
        raise InputError(
            f"{file} has the columns {', '.join(header)[:200]}. Name the one with the tags `tags`."
        )
    cells = ([row[at] for at in named or others] + row[len(header) :] for row in body)
    if not header:
        cells = (row[:image] + row[image + 1 :] for row in body)
    return [
        [tag for cell in row for part in re.split("[,;|]", cell) if (tag := part.strip())] for row in cells
    ]
