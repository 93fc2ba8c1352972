"""Finding the image that an annotation speaks of."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from fewbox.datasets.conventions import (
    IMAGE_FOLDER,
    LABEL_FOLDER,
    folder_split,
    shared_folder,
    split_in,
    tails,
)
from fewbox.datasets.files import is_image, stem
from fewbox.datasets.folders import list_folder, walk
from fewbox.datasets.formats.listing import Entry
from fewbox.datasets.moved import follower
from fewbox.datasets.video import FRAME_MARK, is_video

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio puts it before an uploaded file's name


class Folder:
    """The images and folders in one folder, which need not exist."""

    def __init__(self, path: str) -> None:
        readable = os.path.isdir(path) and os.access(path, os.R_OK)
        files, self.folders = list_folder(path) if readable else ([], [])
        prefix = os.path.join(path, "")
        self.by_name = {name: prefix + name for name in files if is_image(name) or is_video(name)}

    def named(self, name: str) -> str | None:
        name, mark, frame = name.partition(FRAME_MARK)
        path = self.by_name.get(name)
        return path and path + mark + frame

    def with_stem(self, wanted: str, hint: str) -> str | None:
        """Where a.jpg lies beside a.png, `hint` may end in the one that is meant."""
        paths = self._by_stem.get(wanted) or self._by_stem.get(_folded(wanted))
        if not paths:
            return None
        return next((path for path in paths[1:] if hint.endswith(os.path.basename(path))), paths[0])

    def resembling(self, name: str) -> str | None:
        """The image with another suffix or case, or without the prefix that an upload added."""
        stems = name, stem(name), UPLOAD_PREFIX.sub("", stem(name))
        return next(filter(None, (self.with_stem(each, name) for each in stems)), None)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        exact = _by_stem(filter(is_image, self.by_name.values()))
        return {_folded(name): paths for name, paths in exact.items()} | exact


def _folded(name: str) -> str:
    """Windows ignores case, macOS how an accent is encoded, and Label Studio replaces spaces."""
    return unicodedata.normalize("NFC", name).lower().replace(" ", "_")


def _by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        found.setdefault(stem(path), []).append(path)
    return found


class Locator:
    """Looks where the formats keep images, then in `extra`, then anywhere among `known` files."""

    def __init__(self, root: Path, known: list[str], extra: Path | None) -> None:
        self.root, self.known, self.extra = root, known, extra and Path(os.path.abspath(extra))
        self.homes: set[str] = set()  # the folders in which images were found
        self._folders: dict[str, Folder] = {}
        self._follower = cache(follower)
        self._bases = cache(self._list_bases)
        self._places = cache(self._list_places)

    def find(self, entries: Sequence[Entry], per_image: bool) -> list[str | None]:
        """Each entry's image. An image that a surer way has given to one entry goes to no other."""
        found: list[str | None] = [None] * len(entries)
        # The name of a label file is more often right than the name inside it.
        ways = [self._by_own_name] if per_image else []
        for way in (*ways, self._by_path, self._by_name, self._by_stem, self._anywhere):
            # Looser matching cannot help where no folder has any image.
            seen = way != self._by_stem or any(each.by_name for each in self._folders.values())
            if all(found) or not seen or (way == self._anywhere and not self._all_images):
                continue
            taken = set(found)
            for at, entry in enumerate(entries):
                if not found[at] and (path := way(entry, per_image)) not in taken:
                    found[at] = path
        return found

    def _by_own_name(self, entry: Entry, per_image: bool) -> str | None:
        folder, _, name = entry.file.rpartition(os.sep)
        own = name.rpartition(".")[0]
        for place, home in self._places(folder, "", ""):
            if path := place.by_name.get(own) or place.with_stem(own, entry.path or entry.name):
                self.homes.add(home)
                return path
        return None

    def _by_path(self, entry: Entry, per_image: bool) -> str | None:
        if not entry.path:
            return None
        if not os.path.isabs(entry.path):
            return self._search(entry.path, entry, per_image, Folder.named)
        # A data set that was copied has its own images: they come before those at the recorded path.
        folder, name = os.path.split(entry.path)
        if not (path := self._folder(os.path.normpath(folder)).named(name)):
            return None
        near = self._by_name(entry, per_image)
        with suppress(OSError):  # a frame is no file
            if near and os.path.getsize(near) == os.path.getsize(path):
                return near
        self.homes.add(os.path.dirname(path))
        return path

    def _by_name(self, entry: Entry, per_image: bool) -> str | None:
        return self._search(entry.name, entry, per_image, Folder.named)

    def _by_stem(self, entry: Entry, per_image: bool) -> str | None:
        return self._search(entry.name, entry, per_image, Folder.resembling)

    def _search(
        self, given: str, entry: Entry, per_image: bool, look: Callable[[Folder, str], str | None]
    ) -> str | None:
        folder, _, file = entry.file.rpartition(os.sep)
        given = given if per_image else self._follower(folder)(given)
        within, slash, name = given.replace("\\", "/").rpartition("/")
        for place, home in self._places(folder, "" if per_image else entry.split or file, within + slash):
            if path := look(place, name):
                self.homes.add(home)
                return path
        return None

    def _anywhere(self, entry: Entry, per_image: bool) -> str | None:
        """The only image of that name, unless it lies in the folder of another split."""
        for name in (entry.file, entry.name) if per_image else (entry.name,):
            name = name.replace("\\", "/")
            own = stem(name)
            paths = self._all_images.get(own) or self._all_images.get(UPLOAD_PREFIX.sub("", own))
            if paths and len(paths) == 1:
                folders = (shared_folder(os.path.dirname(each)) for each in (name, entry.file, paths[0]))
                if len({folder_split(os.path.basename(each)) for each in folders} - {""}) < 2:
                    self.homes.add(os.path.dirname(paths[0]))
                    return paths[0]
        return None

    @cached_property
    def _all_images(self) -> dict[str, list[str]]:
        return _by_stem(filter(is_image, {*self.known, *(walk(self.extra) if self.extra else ())}))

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

    def _list_bases(self, folder: Path, name: str) -> list[Path]:
        """The folders at which the image names of an annotation file may start, likeliest first."""
        mirrors = [  # labels/train/a gives images/train/a
            images / folder.relative_to(above)
            for above in (folder, *folder.parents)
            if LABEL_FOLDER.fullmatch(above.name) or above == self.root
            for images in self._image_folders(above.parent)
        ]
        near = [folder, *self._image_folders(folder), *mirrors, *self._image_folders(folder.parent)]
        near += self._image_folders(self.root) + self._image_folders(self.root.parent)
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
        named += [each for each in folders if split_in(name) and folder_split(each.name) == split_in(name)]
        return [inner for each in named for inner in (each, *self._image_folders(each))]

    def _folder(self, path: str) -> Folder:
        return self._folders.get(path) or self._folders.setdefault(path, Folder(path))

    def _image_folders(self, folder: Path) -> list[Path]:
        return [folder / each for each in self._folder(str(folder)).folders if IMAGE_FOLDER.fullmatch(each)]
