"""What the formats share that write their numbers as text: the two of XML, and CSV."""

import math
import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fewbox.core.errors import InputError

NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def number(text: str | None, what: str, file: str) -> float:
    """A finite number. `what` says where in the file it stands."""
    try:
        if math.isfinite(value := float(text or "")):
            return value
    except ValueError:
        pass
    found = f"is {text.strip()[:40]!r}" if text and text.strip() else "is missing"
    raise InputError(f"{file}: {what} {found}. It must be a number, such as 12.5.")


def is_set(text: str | None) -> bool:
    return (text or "").strip().lower() in ("1", "1.0", "true", "yes")


def decimal(value: float) -> str:
    """Whole pixels have no point, which older readers of VOC and RetinaNet's cannot take. NaN is empty."""
    return "" if math.isnan(value) else f"{value:.6f}".rstrip("0").rstrip(".")


def add(parent: Element, /, **children: object) -> Element:
    for tag, text in children.items():
        SubElement(parent, tag).text = str(text)
    return parent


def to_bytes(root: Element) -> bytes:
    indent(root)
    return NOT_IN_XML.sub("\ufffd", tostring(root, "unicode")).encode()
