"""From the path that a user gives to annotation files, their format and their splits."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fewbox.data.conventions import IMAGE_FOLDER, LABEL_FOLDER, shared_folder, split_in, split_name
from fewbox.data.dataset import Problem
from fewbox.data.files import is_image, list_folder, read_bytes, read_json, read_lines, read_xml, stem, walk
from fewbox.data.formats import FORMATS
from fewbox.errors import InputError

HEAD_BYTES = 1 << 16


class NoAnnotations(InputError):
    """A folder or file that holds no boxes in any format."""


@dataclass
class Layout:
    root: Path
    format: str
    files: list[str]  # of annotations
    images: list[str] = field(default_factory=list)  # all that lie in the data set's folders
    # The splits that list files name, by the shared_folder() of a folder, with "/stem" for one image.
    listed: dict[str, set[str]] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # annotation files beside these, which were not asked for
    problems: list[Problem] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._named_by_lists = set[str]().union(*self.listed.values())
        self._by_folder: dict[str, set[str]] = {}

    def splits_of(self, path: str) -> set[str]:
        """The splits of an image, or of an annotation file."""
        folder, _, name = path.rpartition(os.sep)
        if folder not in self._by_folder:
            self._by_folder[folder] = self._splits_of_folder(Path(folder))
        if self.listed and (own := self.listed.get(shared_folder(folder) + os.sep + stem(name))):
            return own | self._by_folder[folder]
        if not FORMATS[self.format].per_image and not is_image(name) and self.images is not None:
            return {split_in(stem(name))} - {""} or self._by_folder[folder]
        return self._by_folder[folder]

    def _splits_of_folder(self, folder: Path) -> set[str]:
        above = [shared_folder(str(each)) for each in (folder, *folder.parents)]
        if listed := set[str]().union(*(self.listed.get(each, ()) for each in above)):
            return listed
        parts = folder.relative_to(self.root).parts if folder.is_relative_to(self.root) else [folder.name]
        return set([split for part in parts if (split := split_in(part))][-1:]) - self._named_by_lists

    def splits(self) -> list[str]:
        return sorted(set[str]().union(*map(self.splits_of, self.files)))


def find_layout(path: str | Path) -> Layout:
    path = Path(os.path.abspath(path))
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist, or is a broken link. Check the path.")
    if not path.is_dir():
        return _of_file(path)
    return _of_folder(path) or _beside(path)


def format_of(file: str) -> str | None:
    formats = {name: each for name, each in FORMATS.items() if file.lower().endswith(each.suffix)}
    head = read_bytes(file, HEAD_BYTES, head=True) if formats else b""
    return next((name for name, each in formats.items() if each.mark.search(head)), None)


def _refuse_if_broken(file: str) -> None:
    """A file of no known format may be an annotation file that was cut short."""
    if file.lower().endswith(".xml"):
        read_xml(file)
    elif file.lower().endswith(".json"):
        read_json(file, msgspec.Raw, "a data set")


def _of_file(path: Path) -> Layout:
    format = format_of(str(path))
    if format is None:
        _refuse_if_broken(str(path))
        raise NoAnnotations(f"{path} is not a data set. Give a file or folder of: {', '.join(FORMATS)}.")
    beside = [str(path.parent / name) for name in list_folder(str(path.parent))[0] if name != path.name]
    others = [file for file in beside if file.lower().endswith((".json", ".xml"))]
    return Layout(path.parent, format, [str(path)], others=others)


def _of_folder(root: Path) -> Layout | None:
    if all((root / name).exists() for name in ("labeled.json", "hidden.json", "unlabeled.txt")):
        return _of_file(root / "labeled.json")  # what `split` withheld stays withheld
    everything = list(walk(root))
    found: dict[str | None, list[str]] = {}
    for file in everything:
        if file.lower().endswith((".json", ".xml")):
            found.setdefault(format_of(file), []).append(file)
    format = next((name for name in FORMATS if name in found), None)
    for file in found.pop(None, []):
        if format is None or file.lower().endswith(FORMATS[format].suffix):
            _refuse_if_broken(file)
    if format is None:
        return None
    files = found.pop(format)
    # COCO ships captions and keypoints beside its instances.
    files = [file for file in files if stem(file).startswith("instances_") and format == "coco"] or files
    problems = [
        Problem(each[0], f"{len(each)} {name} file(s) were passed over, as {root} was read as {format}.")
        for name, each in found.items()
    ]
    images = list(filter(is_image, everything))
    return Layout(root, format, files, images, _image_sets(everything), problems=problems)


def _image_sets(files: list[str]) -> dict[str, set[str]]:
    """VOC's splits: ImageSets/Main/train.txt and the like. The lists per class are not splits."""
    listed: dict[str, set[str]] = {}
    for file in (Path(each) for each in files if "ImageSets" in each and each.endswith(".txt")):
        sets = file.parent.parent if file.parent.name == "Main" else file.parent
        if sets.name == "ImageSets" and "_" not in file.stem:
            for line in read_lines(file):
                name = stem(line) if is_image(line) else line
                key = os.path.join(shared_folder(str(sets.parent)), name)
                listed.setdefault(key, set()).add(split_name(file.stem))
    return listed


def _beside(folder: Path) -> Layout:
    """The annotations of a folder that holds only images: val.json for val, labels/val for images/val."""
    places = []
    for above in (folder, folder.parent):
        if IMAGE_FOLDER.fullmatch(above.name):
            labels = filter(LABEL_FOLDER.fullmatch, list_folder(str(above.parent))[1])
            places += [above.parent / name / folder.relative_to(above) for name in labels]
    for above in folder.parents[:2]:
        places += [above / "annotations" / f"{start}{folder.name}.json" for start in ("instances_", "")]
    for place in [folder.parent / f"{folder.name}{suffix}" for suffix in (".json", ".xml")] + places:
        if layout := _of_folder(place) if place.is_dir() else place.exists() and _of_file(place):
            layout.images = list(filter(is_image, walk(folder)))
            return layout
    raise NoAnnotations(f"{folder} holds no annotations. Give a file or folder of: {', '.join(FORMATS)}.")
