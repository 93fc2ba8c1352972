"""Limits that make ordinary images quick do not drop the objects of a crowded one."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

import fewbox
from fewbox.config.parsing import to_settings
from fewbox.core.batches import Images
from fewbox.core.hardware import Hardware
from fewbox.models import create_detector
from fewbox.models.fcos_head import BINS
from fewbox.models.suppression import Candidates, suppress
from fewbox.models.voting import fuse, vote
from fewbox.predictors.model import Model

SIZE = 320


def squares(count):
    """(count, 4) boxes of 8 px, 16 px apart."""
    corners = 16.0 * torch.cartesian_prod(torch.arange(count // 20 + 1), torch.arange(20))[:count]
    return torch.cat([corners, corners + 8], 1)


def test_nms_and_votes_reach_every_object_of_a_crowd():
    objects = squares(300)
    copies = objects[:, None] + torch.linspace(-0.2, 0.2, 10)[:, None]  # 3,000 predictions, tied in tens
    scores = torch.linspace(0.9, 0.5, 300).repeat_interleave(10).view(1, -1, 1)
    crowd = Candidates(copies.view(1, -1, 4), scores, scores, torch.zeros(1, 3000, 4))
    found = suppress(crowd, 0.01, 0.6, 300)
    torch.testing.assert_close(vote(found.boxes, found.labels, crowd, 0.7, 300)[0], objects)
    torch.testing.assert_close(fuse([crowd, crowd], 0.01, 0.6, 300).scores, scores[:, ::10, 0])


def scenes(*counts):
    """White squares on black."""
    pixels = torch.zeros(len(counts), 3, SIZE, SIZE)
    for image, count in zip(pixels, counts, strict=True):
        for left, top, right, bottom in squares(count).long():
            image[:, top:bottom, left:right] = 1
    return Images(pixels, torch.full((len(counts), 2), float(SIZE)))


class Brightness(torch.nn.Module):
    """One map at stride 8, which is 1 in a white square."""

    strides, channels, last_channels = [8, 16], [1, 1], 1

    def forward(self, pixels):
        return [F.avg_pool2d(pixels[:, :1], stride) for stride in self.strides]


@pytest.fixture(params=["fcos", "faster-rcnn"])
def model(request, monkeypatch):
    """Weights that find each white square, with room for 20 regions."""
    monkeypatch.setattr("fewbox.models.create_backbone", lambda *_: Brightness())
    values = {
        "detector": request.param,
        "image_size": SIZE,
        "network": {"width": 1, "max_detections": 250, "vote_iou": 0.7},
        "fcos": {"strides": [8], "depth": 0, "assignment": "quality", "regions": 20},
        "faster_rcnn": {
            "levels": 1,
            "anchor_size": 1,
            "anchor_ratios": [1],
            "candidates": 40,
            "proposals": 20,
        },
    }
    settings = to_settings(values, "test")
    detector = create_detector(settings, ["square"], None).eval().requires_grad_(False)
    for parameter in detector.parameters():
        parameter.zero_()
    pyramid = detector.pyramid.levels
    pyramid.laterals[0].weight[0] = pyramid.smoothers[0].weight[0, 0, 1, 1] = 1
    if request.param == "fcos":
        detector.level_scales[0] = 1
        detector.head.class_output.weight[0, 0, 1, 1], detector.head.class_output.bias[0] = 12, -8
        detector.head.box_output.bias[: 4 * BINS].view(4, BINS)[:, :2] = 30  # half a stride to each edge
    else:
        detector.rpn.conv.weight[0, 0, 1, 1] = 1
        detector.rpn.output.weight[0], detector.rpn.output.bias[0] = 12, -8
        head = detector.heads[0]
        head.first.weight[0, 24] = head.second.weight[0, 0] = 1  # the middle bin
        head.class_output.weight[0, 0], head.class_output.bias[0] = 12, -6
    return Model(detector, settings, Hardware.choose("cpu", "fp32"))


def assert_finds_the_squares(boxes, scores):
    """Of scenes with 3, 200 and 400."""
    assert (scores > 0.3).sum(1).tolist() == [3, 200, 250]
    assert (box_iou(squares(200), boxes[1]).amax(1) > 0.99).all()


def test_a_crowd_gives_up_to_max_detections(model):
    found = model.detector.detect(scenes(3, 200, 400))
    assert_finds_the_squares(found.boxes, found.scores)


def test_an_ordinary_image_pools_no_more_regions_than_it_was_given(model):
    detector, pooled = model.detector, []
    head = detector.heads[0] if hasattr(detector, "heads") else detector.roi_head
    head.first.register_forward_hook(lambda _, inputs, __: pooled.append(inputs[0].shape[1]))
    detector.detect(scenes(3))
    assert pooled == [20]


def test_an_exported_model_finds_a_crowd(model, tmp_path):
    model.save(tmp_path / "model")
    session = onnxruntime.InferenceSession(fewbox.export(tmp_path / "model", out=tmp_path / "model.onnx"))
    images = (255 * scenes(3, 200, 400).pixels).byte().permute(0, 2, 3, 1).numpy()
    assert_finds_the_squares(*map(torch.from_numpy, session.run(["boxes", "scores"], {"images": images})))
    assert (session.run(["scores"], {"images": images[:1]})[0] > 0.3).sum() == 3
