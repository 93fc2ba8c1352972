"""Training drops a step whose loss is not finite, so a detector must get as far as that loss."""

import pytest
import torch

from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.models import create_detector

DETECTORS = {
    "fcos": {},
    "fcos with an RoI head": {"fcos": {"assignment": "quality", "regions": 20, "bin_weight": 0.1}},
    "faster-rcnn": {"detector": "faster-rcnn"},
    "yolov2": {"detector": "yolov2", "yolov2": {"objectness": "cross-entropy"}},
    "classifier": {"detector": "classifier"},
}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", ["pixels", "output layers"])
@pytest.mark.parametrize("name", DETECTORS)
def test_outputs_that_are_not_finite_give_such_a_loss_and_no_error(tiny, name, place, value):
    torch.manual_seed(0)
    detector = create_detector(to_settings(tiny | DETECTORS[name], "test"), ["a", "b"], None)
    images = Images(torch.rand(2, 3, 64, 64), torch.full((2, 2), 64.0))
    if place == "pixels":
        images.pixels[1] = value
    else:
        for key, parameter in detector.named_parameters():
            if key.endswith("output.bias"):
                parameter.data.fill_(value)
    boxes = BoxBatch.of(torch.tensor([8.0, 8, 40, 48]).expand(2, 1, 4), torch.tensor([[0], [1]]))
    losses = detector.losses(detector.match(detector(images), Targets(boxes, torch.ones(2, 2).bool())))
    total = sum(loss.total for loss in losses.values())
    total.backward()
    assert not total.isfinite()
    with torch.no_grad():
        assert len(detector.detect(images).boxes) == 2
