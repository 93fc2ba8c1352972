"""The weights that a run starts from."""

import logging
from pathlib import Path

from fewbox.config import Settings
from fewbox.core.errors import InputError
from fewbox.core.hardware import Hardware
from fewbox.datasets.training_data import TrainingData
from fewbox.models import create_detector
from fewbox.models.base import Detector
from fewbox.predictors.model import Model

log = logging.getLogger(__name__)


def first_detector(settings: Settings, data: TrainingData, hardware: Hardware) -> Detector:
    hardware.seed(settings.seed)
    detector = create_detector(settings, data.classes, data.tree)
    if settings.init:
        carry_over(Model.load(Path(settings.init), Hardware.choose("cpu")).detector, detector)
    return detector


def carry_over(old: Detector, new: Detector) -> None:
    """Copy the weights that fit. Rows that belong to a class follow its name; new classes start fresh."""
    source, weights = old.state_dict(), new.state_dict()
    old_rows, new_rows = old.class_rows(), new.class_rows()
    fresh = []
    for name, tensor in weights.items():
        if name in new_rows and name in old_rows and source[name].shape[1:] == tensor.shape[1:]:
            places = {key: row for row, key in enumerate(old_rows[name])}
            known = [(row, places[key]) for row, key in enumerate(new_rows[name]) if key in places]
            tensor[[row for row, _ in known]] = source[name][[place for _, place in known]]
        elif name in source and source[name].shape == tensor.shape:
            tensor.copy_(source[name])
        else:
            fresh.append(name)
    if any(name.startswith("backbone.") for name in fresh):
        raise InputError(
            "The model of --init has another backbone. Leave out --backbone and --preset, or --init."
        )
    if added := [name for name in new.classes.names if name not in old.classes.names]:
        log.info("Classes that the first model did not have: %s", ", ".join(added))
