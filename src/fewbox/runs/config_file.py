"""Config files, and the paths in settings. Needs no torch."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from fewbox.config.layers import Layer
from fewbox.config.parsing import to_settings
from fewbox.core.errors import InputError
from fewbox.core.outputs import write_text
from fewbox.core.stored import FORMATS, check_format
from fewbox.datasets.files import read_yaml
from fewbox.datasets.moved import followed

PATH_SETTINGS = {"labeled", "unlabeled", "tagged", "val", "init", "tree", "images"}
# Later settings that a run would otherwise choose for itself.
IMPLIED_BY_FORMAT_1: dict[str, Layer] = {
    "augment": {"crop": 0},
    "faster_rcnn": {"uncertainty_unit": 0.1},
    "strong_weak": {"compare": "proposal", "mix_labeled": True},
}


class WithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def checked(layer: Layer, origin: object, locate: Callable[[str], str] = os.path.abspath) -> Layer:
    """The same settings, with their proper types and with absolute paths."""

    def resolve(path: Any) -> Any:
        return locate(os.path.expanduser(path)) if isinstance(path, str | os.PathLike) else path

    layer = dict(layer)
    for name in layer.keys() & PATH_SETTINGS:
        if name in ("labeled", "unlabeled"):
            paths = layer[name] if isinstance(layer[name], list | tuple) else [layer[name]]
            layer[name] = [path if path == "none" else resolve(path) for path in paths if path is not None]
        else:
            layer[name] = resolve(layer[name])
    values = asdict(to_settings(layer, origin))
    return {
        name: {key: values[name][key] for key in part} if isinstance(part, dict) else values[name]
        for name, part in layer.items()
    }


def read_config(path: Path) -> tuple[Layer, bool]:
    """Its settings, and whether a run wrote it."""
    layer = read_yaml(path, yaml.SafeLoader)
    if not isinstance(layer, dict):
        raise InputError(f"{path} holds no settings. A config has lines such as `batch: 8`.")
    stored, home = "format" in layer, os.path.abspath(str(layer.pop("written_in", path.parent)))
    check_format(version := layer.pop("format", FORMATS["config"]), "config", path)
    for group, implied in IMPLIED_BY_FORMAT_1.items() if version == 1 else ():
        if isinstance(layer.get(group), dict):
            layer[group] = implied | layer[group]
    return checked(
        layer, path, lambda own: followed(os.path.abspath(path.parent / own), home, path.parent)
    ), stored


def write_config(path: Path, settings: Layer) -> None:
    values = {"format": FORMATS["config"], "written_in": os.path.abspath(path.parent)} | settings
    write_text(path, yaml.dump(values, Dumper=WithoutAliases, sort_keys=False, allow_unicode=True))
