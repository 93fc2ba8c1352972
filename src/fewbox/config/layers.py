"""A layer is some settings as nested dicts: a preset, a config file, or the flags.

A flag beats a config file, which beats a preset, which beats the model of --init and fewbox's own choices.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fewbox.config import Settings
from fewbox.config.parsing import to_settings

Layer = dict[str, Any]


def merge(*layers: Layer) -> Layer:
    """Later layers win, setting by setting."""
    merged: Layer = {}
    for layer in layers:
        for name, value in layer.items():
            both_groups = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merge(merged[name], value) if both_groups else value
    return merged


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


def flattened(layer: Layer) -> Iterator[tuple[str, Any]]:
    """Each setting by its whole name, such as `optimizer.lr`, with its value."""
    for name, value in layer.items():
        yield from (
            ((f"{name}.{k}", v) for k, v in value.items()) if isinstance(value, dict) else [(name, value)]
        )


@dataclass(frozen=True)
class Request:
    """What the user fixed. All else is left to choose."""

    given: Layer

    @cached_property
    def settings(self) -> Settings:
        """With nothing chosen."""
        return self.over()

    def over(self, *choices: Layer) -> Settings:
        return to_settings(stack(*choices, self.given), "Settings")

    def fixes(self, *names: str) -> bool:
        return set(names) <= dict(flattened(self.given)).keys()
