"""Train an object detector from a few boxes and many images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbox.api.data import split as split
    from fewbox.api.scoring import evaluate as evaluate
    from fewbox.api.training import Run as Run
    from fewbox.api.training import train as train
    from fewbox.boxes import Detections as Detections
    from fewbox.errors import InputError as InputError

# Each name is imported on first use, so that work which needs no torch starts at once.
_MODULES = {
    "Detections": "boxes",
    "InputError": "errors",
    "Run": "api.training",
    "evaluate": "api.scoring",
    "anchors": "api.yolo",
    "check": "api.data",
    "convert": "api.data",
    "export": "api.inference",
    "import_darknet": "api.yolo",
    "load": "api.inference",
    "predict": "api.inference",
    "split": "api.data",
    "suggest": "api.inference",
    "tree": "api.tree",
    "train": "api.training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fewbox' has no attribute {name!r}")
    return getattr(import_module(f"fewbox.{_MODULES[name]}"), name)
