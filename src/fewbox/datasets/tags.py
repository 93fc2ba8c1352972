"""Images with classes but no boxes: class folders, or a CSV file."""

import os
import re
from pathlib import Path

from fewbox.core.errors import InputError
from fewbox.datasets.conventions import IMAGE_FOLDER, folder_split, is_layout_folder, split_name
from fewbox.datasets.dataset import Dataset, Kind, Problem, Sample
from fewbox.datasets.files import is_image, read_text
from fewbox.datasets.folders import list_folder, walk
from fewbox.datasets.formats.csv import holds_boxes
from fewbox.datasets.formats.listing import Entry
from fewbox.datasets.formats.unread import find_label_file, refuse_by_name
from fewbox.datasets.images import unread_images
from fewbox.datasets.locate import Locator
from fewbox.datasets.names import merge_names
from fewbox.datasets.tables import NO, YES, Table, parse_table

ROBOFLOW_TABLE = "_classes.csv"
TAG_COLUMN = re.compile(r"(tags?|labels?|class(es)?|categor(y|ies))[ _]?(names?|\d+)?", re.IGNORECASE)


def read_tags(path: str | Path, *, images: Path | None = None, split: str = "train") -> Dataset:
    """Read a folder with a folder per class, or a CSV file. Of folders per split, `split` is taken."""
    path, problems = Path(os.path.abspath(path)), list[Problem]()
    path = _folder_of_split(path, split) if path.is_dir() else path
    path = path / ROBOFLOW_TABLE if (path / ROBOFLOW_TABLE).is_file() else path
    tagged = _from_folders(path, problems) if path.is_dir() else _from_table(path, images, problems)
    names = sorted(
        {name for each in tagged.values() for name in each}, key=lambda name: (name.casefold(), name)
    )
    if not names:
        raise InputError(f"{path} has no tags. Give a folder with a folder per class, or a CSV: image,tag.")
    classes, class_of = merge_names(names, [names] if path.is_dir() else [])
    label = dict(zip(names, class_of, strict=True))
    samples = []
    for image, own in tagged.items():
        tags = tuple(sorted({label[name] for name in own}))
        samples.append(Sample(image, Kind.TAGGED if tags else Kind.UNLABELED, tags=tags))
    return Dataset(classes, samples, "class-folders" if path.is_dir() else "csv", problems)


def has_class_folders(root: Path) -> bool:
    """Whether `read_tags` is the one to read the folder, or to say why it cannot."""
    files, folders = list_folder(str(root))
    folders = [name for name in folders if not IMAGE_FOLDER.fullmatch(name)]
    return ROBOFLOW_TABLE in files or any(any(map(is_image, walk(root / name))) for name in folders)


def _folder_of_split(root: Path, split: str) -> Path:
    folders = list_folder(str(root))[1]
    if not folders or not all(map(folder_split, folders)):
        return root
    if own := [name for name in folders if folder_split(name) == split_name(split)]:
        return root / own[0]
    raise InputError(f"{root} has no split named {split!r}. Its folders are: {', '.join(folders)}.")


def _from_folders(root: Path, problems: list[Problem]) -> dict[str, list[str]]:
    files = list(walk(root))
    if labels := find_label_file(files):
        refuse_by_name(labels)
        raise InputError(
            f"{labels} seems to hold labels, so the folders of {root} are not taken for classes. "
            "Give that file itself, or move it away."
        )
    problems += unread_images(files)
    start = len(os.path.join(root, ""))
    tagged = {image: image[start:].split(os.sep)[:-1][:1] for image in filter(is_image, files)}
    names = {name for each in tagged.values() for name in each}
    # Among other classes, a folder named `train` holds trains.
    if parts := sorted(filter(is_layout_folder, names - {"train"} or names)):
        raise InputError(
            f"{root / parts[0]} is named like a part of a data set, and not like a class, but no labels were "
            "found. Give the labels, or the folder that holds a folder per class."
        )
    return tagged


def _from_table(file: Path, images: Path | None, problems: list[Problem]) -> dict[str, list[str]]:
    refuse_by_name(str(file))
    table = parse_table(read_text(file), str(file))
    if holds_boxes(table):
        raise InputError(
            f"{file} has columns of coordinates, so it holds boxes and not tags. "
            "Give it with --labeled, or remove those columns."
        )
    tags = _tags(table, file)

    entries = [Entry(str(file), row[table.image]) for row in table.rows]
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


def _tags(table: Table, file: Path) -> list[list[str]]:
    """Each row's tags: from columns of names, or from one column of 0 and 1 for each class."""
    header, body, image = table.header, table.rows, table.image
    others = [at for at, name in enumerate(header) if name and at != image]
    named = [at for at in others if TAG_COLUMN.fullmatch(header[at])]
    if others and not named:
        filled = [
            (line, at, row[at])
            for line, row in zip(table.lines, body, strict=True)
            for at in others
            if row[at]
        ]
        odd = [each for each in filled if each[2].lower() not in YES + NO]
        if not odd:
            return [[header[at] for at in others if row[at].lower() in YES] for row in body]
        if len(odd) <= len(filled) / 2:
            line, at, cell = odd[0]
            raise InputError(
                f"{file}, line {line}: {header[at]} is {cell[:40]!r}. In a column for each class, write "
                "1 or 0. A column with the names of classes must be called `tags`."
            )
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
