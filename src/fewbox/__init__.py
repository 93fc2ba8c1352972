"""Train an object detector from a few boxes and many images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbox.api.data import check as check
    from fewbox.api.data import convert as convert
    from fewbox.api.data import split as split
    from fewbox.api.demo import demo as demo
    from fewbox.api.exporting import export as export
    from fewbox.api.inference import load as load
    from fewbox.api.inference import suggest as suggest
    from fewbox.api.predicting import predict as predict
    from fewbox.api.scoring import evaluate as evaluate
    from fewbox.api.training import Run as Run
    from fewbox.api.training import pretrain as pretrain
    from fewbox.api.training import train as train
    from fewbox.api.tree import tree as tree
    from fewbox.api.yolo import anchors as anchors
    from fewbox.api.yolo import import_darknet as import_darknet
    from fewbox.core.boxes import Detections as Detections
    from fewbox.core.errors import InputError as InputError
    from fewbox.core.system_cpu import share_cores as share_cores
    from fewbox.core.system_memory import keep_freed_memory as keep_freed_memory
    from fewbox.predictors.base import Predictor as Predictor
    from fewbox.predictors.ensemble import TTA as TTA
    from fewbox.predictors.ensemble import Ensemble as Ensemble
    from fewbox.predictors.model import Model as Model
    from fewbox.predictors.tiles import Tiles as Tiles
    from fewbox.runs.record import Update as Update

# Each name is imported on first use, so that work which needs no torch starts at once.
_MODULES = {
    "Detections": "core.boxes",
    "Ensemble": "predictors.ensemble",
    "InputError": "core.errors",
    "Model": "predictors.model",
    "Predictor": "predictors.base",
    "Run": "api.training",
    "TTA": "predictors.ensemble",
    "Tiles": "predictors.tiles",
    "Update": "runs.record",
    "anchors": "api.yolo",
    "check": "api.data",
    "convert": "api.data",
    "demo": "api.demo",
    "evaluate": "api.scoring",
    "export": "api.exporting",
    "import_darknet": "api.yolo",
    "keep_freed_memory": "core.system_memory",
    "load": "api.inference",
    "predict": "api.predicting",
    "pretrain": "api.training",
    "share_cores": "core.system_cpu",
    "split": "api.data",
    "suggest": "api.inference",
    "train": "api.training",
    "tree": "api.tree",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fewbox' has no attribute {name!r}")
    return getattr(import_module(f"fewbox.{_MODULES[name]}"), name)
