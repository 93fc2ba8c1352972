"""The annotation formats, one file each, reader beside writer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fewbox.data.formats import coco, voc
from fewbox.data.formats.listing import Listing


@dataclass(frozen=True)
class Format:
    suffix: str
    mark: re.Pattern[bytes]  # what the start of such a file shows
    read: Callable[[Sequence[str], Path], Listing]
    per_image: bool


FORMATS = {
    "voc": Format(".xml", re.compile(rb"<annotation[\s>/]"), voc.read, True),
    "coco": Format(".json", re.compile(rb'"(images|categories|annotations)"\s*:\s*\['), coco.read, False),
}
