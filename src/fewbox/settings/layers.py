"""A layer is some settings as nested dicts: a preset, a config file, or the flags."""

from typing import Any

Layer = dict[str, Any]


def merge(*layers: Layer) -> Layer:
    """Later layers win, setting by setting."""
    merged: Layer = {}
    for layer in layers:
        for name, value in layer.items():
            both_groups = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merge(merged[name], value) if both_groups else value
    return merged
