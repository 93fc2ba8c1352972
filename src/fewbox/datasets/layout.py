"""From the path that a user gives to annotation files, their format and their splits."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import msgspec

from fewbox.core.boxes import PREDICTION_COLUMNS
from fewbox.core.errors import InputError
from fewbox.core.paths import relative
from fewbox.datasets.conventions import (
    IMAGE_FOLDER,
    LABEL_FOLDER,
    folder_split,
    shared_folder,
    split_in,
    split_name,
)
from fewbox.datasets.dataset import Problem
from fewbox.datasets.files import (
    MAX_XML_BYTES,
    is_image,
    read_bytes,
    read_head,
    read_json,
    read_lines,
    read_text,
    read_xml,
    stem,
)
from fewbox.datasets.folders import list_folder, walk
from fewbox.datasets.formats import FORMATS, coco, cvat, yolo
from fewbox.datasets.formats.listing import Listing
from fewbox.datasets.formats.unread import NoAnnotations, find_label_file, refuse_by_name
from fewbox.datasets.yolo_layout import label_files, listed_splits

SUFFIXES = (".json", ".xml", ".csv", ".tsv")  # of the files that tell their own format
ADVICE = f"Give a file or folder in one of these formats: {', '.join(FORMATS)}."


@dataclass
class Layout:
    root: Path
    format: str
    files: list[str]  # of annotations
    contents: list[str] = field(default_factory=list)  # all files in the data set's folders
    # The splits that list files name, by the shared_folder() of a folder, with "/stem" for one image.
    listed: dict[str, set[str]] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # files beside these, which were not asked for
    problems: list[Problem] = field(default_factory=list)
    config: yolo.Config | None = None

    def __post_init__(self) -> None:
        self._named_by_lists = set[str]().union(*self.listed.values())
        self._by_folder = cache(self._splits_of_folder)

    def read(self, files: Sequence[str]) -> Listing:
        if self.format == "yolo":
            return yolo.read(files, self.root, self.config)
        return FORMATS[self.format].read(files)

    def splits(self) -> list[str]:
        return sorted(set[str]().union(*map(self.splits_of, self.files)))

    def splits_of(self, path: str) -> set[str]:
        """The splits of an image, or of an annotation file."""
        folder, _, name = path.rpartition(os.sep)
        if self.listed and (own := self.listed.get(shared_folder(folder) + os.sep + stem(name))):
            return own | self._by_folder(folder)
        if FORMATS[self.format].per_image or is_image(name):
            return self._by_folder(folder)
        return _subsets(path, self.format) or {split_in(stem(name))} - {""} or self._by_folder(folder)

    def _splits_of_folder(self, folder: str) -> set[str]:
        for above in (folder, *Path(folder).parents) if self.listed else ():
            if listed := self.listed.get(shared_folder(str(above))):
                return listed
        parts = Path(relative(folder, self.root)).parts
        return set([split for part in parts if (split := folder_split(part))][-1:]) - self._named_by_lists


def _subsets(file: str, format: str) -> set[str]:
    """The export of a CVAT project holds all its splits in one file."""
    content = read_bytes(file, MAX_XML_BYTES) if format == "cvat" else b""
    names = set(re.findall(rb'\ssubset="([^"]*)"', content))
    subsets = {split_name(name.decode(errors="replace")) for name in names}
    named = subsets.difference(cvat.NO_SUBSET)
    # Beside a validation or test subset, the images that have none are the ones to train on.
    return named | {"train"} if named and named != subsets and named <= {"val", "test"} else named


def find_layout(path: str | Path) -> Layout:
    path = Path(os.path.abspath(path))
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist, or is a broken link. Check the path.")
    return (_of_folder(path) or _beside(path)) if path.is_dir() else _of_file(path)


def format_of(file: str) -> str | None:
    formats = {name: each for name, each in FORMATS.items() if file.lower().endswith(each.suffix)}
    head = read_head(file)
    return next((name for name, each in (formats or FORMATS).items() if each.sniff(head)), None)


def _refuse_if_broken(file: str) -> None:
    """A file of no known format may be an annotation file that was cut short."""
    if file.lower().endswith(".xml"):
        read_xml(file)
    elif file.lower().endswith(".json"):
        read_json(file, msgspec.Raw, "a data set")
    elif file.lower().endswith(".csv"):
        read_text(file)


def _of_file(path: Path) -> Layout:
    if path.suffix.lower() in yolo.CONFIG_SUFFIXES:
        if (config := yolo.read_config(path)) is None:
            raise InputError(f"{path} has no `names` of classes, so it is no YOLO data set. Add them.")
        if layout := _of_yolo(path.parent, [], config) or _of_yolo(path.parent, [*walk(path.parent)], config):
            return layout
        raise NoAnnotations(f"{path} leads to no label files. Correct its `train` and `val`.")
    if (format := format_of(str(path))) is None:
        refuse_by_name(str(path))
        _refuse_if_broken(str(path))
        raise NoAnnotations(f"{path} is not a data set. {ADVICE}")
    beside = [str(path.parent / name) for name in list_folder(str(path.parent))[0] if name != path.name]
    others = [file for file in beside if file.lower().endswith((*SUFFIXES, FORMATS[format].suffix))]
    return Layout(path.parent, format, [str(path)], others=others)


def _of_folder(root: Path) -> Layout | None:
    if all((root / name).exists() for name in ("labeled.json", "hidden.json", "unlabeled.txt")):
        return _of_file(root / "labeled.json")  # what `split` withheld stays withheld
    everything = list(walk(root))
    found: dict[str, list[str]] = {}
    for file in everything:
        if file.lower().endswith(SUFFIXES):
            found.setdefault(format_of(file) or "", []).append(file)
    unknown = found.pop("", [])
    if labels := label_files(everything):
        found["yolo"] = labels
    originals = {name: each if FORMATS[name].per_image else _originals(each) for name, each in found.items()}
    usable = originals if any(originals.values()) else found
    format = next((name for name in FORMATS if usable.get(name)), None)
    for file in unknown:
        if file.lower().endswith(FORMATS[format].suffix if format else (".json", ".xml")):
            _refuse_if_broken(file)

    if format in ("yolo", None) and (config := yolo.find_config(root, root, plain=False)):
        layout = _of_yolo(root, everything, config, labels)
    elif format:
        layout = Layout(root, format, usable[format], everything, _image_sets(everything))
    else:
        return None
    for name, files in found.items():
        if layout and not name == format == "yolo" and (passed := sorted(set(files) - set(layout.files))):
            message = f"{len(passed)} {name} file(s) were passed over. To read them, give their own path."
            layout.problems.append(Problem(passed[0], message))
    return layout


def _originals(files: list[str]) -> list[str]:
    """Without COCO's captions and keypoints, and without predictions and splits saved among the labels."""
    derived = re.compile(
        f'drawn_by_model|"model_version":"fewbox"|{",".join(PREDICTION_COLUMNS)}|{coco.SPLIT_MARK}'.encode()
    )
    files = [file for file in files if not derived.search(read_head(file))]
    extras = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
    return [file for file in files if not stem(file).startswith(extras)] or files


