"""The annotation formats, one file each, reader beside writer."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fewbox.data.dataset import Dataset
from fewbox.data.formats import coco, cvat, label_studio, labelme, voc, yolo
from fewbox.data.formats.listing import Listing


@dataclass(frozen=True)
class Format:
    suffix: str
    mark: bytes  # a pattern that the start of such a file shows
    read: Callable[[Sequence[str], Path], Listing]
    write_file: Callable[[Dataset, Sequence[str]], bytes] | None = None
    # Yields each file's name in the folder, with its content or with the path that it links to.
    write_folder: Callable[[Dataset, Sequence[str], Path], Iterator[tuple[str, bytes | Path]]] | None = None
    holds: tuple[str, ...] = ()  # see fewbox.data.write

    @property
    def per_image(self) -> bool:
        return self.write_folder is not None

    def shows_in(self, head: bytes) -> bool:
        return re.search(self.mark, head, re.DOTALL) is not None


# A folder that holds several is read as the first of them.
FORMATS = {
    "voc": Format(".xml", rb"<annotation[\s>/]", voc.read, write_folder=voc.write, holds=("difficult",)),
    "labelme": Format(
        ".json",
        rb'\A\s*\{.*"(shapes|imagePath|imageData)"\s*:',
        labelme.read,
        write_folder=labelme.write,
        holds=("crowd", "difficult"),
    ),
    "yolo": Format(
        ".txt",
        rb"\A\s*\d+(\.0+)?([ \t,;]+[-+.\deE]+){4}",
        yolo.read,
        write_folder=yolo.write,
        holds=("classes", "unlabeled"),
    ),
    "coco": Format(
        ".json",
        rb'\A\s*\{(?!.*"(from_name|was_cancelled|data)"\s*:.*"result"|.*"to_name")'
        rb'.*"(images|categories|annotations)"\s*:\s*\[',
        coco.read,
        coco.write,
        holds=("classes", "crowd"),
    ),
    "cvat": Format(
        ".xml", rb"<annotations[\s>/]", cvat.read, cvat.write, holds=("classes", "crowd", "difficult", "tags")
    ),
    "label-studio": Format(
        ".json",
        rb'\A\s*\[.*"(data|image|original_width)"\s*:|"(to_name|was_cancelled)"\s*:',
        label_studio.read,
        label_studio.write,
        holds=("unlabeled",),
    ),
}
