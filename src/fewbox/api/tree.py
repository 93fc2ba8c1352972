"""The command `tree`. It imports no torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fewbox.api import PathLike
from fewbox.classes import wordnet
from fewbox.classes.tree import Tree
from fewbox.classes.tree_files import darknet_files, outline, read_names
from fewbox.core.errors import InputError
from fewbox.core.outputs import Output
from fewbox.datasets.files import is_image
from fewbox.datasets.folders import list_folder
from fewbox.datasets.layout import format_of
from fewbox.datasets.names import merge_names
from fewbox.datasets.read import read_dataset
from fewbox.datasets.tags import read_tags
from fewbox.datasets.write import NOT_UNICODE, RENAME

NO_SENSE = "none"
PIN = re.compile(rf"(.+)=(n\d+|{NO_SENSE})")
LIST_SUFFIXES = (".names", ".labels", ".txt")


@dataclass(frozen=True)
class WordTree:
    tree: Tree
    senses: dict[str, str | None]  # each class's WordNet id, or None
    path: Path
    all_senses: bool = False

    def __str__(self) -> str:
        width, lines = max(map(len, self.senses)), []
        for name, id_ in self.senses.items():
            lines.append(
                f"{name:{width}}  {described(id_) if id_ else 'has no WordNet sense: under the root'}"
            )
            if self.all_senses:
                lines += [
                    f"{'or':>{width}}  {described(each)}" for each in wordnet.senses(name) if each != id_
                ]
        lines.append(f"Wrote {self.path}: {len(self.senses)} classes in {len(self.tree.names)} nodes.")
        lines.append("NAME=ID pins another sense, and --all-senses lists them.")
        return "\n".join(lines)


def described(id_: str) -> str:
    concept = wordnet.concept(id_)
    return f"{id_}  {concept.word}: {concept.definition}"


def tree(
    names: list[str],
    /,
    *,
    out: PathLike,
    darknet: PathLike | None = None,
    all_senses: bool = False,
    overwrite: bool = False,
) -> WordTree:
    """Arrange class names in a tree, by WordNet.

    Args:
        names: Class names, synset ids, data sets, class folders or .names files. NAME=ID pins a sense, and
            NAME=none puts a name under the root.
        out: The tree file to write.
        darknet: Also write darknet's files, as this path with .tree, .names and .map added.
        all_senses: Also list the senses that were not chosen.
        overwrite: Replace earlier outputs that nobody has changed.
    """
    arguments = [os.fspath(name) for name in ([names] if isinstance(names, PathLike) else names)]
    senses = choose_senses(arguments)
    if odd := next(filter(NOT_UNICODE.search, senses), None):
        raise InputError(f"The class {odd} {RENAME}")
    built = wordnet.word_tree(senses)
    files = {Path(out): outline(built)}
    for suffix, text in darknet_files(built, list(senses)).items() if darknet else ():
        if files.setdefault(Path(f"{darknet}{suffix}"), text) != text:
            raise InputError(f"--darknet {darknet} would write over --out {out}. Choose another path.")
    outputs = {Output(path, "a tree", overwrite): text for path, text in files.items()}
    for output in outputs:
        output.check(arguments)
    for output, text in outputs.items():
        with output.writing() as scratch:
            scratch.write_bytes(text.encode())
    return WordTree(built, senses, Path(out), all_senses)


def choose_senses(arguments: list[str]) -> dict[str, str | None]:
    arguments = [argument for argument in arguments if argument.strip()]
    pins = {found[1]: found[2] for argument in arguments if (found := PIN.fullmatch(argument))}
    for name, pin in pins.items():
        if pin != NO_SENSE and pin not in wordnet.rows():
            raise InputError(f"{name}={pin}: WordNet 3.0 has no such noun. --all-senses lists the ids.")
    rest = [argument for argument in arguments if not PIN.fullmatch(argument)]
    # Among other names, `train` is a class even if a folder is called that.
    words = [argument for argument in rest if not is_path(argument)]
    words = [] if all(map(holds_data, words)) else words
    lists = [words, *(class_names(Path(argument)) for argument in rest if argument not in words)]
    classes, places = merge_names([*(name for names in lists for name in names), *pins], lists)
    if not classes:
        raise InputError("There are no names to arrange. Give class names, or a data set.")
    senses = {name: next(iter(wordnet.senses(name)), None) for name in classes}
    for place, pin in zip(places[len(places) - len(pins) :], pins.values(), strict=True):
        senses[classes[place]] = None if pin == NO_SENSE else pin
    return senses


def is_path(argument: str) -> bool:
    """`tv/monitor` is a name."""
    if argument.lower().endswith((*LIST_SUFFIXES, ".csv", ".json", ".xml", ".yaml", ".yml", os.sep)):
        return True
    return os.sep in argument and os.path.isdir(argument.partition(os.sep)[0] or os.sep)


def holds_data(word: str) -> bool:
    """Whether it names a folder with more in it than the images of one class."""
    files, folders = list_folder(word) if os.path.isdir(word) else ([], [])
    return bool(folders) or not all(map(is_image, files))


def class_names(path: Path) -> Sequence[str]:
    if path.suffix.lower() in LIST_SUFFIXES:
        return read_names(path)
    if path.suffix.lower() == ".csv" and not format_of(str(path)):
        return read_tags(path).classes
    return read_dataset(path, need_images=False).classes
