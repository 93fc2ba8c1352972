"""Parsing the users' text files, within stated limits."""

import codecs
import os
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import msgspec
import yaml
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from fewbox.core.errors import InputError

MAX_JSON_BYTES = 1_500_000_000  # COCO's training file has 470 MB
MAX_XML_BYTES = 150_000_000
MAX_TEXT_BYTES = 500_000_000
MAX_YAML_BYTES = 1_000_000
MAX_DEPTH = 50
HEAD_BYTES = 1 << 16

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .mpo .png .bmp .tif .tiff .webp .gif .heic .heif .hif .avif .jp2 .j2k "
    ".pbm .pgm .ppm .pnm".split()
)
# Camera raw files, and the types of medicine, microscopy, astronomy and graphics.
UNREAD_IMAGE_SUFFIXES = tuple(
    ".dng .raw .cr2 .cr3 .nef .arw .raf .orf .rw2 .pef .dcm .dicom .nii .nii.gz .svs .ndpi .czi .nd2 .lif "
    ".fits .jxl .exr .hdr .psd .tga .pcx .svg".split()
)
UNREAD_IMAGE = "of a type that is not read. Convert such files to PNG, TIFF or JPEG."


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_unread_image(name: str) -> bool:
    return name.lower().endswith(UNREAD_IMAGE_SUFFIXES)


def stem(path: str) -> str:
    """The file's name without its last suffix; many times faster than pathlib's."""
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] or name


def read_bytes(path: str | Path, limit: int, *, head: bool = False) -> bytes:
    """The file's content, refused if over `limit` bytes. With `head`, just that many."""
    try:
        size = os.stat(path).st_size
        if size > limit and not head:
            raise InputError(f"{path} is over the limit of {limit // 10**6} MB. Split it into smaller files.")
        if not size:  # also a pipe or a device, which might never end
            return b""
        with open(path, "rb", buffering=0) as file:
            return file.read(min(size, limit)).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_head(path: str | Path) -> bytes:
    """The start of a file, which is enough to tell its format."""
    return read_bytes(path, HEAD_BYTES, head=True)


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_lines(path: str | Path) -> list[str]:
    """The lines that hold something, without their outer spaces."""
    return [stripped for line in read_text(path).splitlines() if (stripped := line.strip())]


def read_json(path: str | Path, shape: Any, what: str) -> Any:
    """The file decoded as the type `shape`. Numbers may be written as strings."""
    try:
        return msgspec.json.decode(read_bytes(path, MAX_JSON_BYTES), type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {what}: {error}. Correct it or export it again.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Export it again, whole, as UTF-8 and without NaN."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be {what}. Export it again.") from error


class _ShallowTree(TreeBuilder):
    depth = 0

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ParseError(f"it is nested over {MAX_DEPTH} levels deep")
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag)


def read_xml(path: str | Path) -> Element:
    parser = DefusedXMLParser(target=_ShallowTree())
    try:
        parser.feed(read_bytes(path, MAX_XML_BYTES).lstrip())
        return parser.close()
    except DefusedXmlException as error:
        raise InputError(f"{path} declares XML entities, which are not read. Remove its DOCTYPE.") from error
    except (ParseError, ValueError, LookupError) as error:  # the last two: an encoding that expat lacks
        raise InputError(f"{path} is not valid XML: {error}. Export it again, whole and as UTF-8.") from error


def read_yaml(path: str | Path, loader: Any = yaml.BaseLoader) -> Any:
    """By default with every value as typed: `no` and `1` stay strings."""
    text, depth, scalars = read_text(path, MAX_YAML_BYTES), 0, set()
    try:
        for event in yaml.parse(text, loader):  # stops at once where loading would take minutes
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise yaml.YAMLError(f"it is nested over {MAX_DEPTH} levels deep")
            if isinstance(event, yaml.ScalarEvent):
                scalars.add(event.anchor)
            elif isinstance(event, yaml.AliasEvent) and event.anchor not in scalars:
                raise yaml.YAMLError(f"the alias *{event.anchor} must be written out")
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:  # the second: a date such as 2024-13-01
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path} cannot be read as YAML: {cause}. Correct it.") from error
