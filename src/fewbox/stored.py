"""Settings and tensors as they are stored. Each stored format carries a version, and nothing is unpickled."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from safetensors import SafetensorError, safe_open

from fewbox.errors import InputError
from fewbox.outputs import whole_file
from fewbox.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

FORMATS = {"model": 1, "checkpoint": 1, "config": 1, "metrics": 1, "images": 1, "tree": 1}


def model_file(path: Path) -> Path:
    """MODEL is a model file or a run folder."""
    return path / "model.safetensors" if path.is_dir() else path


def check_format(version: object, kind: str, path: Path) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMATS[kind]:
        raise InputError(
            f"{path} has the {kind} format {version!r}, but this fewbox reads format {FORMATS[kind]}. "
            "Upgrade fewbox to open it."
        )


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


def write_tensors(path: Path, kind: str, tensors: Mapping[str, "Tensor"], facts: Mapping[str, Any]) -> None:
    """A safetensors file, with the facts as JSON in its header."""
    from safetensors.torch import save_file

    header = {f"fewbox.{kind}": msgspec.json.encode({"format": FORMATS[kind], **facts}).decode()}
    with whole_file(path) as scratch:
        scratch.touch()
        usual = scratch.stat().st_mode
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, scratch, header)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        with suppress(OSError):  # some drives have no modes
            scratch.chmod(usual)  # safetensors makes a file that only the owner may read


def read_facts(path: Path, kind: str) -> dict[str, Any]:
    """The header alone, which needs no torch."""
    if not path.is_file():
        raise InputError(f"There is no {kind} at {path}. Check the path.")
    try:
        with safe_open(path, "numpy") as file:
            facts = msgspec.json.decode((file.metadata() or {})[f"fewbox.{kind}"], type=dict)
    except (SafetensorError, OSError, KeyError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(
            f"{path} is not a fewbox {kind}, or is damaged. `fewbox train` makes one."
        ) from error
    check_format(facts.get("format"), kind, path)
    return facts


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    from safetensors.torch import load_file

    return load_file(path)
