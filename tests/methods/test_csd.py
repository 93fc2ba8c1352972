import math
from types import SimpleNamespace

import pytest
import torch

from fewbox.config.parsing import to_settings
from fewbox.core.batches import Images
from fewbox.methods.csd import box_consistency, class_consistency, compare_with_mirror, ramp
from fewbox.models import create_detector


def test_the_weight_rises_stays_and_falls():
    weights = [ramp(step / 120) for step in (0, 16, 32, 100, 110, 120)]
    assert [math.log(weight) for weight in weights] == pytest.approx([-5, -1.25, 0, 0, -3.125, -12.5])


def test_class_consistency_is_the_mean_divergence_towards_fixed_targets():
    logits = torch.tensor([0.5, 0.5]).log().requires_grad_()
    loss = class_consistency(logits.log_softmax(0), torch.tensor([0.8, 0.2]).log())
    assert loss.item() == pytest.approx((0.3 * math.log(1.6) - 0.3 * math.log(0.4)) / 2)
    assert torch.autograd.grad(loss, logits)[0].tolist() == pytest.approx([-0.15, 0.15])


def test_box_consistency_is_the_mean_square_of_ssds_deltas():
    box, shifted_and_taller = torch.tensor([0.0, 0, 10, 10]), torch.tensor([1.0, -5, 11, 15])
    assert box_consistency(box, shifted_and_taller).item() == pytest.approx((1 + (5 * math.log(2)) ** 2) / 4)


class BlockMeans(torch.nn.Module):
    """Features that mirror exactly as the image does."""

    def forward(self, features):
        return [torch.nn.functional.avg_pool2d(features, stride).repeat(1, 4, 1, 1) for stride in (8, 16, 32)]


@pytest.mark.parametrize("name", ["fcos", "faster-rcnn"])
def test_a_network_with_no_handedness_agrees_with_its_mirror_image(name):
    torch.manual_seed(0)
    values = {"detector": name, "backbone": "test_resnet", "network": {"weights": "random", "width": 12}}
    detector = create_detector(to_settings(values, "test"), ["a", "b"], None)
    detector.backbone, detector.pyramid = torch.nn.Identity(), BlockMeans()
    images, step = (
        Images(torch.randn(2, 3, 64, 96), torch.tensor([[96.0, 64]] * 2)),
        SimpleNamespace(student=detector),
    )
    with torch.no_grad():
        for key, parameter in detector.named_parameters():
            if "class_output" in key:
                parameter.normal_()
            if "box_output" in key:
                parameter.zero_()
        handed, _, _ = compare_with_mirror(step, images, detector(images), True)
        for key, parameter in detector.named_parameters():
            if parameter.ndim == 4 or key.endswith("first.weight"):
                kernel = parameter if parameter.ndim == 4 else parameter.view(-1, 7, 7, 12).mT
                kernel.copy_((kernel + kernel.flip(-1)) / 2)
        classes, boxes, pairs = compare_with_mirror(step, images, detector(images), True)
        assert compare_with_mirror(step, images, detector(images), False).tolist() == [0, 0, 0]
    assert pairs > 10 and abs(classes) < 1e-3 * handed and boxes < 1e-3
