"""Finding the image that an annotation speaks of."""

import os
import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

from fewbox.data.conventions import IMAGE_FOLDER, LABEL_FOLDER, split_in, tails
from fewbox.data.files import is_image, list_folder, stem, walk
from fewbox.data.formats.listing import Entry
from fewbox.data.video import FRAME_MARK, is_video

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts it before an uploaded file's name


class Folder:
    """The images and folders in one folder, which need not exist."""

    def __init__(self, path: str) -> None:
        self.path = path
        files, self.folders = (
            list_folder(path) if os.path.isdir(path) and os.access(path, os.R_OK) else ([], [])
        )
        prefix = os.path.join(path, "")
        self.by_name = {name: prefix + name for name in files if is_image(name) or is_video(name)}

    @cached_property
    def by_stem(self) -> dict[str, list[str]]:
        return _by_stem(path for path in self.by_name.values() if is_image(path))


def _by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(stem(path), []).append(path)
    return found


class Locator:
    """Looks where the formats keep images, then in `extra`, then anywhere among `known` images."""

    def __init__(self, root: Path, known: list[str], extra: Path | None) -> None:
        self.root, self.known, self.extra = root, known, extra and Path(os.path.abspath(extra))
        self.homes: set[str] = set()  # the folders in which images were found
        self._folder = cache(Folder)
        self._places = cache(self._list_places)

    def find(self, entry: Entry, per_image: bool) -> str | None:
        if per_image:  # the name of the label file is more often right than the name inside it
            folder, _, name = entry.file.rpartition(os.sep)
            own = name.rpartition(".")[0]
            for place, home in self._places(folder, "", ""):
                if paths := place.by_stem.get(own) or (own in place.by_name and [place.by_name[own]]):
                    self.homes.add(home)
                    return (
                        next((path for path in paths if entry.name.endswith(Path(path).name)), paths[0])
                        if len(paths) > 1
                        else paths[0]
                    )
        found = (entry.path and self._named(entry.path, entry, per_image, exact=True)) or (
            entry.name and self._named(entry.name, entry, per_image, exact=False)
        )
        return found or self._anywhere([entry.file, entry.name] if per_image else [entry.name])

    def _named(self, given: str, entry: Entry, per_image: bool, exact: bool) -> str | None:
        within, slash, name = given.replace("\\", "/").rpartition("/")
        name, mark, frame = name.partition(FRAME_MARK)
        folder, _, file = entry.file.rpartition(os.sep)
        places = self._places(folder, "" if per_image else entry.split or file, within + slash)
        for place, home in places[:1] if exact and os.path.isabs(given) else places:
            if path := place.by_name.get(name):
                self.homes.add(home)
                return path + mark + frame
        for place, home in () if exact else places:
            for each in (name, stem(name), stem(UPLOAD_PREFIX.sub("", name))):
                if len(paths := place.by_stem.get(each, ())) == 1:
                    self.homes.add(home)
                    return paths[0]
        return None

    def _anywhere(self, names: list[str]) -> str | None:
        """The only image of that name, if it is not in the folder of another split."""
        for name in names if self._everything else ():
            name = name.replace("\\", "/")
            paths = self._everything.get(stem(name)) or self._everything.get(
                stem(UPLOAD_PREFIX.sub("", stem(name)) + "."), []
            )
            if len(paths) == 1:
                splits = {split_in(os.path.basename(os.path.dirname(each))) for each in (name, paths[0])}
                if len(splits - {""}) < 2:
                    return paths[0]
        return None

    @cached_property
    def _everything(self) -> dict[str, list[str]]:
        return _by_stem({*self.known, *(filter(is_image, walk(self.extra)) if self.extra else ())})

    def _list_places(self, folder: str, file: str, within: str) -> list[tuple[Folder, str]]:
        """The folders in which to look for an image named `within/x`, each with its home."""
        if "\0" in within:
            return []
        bases = self._bases(Path(folder), stem(file))
        pairs = [(os.path.join(folder, within), Path(folder))] if within else []
        pairs += [(os.path.join(base, tail), base) for tail in tails(within) for base in bases]
        places: dict[str, str] = {}
        for path, base in pairs:
            path = os.path.normpath(path)
            places.setdefault(path, path if Path(folder).is_relative_to(base) else str(base))
        return [(self._folder(path), home) for path, home in places.items() if self._folder(path).by_name]

    def _bases(self, folder: Path, name: str) -> list[Path]:
        """The folders at which the image names of an annotation file may start, likeliest first."""
        mirrors = [  # labels/train/a gives images/train/a
            images / folder.relative_to(above)
            for above in (folder, *folder.parents)
            if LABEL_FOLDER.fullmatch(above.name) or above == self.root
            for images in self._image_folders(above.parent)
        ]
        near = [folder, *self._image_folders(folder), *mirrors, *self._image_folders(folder.parent)]
        near += self._image_folders(self.root)
        near += [folder.parent] if LABEL_FOLDER.fullmatch(folder.name) else []
        near += [folder / "data"]
        extra = []
        if self.extra:
            below = folder.relative_to(self.root).parts if folder.is_relative_to(self.root) else ()
            extra = [self.extra.joinpath(*below[at:]) for at in range(len(below) + 1)]
        return [*self._parts(near, name), *near, *self._parts(extra, name), *extra]

    def _parts(self, bases: list[Path], name: str) -> list[Path]:
        """The folders named after the annotation file: train2017 for instances_train2017, or by its split."""
        folders = [base / each for base in bases for each in self._folder(str(base)).folders] if name else []
        named = [each for each in folders if f"_{name}".lower().endswith(f"_{each.name}".lower())]
        named += [each for each in folders if split_in(name) and split_in(each.name) == split_in(name)]
        return [inner for each in named for inner in (each, *self._image_folders(each))]

    def _image_folders(self, folder: Path) -> list[Path]:
        return [folder / each for each in self._folder(str(folder)).folders if IMAGE_FOLDER.fullmatch(each)]
