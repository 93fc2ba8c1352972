"""What the user asked for. A flag beats a config file, which beats a preset, which beats fewbox's choices."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import yaml

from fewbox.data.files import read_yaml
from fewbox.errors import InputError
from fewbox.outputs import write_text
from fewbox.settings.layers import Layer, merge
from fewbox.stored import FORMATS, check_format, model_file, read_facts, to_settings
from fewbox.training.inputs import Origin
from fewbox.training.presets import PRESETS

PATH_SETTINGS = ("labeled", "unlabeled", "tagged", "val", "init", "tree", "images")
Entry = TypeVar("Entry")


def look_up(table: Mapping[str, Entry], name: str, kind: str) -> Entry:
    if name not in table:
        raise InputError(f"There is no {kind} named {name!r}. Choose from: {', '.join(table)}.")
    return table[name]


def parse_duration(text: str) -> float:
    """Seconds, from such as 90s, 15m or 1h30m."""
    if not re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text) or not re.search("[1-9]", text):
        raise InputError(f"--time {text}: give a number with its unit, such as 90s, 15m or 1h30m.")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(.)", text))


def requested(flags: Layer, config: Path | None, preset: str | None) -> Layer:
    """The settings that the user fixed, checked and with absolute paths."""
    from_preset = look_up(PRESETS, preset, "preset")() if preset else {}
    from_file = read_config(config) if config else {}
    given = stack(from_preset, from_file, tidy(flags, Path.cwd(), "Settings"))
    if not given.get("labeled"):
        raise InputError("There is nothing to train on. Give --labeled DATA.")
    return given


def inherited(init: str | None) -> tuple[Layer, Origin]:
    """The settings that the model to start from hands down, and what else a run needs to know of it."""
    if not init:
        return {}, Origin()
    path = model_file(Path(init))
    facts = read_facts(path, "model")
    settings = to_settings(facts["settings"], path)
    if settings.detector == "classifier":  # only its backbone is of use
        return {"backbone": settings.backbone, "network": {"weights": "random"}}, Origin(facts["trained_on"])
    return facts["settings"], Origin(facts["trained_on"], facts["tree"])


def stack(*layers: Layer) -> Layer:
    """Merge layers. A new budget replaces one of either kind, and a new batch keeps the others' ratios."""
    merged: Layer = {}
    for layer in layers:
        if layer.get("time") or layer.get("steps"):
            merged |= {"time": None, "steps": None}
        for other in ("unlabeled_batch", "tagged_batch"):
            if "batch" in layer and "batch" in merged and other in merged:
                merged[other] = max(1, round(merged[other] * layer["batch"] / merged["batch"]))
        merged = merge(merged, layer)
    return merged


def tidy(layer: Layer, folder: Path, origin: object) -> Layer:
    """Check a layer, and resolve its paths against a folder."""

    def resolve(path: Any) -> Any:
        return os.path.abspath(folder / Path(path).expanduser()) if isinstance(path, str | Path) else path

    layer = dict(layer)
    for name in layer.keys() & PATH_SETTINGS:
        if name in ("labeled", "unlabeled"):
            paths = layer[name] if isinstance(layer[name], list | tuple) else [layer[name]]
            layer[name] = [path if path == "none" else resolve(path) for path in paths if path is not None]
        else:
            layer[name] = resolve(layer[name])
    settings = to_settings(layer, origin)
    if settings.time and settings.steps:
        raise InputError(f"{origin}: give one budget, either time or steps.")
    if settings.time:
        parse_duration(settings.time)
    for name in ("scale", "zoom"):
        if sorted(bounds := getattr(settings.augment, name)) != list(bounds):
            raise InputError(f"{origin}: augment.{name} is a range; give the smaller number first.")
    return only(asdict(settings), layer)


def only(values: Layer, wanted: Layer) -> Layer:
    return {
        name: only(values[name], part) if isinstance(part, dict) else values[name]
        for name, part in wanted.items()
    }


def read_config(path: Path) -> Layer:
    layer = read_yaml(path, yaml.SafeLoader)
    if not isinstance(layer, dict):
        raise InputError(f"{path} holds no settings. A config has lines such as `batch: 8`.")
    check_format(layer.pop("format", FORMATS["config"]), "config", path)
    return tidy(layer, path.parent, path)


def write_config(path: Path, settings: Layer) -> None:
    values = {"format": FORMATS["config"]} | settings
    write_text(path, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
