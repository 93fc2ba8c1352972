"""Label files that are not read, to be refused by name and never taken for something else."""

import os
import re

from fewbox.core.errors import InputError
from fewbox.datasets.conventions import NOTES
from fewbox.datasets.files import is_image, read_head, stem

TEXT_SUFFIXES = (".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
# To their suffixes, and a pattern that the start of such a file shows.
UNREAD: dict[str, tuple[str | tuple[str, ...], bytes]] = {
    "CreateML's format": (".json", rb'\A\s*\[.*"coordinates"\s*:\s*\{'),
    "the format of VGG's Image Annotator": (".json", rb'"shape_attributes"|"_via_'),
    "Supervisely's format": (".json", rb'"classTitle"'),
    "Hugging Face's metadata.jsonl format": (".jsonl", rb'"file_name"'),
    "KITTI's format": (".txt", rb"\A\s*[A-Za-z]\S*( +[-+.\deE]+){14}"),
    "DOTA's format": (".txt", rb"(?m)^([-.\d]+ ){8}[A-Za-z]"),
    "the format of YOLO for Keras": (".txt", rb"\A[^\n]+ \d+(,\d+){4}\s"),
    "TFRecord format": ((".tfrecord", ".record"), rb""),
    "Parquet format": (".parquet", rb""),
    "a spreadsheet's own format": ((".xlsx", ".xls", ".ods"), rb""),
}
WAY_OUT = "Export the labels as COCO, or as CSV with the columns filename,xmin,ymin,xmax,ymax,class."


class NoAnnotations(InputError):
    """A folder or file that holds no boxes in any format that is read."""


def refuse_by_name(file: str) -> None:
    if file.lower().endswith(ARCHIVE_SUFFIXES):
        raise NoAnnotations(f"{file} is an archive. Unpack it, and give the folder.")
    for name, (suffixes, mark) in UNREAD.items():
        if file.lower().endswith(suffixes) and re.search(mark, read_head(file), re.DOTALL):
            raise NoAnnotations(f"{file} is in {name}, which is not read. {WAY_OUT}")


def find_label_file(files: list[str]) -> str | None:
    """The first text file that is named after one of the images among `files`, or names one."""
    names = {os.path.basename(file).rpartition(" ")[2] for file in files if is_image(file)}
    stems = {stem(file) for file in files if is_image(file)}
    for file in files:
        if file.lower().endswith(TEXT_SUFFIXES) and not NOTES.fullmatch(stem(file)):
            words = re.split(r"""[\s"',;|/\\<>]+""", read_head(file).decode(errors="replace"))
            if stem(file) in stems or not names.isdisjoint(words):
                return file
    return None
