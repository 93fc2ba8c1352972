from pathlib import Path

import pytest
import torch
from predictors.colours import BLUE, GREEN, RED, scene, use_colours

from fewbox.config.parsing import to_settings
from fewbox.core.hardware import Hardware
from fewbox.models import create_detector
from fewbox.predictors.model import Model


@pytest.fixture
def colours(tmp_path, monkeypatch):
    """The file of a `Colours` model of 96 px, trained on images of 192 px. Tests run in its folder."""
    monkeypatch.chdir(tmp_path)
    use_colours(monkeypatch).save(tmp_path / "colours")
    return "colours"


@pytest.fixture
def photos(colours):
    """Two images of one name, and one with nothing in it."""
    for name, boxes in {"a/1": {"red": RED, "blue": BLUE}, "b/1": {"green": GREEN}, "b/2": {}}.items():
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        scene((96, 64), **boxes).save(f"photos/{name}.png")
    return Path("photos")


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
