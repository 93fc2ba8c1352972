import math
from types import SimpleNamespace

import pytest
import torch

from fewbox.classes.space import ClassSpace
from fewbox.config import Settings
from fewbox.config.common import AugmentSettings, PseudoSettings
from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.methods.self_training import student_inputs
from fewbox.methods.tags import tag_losses
from fewbox.models import create_detector

HERE, THERE, FAR = [0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]


def test_a_tag_trains_only_the_prediction_that_is_surest_of_it():
    objectness = torch.tensor([[0.9, 0.2, 0.01]], requires_grad=True)
    logits = torch.tensor([[[0.99, 0.01], [0.5, 0.5], [0.01, 0.99]]]).log().requires_grad_()

    class Student:
        classes = ClassSpace(["cat", "dog"])
        __call__ = classify = lambda self, _: (objectness, logits)

    views = {"tagged": SimpleNamespace(tags=torch.tensor([[False, True]]), weak=None)}
    losses = tag_losses(SimpleNamespace(student=Student(), views=views, settings=Settings(tag_weight=1)))
    assert losses["class/tag"].total.item() == pytest.approx(math.log(2))
    assert losses["class/tag_objectness"].total.item() == pytest.approx(0.5 * 5 * 0.1**2)
    sum(loss.total for loss in losses.values()).backward()
    assert (objectness.grad != 0).tolist() == (logits.grad != 0).any(-1).tolist() == [[False, True, False]]


def test_only_pseudo_labeled_images_are_masked_and_mixed():
    pixels = torch.tensor([0.0, 1]).view(2, 1, 1, 1).expand(-1, 3, 128, 128)
    boxes = BoxBatch.of(torch.tensor([[HERE], [THERE]]).float(), torch.zeros(2, 1).long())
    views = SimpleNamespace(
        weak=Images(pixels, torch.full((2, 2), 128.0)),
        targets=Targets(boxes, torch.ones(2, 1).bool()),
        augment=AugmentSettings(labeled_views="weak"),
        stride=1,
    )
    settings = Settings(pseudo=PseudoSettings(mask=1, mixup=1))
    step = SimpleNamespace(views={"labeled": views, "unlabeled": views}, settings=settings)
    torch.manual_seed(0)
    images, targets = student_inputs("unlabeled", step)
    # Black and white half and half, and the same with grey squares in place of either or both.
    assert images.pixels.unique().tolist() == pytest.approx([0.225, 0.45, 0.5, 0.725])
    assert targets.boxes.boxes.tolist() == [[HERE, THERE], [THERE, HERE]]
    assert student_inputs("labeled", step) == (views.weak, views.targets)


@pytest.mark.parametrize("name", ["fcos", "faster-rcnn", "yolov2"])
def test_every_detector_learns_less_of_a_doubtful_box(tiny, name):
    settings = to_settings(tiny | {"detector": name, "fcos": {"assignment": "quality"}}, "test")
    detector = create_detector(settings, ["a"], None)
    outputs = detector(Images(torch.rand(1, 3, 64, 64), torch.tensor([[64.0, 64]])))
    output_bias = detector.get_parameter(list(detector.class_rows())[1])
    row = 4 if name == "yolov2" else 0  # objectness, which YOLOv2 has before each predictor's classes

    def slope(chance):
        torch.manual_seed(0)
        boxes = BoxBatch.of(torch.tensor([[[8.0, 8, 50, 60]]]), torch.tensor([[0]]))
        boxes.scores.fill_(chance)
        losses = detector.losses(detector.match(outputs, Targets(boxes, torch.tensor([[True]]), graded=True)))
        total = sum(loss.total for key, loss in losses.items() if key in ("class", "class/object"))
        return torch.autograd.grad(total, output_bias, retain_graph=True)[0][row]

    assert slope(1) < slope(0.5) < slope(0.1)
