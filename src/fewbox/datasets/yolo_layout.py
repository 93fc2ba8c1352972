"""Where a YOLO data set keeps its label files, and which split each belongs to."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fewbox.datasets.conventions import (
    IMAGE_FOLDER,
    LABEL_FOLDER,
    NOTES,
    folder_split,
    shared_folder,
    split_name,
    tails,
)
from fewbox.datasets.dataset import Problem
from fewbox.datasets.files import is_image, read_bytes, read_lines, stem
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.formats.yolo import NAME_FILES, Config


def label_files(files: list[str]) -> list[str]:
    """The text files that are labels: named after an image, or among others with rows of numbers."""
    texts = [file for file in files if file.lower().endswith(".txt")]
    images = {stem(file) for file in files if is_image(file)} if texts else set()
    by_folder: dict[str, list[str]] = {}
    for file in texts:
        folder, _, name = file.rpartition(os.sep)
        is_note = name.lower() in NAME_FILES or NOTES.fullmatch(name[:-4]) or folder_split(name[:-4])
        if name[:-4] in images or not is_note:
            by_folder.setdefault(folder, []).append(file)
    found = []
    for folder, group in by_folder.items():
        if any(map(LABEL_FOLDER.fullmatch, folder.split(os.sep)[-2:])):
            found += group if any(_has_rows(each) or stem(each) in images for each in group) else []
        elif any(map(_has_rows, group)):
            found += [each for each in group if stem(each) in images or _has_rows(each, or_nothing=True)]
    return found


def _has_rows(file: str, or_nothing: bool = False) -> bool:
    head = read_bytes(file, 256, head=True)
    return bool(FORMATS["yolo"].sniff(head)) or (or_nothing and not head.strip())


def listed_splits(config: Config) -> tuple[dict[str, set[str]], set[Path], list[Problem]]:
    """The splits as Layout.listed has them, the folders of their images and labels, and problems."""
    home, folders, problems = config.file.parent, set[Path](), []
    members: dict[str, set[str]] = {}
    for split, places in config.splits.items():
        for place in places:
            path = _resolve(place, config.base, (home,))
            if path is None:
                message = f"`{split}: {place}` was not found. Correct the path."
                problems.append(Problem(str(config.file), message))
            elif path.is_dir():
                folders.add(path)
                members.setdefault(split_name(split), set()).add(shared_folder(str(path)))
            else:
                images = list(_listed_images(path, home))
                folders.update(folder for folder, _ in images)
                keys = {shared_folder(str(folder)) + os.sep + name for folder, name in images}
                members.setdefault(split_name(split), set()).update(keys)
    listed: dict[str, set[str]] = {}
    for split, keys in members.items():
        if split == "train" or keys != members.get("train"):  # `val` is required, so it often repeats `train`
            for key in keys:
                listed.setdefault(key, set()).add(split)
    return listed, folders | set(map(_label_folder, folders)), problems


def _listed_images(file: Path, home: Path) -> Iterable[tuple[Path, str]]:
    resolve = cache(lambda folder: _resolve(folder, "", (file.parent, home)) or home / (tails(folder)[-1]))
    for line in read_lines(file):
        folder, _, name = line.replace("\\", "/").rpartition("/")
        yield resolve(folder), stem(name)


def _resolve(place: str, base: str, homes: tuple[Path, ...]) -> Path | None:
    """Where a path in a config or list file leads. A copy beside that file comes before one far away."""
    declared = os.path.join(base, place).replace("\\", "/")
    ends = [end for end in tails(declared) if end]
    for home in homes:
        near = [home / end for end in ends]
        for path in [*near, Path(declared)] if os.path.isabs(declared) else [home / declared, *near]:
            if os.path.exists(path) or os.path.exists(_label_folder(path)):
                return Path(os.path.normpath(path if os.path.exists(path) else _label_folder(path)))
    return None


def _label_folder(folder: Path) -> Path:
    """Ultralytics' rule: the last `images` in the path becomes `labels`."""
    for above in (folder, *folder.parents):
        if IMAGE_FOLDER.fullmatch(above.name):
            return above.with_name("labels") / folder.relative_to(above)
    return folder
