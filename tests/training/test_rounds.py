"""What happens between the stages of `auto`, with a detector whose right answers are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from inference.colours import CLASSES, Colours, assert_boxes, scene

from fewbox.batches import BoxBatch, Images, Targets
from fewbox.classes.space import ClassSpace
from fewbox.data.dataset import Kind, Sample
from fewbox.data.stores import ImageStore
from fewbox.data.views import Pose
from fewbox.hardware import Hardware
from fewbox.inference.model import Model, build_detector
from fewbox.methods.base import Labelling
from fewbox.settings import Settings
from fewbox.stored import to_settings
from fewbox.training.contest import judge
from fewbox.training.inputs import Inputs, Origin
from fewbox.training.labelling import label
from fewbox.training.state import Record

RED = (16, 8, 64, 40)
SETTINGS = Settings(image_size=96)


class Shifted(Colours):
    """Its one weight moves its boxes."""

    def candidates(self, masks):
        found = super().candidates(masks)
        found.boxes.add_(self.backbone.bias)
        return found


@pytest.fixture
def model():
    detector = Shifted(SETTINGS, ClassSpace(CLASSES)).requires_grad_(False)
    detector.backbone.bias.zero_()
    return Model(detector, SETTINGS, Hardware.choose("cpu", "fp32"))


@pytest.fixture
def sample(tmp_path):
    scene((192, 128), red=RED).save(tmp_path / "a.png")
    flags = np.zeros(1, bool)
    return Sample(
        str(tmp_path / "a.png"), Kind.BOXED, 192, 128, np.array([RED], float), np.array([0]), flags, flags
    )


def inputs_with(sample, held_out=True):
    return Inputs(CLASSES, [sample], [sample], held_out, [], [], None, None, Origin())


def test_boxes_from_every_pose_come_back_to_one_place(model, sample):
    poses = Pose(1, 1, True, True), Pose(), Pose(0.8, 1, True), Pose(1.2, 1, False, True)
    (found,) = label(model, ImageStore(SETTINGS, None), [sample], Labelling(0.1, poses))
    assert_boxes(found, pixels=2, red=RED)
    assert found.scores == pytest.approx([0.9])


@pytest.mark.parametrize(("shifts", "kept"), [((0, 4), "first"), ((4, 0), "second")])
def test_the_model_that_scores_higher_is_kept(model, sample, shifts, kept):
    state = SimpleNamespace(record=Record(), best={})
    for name, shift in zip(("first", "second"), shifts, strict=True):
        model.detector.backbone.bias.fill_(shift)
        judge(name, model, inputs_with(sample), state)
    assert (state.record.verdict["kept"], state.best["backbone.bias"].item()) == (kept, 0)
    assert (state.record.verdict["gain"]["AP"] > 0) == (kept == "second")


def test_the_last_stage_trains_on_held_out_images_but_never_on_a_val_set(sample):
    counts = [
        len(inputs_with(sample, held).to_train_on(refit)) for held in (True, False) for refit in (True, False)
    ]
    assert counts == [2, 1, 1, 1]


@pytest.mark.parametrize("name", ["fcos", "faster-rcnn", "yolov2"])
def test_every_detector_learns_less_of_a_doubtful_box(tiny, name):
    settings = to_settings(tiny | {"detector": name, "fcos": {"assignment": "quality"}}, "test")
    detector = build_detector(settings, ["a"], None)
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