def _of_yolo(root: Path, files: list[str], config: yolo.Config, labels: Sequence[str] = ()) -> Layout | None:
    """`files` are those found so far, `labels` the label files among them. The config may lead to more."""
    listed, folders, problems = listed_splits(config) if config.file.parent == root else ({}, set(), [])
    farther = [
        each for each in sorted(folders) if each.is_dir() and not (files and each.is_relative_to(root))
    ]
    if farther or not labels:
        files = list(dict.fromkeys([*files, *(file for folder in farther for file in walk(folder))]))
        labels = label_files(files)
    return Layout(root, "yolo", list(labels), files, listed, [], problems, config) if labels else None


def _image_sets(files: list[str]) -> dict[str, set[str]]:
    """VOC's splits: ImageSets/Main/train.txt and the like. The lists per class are not splits."""
    listed: dict[str, set[str]] = {}
    for file in (Path(each) for each in files if "ImageSets" in each and each.endswith(".txt")):
        sets = file.parent.parent if file.parent.name == "Main" else file.parent
        if sets.name == "ImageSets" and "_" not in file.stem:
            folder = shared_folder(str(sets.parent))
            for line in read_lines(file):
                name = line.rpartition(".")[0] if is_image(line) else line
                listed.setdefault(os.path.join(folder, name), set()).add(split_name(file.stem))
    return listed


def _beside(folder: Path) -> Layout:
    """The annotations of a folder that holds only images: val.json for val, labels/val for images/val."""
    places = [folder.parent / f"{folder.name}{suffix}" for suffix in (".json", ".xml")]
    if (table := folder.parent / f"{folder.name}.csv").is_file() and format_of(str(table)):  # not of tags
        places.append(table)
    for above in (folder, folder.parent):
        if IMAGE_FOLDER.fullmatch(above.name):
            labels = filter(LABEL_FOLDER.fullmatch, list_folder(str(above.parent))[1])
            places += [above.parent / name / folder.relative_to(above) for name in labels]
    for above in folder.parents[:2]:
        places += [above / "annotations" / f"{start}{folder.name}.json" for start in ("instances_", "")]
    for place in filter(os.path.exists, places):
        if layout := _of_folder(place) if place.is_dir() else _of_file(place):
            layout.contents = list(walk(folder))
            return layout
    files = list(walk(folder))
    for file in files:
        refuse_by_name(file)
    if file_of_labels := find_label_file(files):
        raise NoAnnotations(
            f"{file_of_labels} seems to hold labels, but no boxes that can be read. "
            f"If it is a table of tags, give its own path. {ADVICE}"
        )
    raise NoAnnotations(f"{folder} holds no annotations. {ADVICE}")
