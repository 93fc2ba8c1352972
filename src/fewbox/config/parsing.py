"""From nested values to checked settings."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import msgspec

from fewbox.config import Settings
from fewbox.core.errors import InputError

Entry = TypeVar("Entry")


def look_up(table: Mapping[str, Entry], name: str, kind: str) -> Entry:
    if name not in table:
        raise InputError(f"There is no {kind} named {name!r}. Choose from: {', '.join(table)}.")
    return table[name]


def to_settings(values: Mapping[str, Any], origin: object) -> Settings:
    """Check nested values, with the defaults for those missing. `origin` names them in messages."""
    refuse_unknown(values, Settings, origin)
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {str(error).replace('`$.', '`')}.") from error


def refuse_unknown(values: Mapping[str, Any], group: Any, origin: object, prefix: str = "") -> None:
    known = {field.name: field.type for field in fields(group)}
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            fix = f"Did you mean {prefix}{close[0]}?" if close else "`fewbox train --help-all` lists them."
            raise InputError(f"{origin}: there is no setting {prefix}{name}. {fix}")
        if is_dataclass(known[name]) and isinstance(value, Mapping):
            refuse_unknown(value, known[name], origin, f"{name}.")
