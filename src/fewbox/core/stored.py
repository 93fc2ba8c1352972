"""Settings and tensors as they are stored. Each stored format carries a version, and nothing is unpickled."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from safetensors import SafetensorError, safe_open

from fewbox.core.errors import InputError
from fewbox.core.outputs import whole_file

if TYPE_CHECKING:
    from torch import Tensor

FORMATS = {"model": 2, "checkpoint": 2, "step": 2, "config": 2, "metrics": 1, "images": 2, "tree": 1}


def model_file(path: Path) -> Path:
    """MODEL is a model file or a run folder."""
    return path / "model.safetensors" if path.is_dir() else path


def check_format(version: object, kind: str, path: Path) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMATS[kind]:
        raise InputError(
            f"{path} has the {kind} format {version!r}, but this fewbox reads format {FORMATS[kind]}. "
            "Upgrade fewbox to open it."
        )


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
    return upgraded(facts) if kind == "model" else facts


def upgraded(facts: dict[str, Any]) -> dict[str, Any]:
    """A model's facts as they are stored now."""
    if facts["format"] == 1:  # it took black to be 0
        facts["value_range"] = (white := facts.get("white_level")) and (0, white)
    return facts


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    from safetensors.torch import load_file

    # Copies, as Windows will not replace a mapped file. Format 1 has another name for the RoI head.
    return {name.replace("second_look.", "roi_head."): each.clone() for name, each in load_file(path).items()}
