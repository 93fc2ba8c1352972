import pytest
import torch
from predictors.colours import CLASSES, THRESHOLD, Colours

from fewbox.config import Settings
from fewbox.config.parsing import to_settings
from fewbox.core.hardware import Hardware
from fewbox.models import DETECTORS, create_detector
from fewbox.predictors.model import Model


@pytest.fixture
def colours(tmp_path, monkeypatch):
    """The file of a `Colours` model of 96 px, trained on images of 192 px. Tests run in its folder."""
    monkeypatch.setitem(DETECTORS, "fcos", Colours)
    monkeypatch.setattr("fewbox.models.create_backbone", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    settings = Settings(image_size=96)
    detector = create_detector(settings, CLASSES, None)
    Model(detector, settings, Hardware.choose("cpu"), THRESHOLD, source_size=192).save(tmp_path / "colours")
    return "colours"


@pytest.fixture
def untrained(tmp_path, tiny):
    """Makes the file of a real detector, with weights that spread its scores and boxes."""

    def make(classes=("bolt", "nut", "washer"), tree=None, **changes):
        torch.manual_seed(0)
        settings = to_settings(tiny | changes, "the test")
        detector = create_detector(settings, classes, tree)
        for name, weight in detector.named_parameters():
            if name.startswith("backbone"):
                continue
            if weight.ndim > 1:
                torch.nn.init.kaiming_normal_(weight, a=2)
            elif name.endswith("bias") and "box_output" not in name:  # which keeps boxes small
                torch.nn.init.normal_(weight, std=0.2)
        Model(detector, settings, Hardware.choose("cpu")).save(tmp_path / "untrained")
        return tmp_path / "untrained"

    return make
