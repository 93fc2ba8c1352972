"""The annotation formats, one file each, reader beside writer."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fewbox.datasets.dataset import Dataset
from fewbox.datasets.formats import coco, csv, cvat, label_studio, labelme, voc, yolo
from fewbox.datasets.formats.listing import Listing


@dataclass(frozen=True)
class Format:
    suffix: str
    sniff: Callable[[bytes], object]  # true for the start of such a file
    read: Callable[[Sequence[str]], Listing]
    write_file: Callable[[Dataset, Sequence[str]], bytes] | None = None
    # Yields each file's name in the folder, with its content or with the path that it links to.
    write_folder: Callable[[Dataset, Sequence[str], Path], Iterator[tuple[str, bytes | Path]]] | None = None
    holds: tuple[str, ...] = ()  # see fewbox.datasets.write

    @property
    def per_image(self) -> bool:
        return self.write_folder is not None


def _mark(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern, re.DOTALL).search


# A folder that holds several is read as the first of them.
FORMATS = {
    "voc": Format(
        ".xml", _mark(rb"<annotation[\s>/]"), voc.read, write_folder=voc.write, holds=("difficult",)
    ),
    "labelme": Format(
        ".json",
        _mark(rb'\A\s*\{.*"(shapes|imagePath|imageData)"\s*:'),
        labelme.read,
        write_folder=labelme.write,
        holds=("crowd", "difficult"),
    ),
    "yolo": Format(
        ".txt",
        _mark(rb"\A\s*\d+(\.0+)?([ \t,;]+[-+.\deE]+){4}"),
        yolo.read,
        write_folder=yolo.write,
        holds=("classes", "unlabeled"),
    ),
    "coco": Format(
        ".json",
        _mark(
            rb'\A\s*\{(?!.*"(from_name|was_cancelled|data)"\s*:.*"result"|.*"to_name")'
            rb'.*"(images|categories|annotations)"\s*:\s*\['
        ),
        coco.read,
        coco.write,
        holds=("classes", "crowd", "tracks"),
    ),
    "cvat": Format(
        ".xml",
        _mark(rb"<annotations[\s>/]"),
        cvat.read,
        cvat.write,
        holds=("classes", "crowd", "difficult", "tags"),
    ),
    "label-studio": Format(
        ".json",
        _mark(
            rb'\A\s*\[(?!.*"coordinates"\s*:\s*\{).*"(data|image|original_width)"\s*:'
            rb'|"(to_name|was_cancelled)"\s*:'
        ),
        label_studio.read,
        label_studio.write,
        holds=("unlabeled",),
    ),
    "csv": Format(".csv", csv.sniff, csv.read, csv.write, holds=("crowd", "difficult", "tracks")),
}
