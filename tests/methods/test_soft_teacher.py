from dataclasses import replace

import pytest
import torch

from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.methods.soft_teacher import jittered, spread, steady_boxes
from fewbox.models import create_detector

BOX = torch.tensor([10.0, 10, 60, 30])


def test_jitter_is_six_percent_of_each_side():
    torch.manual_seed(0)
    copies = jittered(BOX.expand(1, 400, 4))
    assert copies.shape == (1, 400, 10, 4)
    assert copies.std((0, 1, 2)).tolist() == pytest.approx([3, 1.2, 3, 1.2], rel=0.05)


def test_spread_is_the_mean_deviation_of_the_edges_in_sides():
    copies = BOX + torch.tensor([[-5.0, 0, 0, -1], [0, 0, 0, 0], [5, 0, 0, 1]])
    assert spread(copies[None, None]).item() == pytest.approx((5 / 50 + 1 / 20) / 4)


def test_a_box_is_steady_if_it_is_a_candidate_and_its_copies_come_back():
    torch.manual_seed(0)
    found = BoxBatch.of(torch.stack([BOX, BOX + 100, BOX])[None], torch.tensor([[0, 1, 2]]))
    found = replace(found, scores=torch.tensor([[0.6, 0.95, 0.4]]))
    steady = steady_boxes(
        found, lambda copies: BOX.where(copies < 90, copies)
    )  # it only knows the first place
    assert steady.labels[steady.present].tolist() == [0]


def test_background_counts_as_far_as_the_teacher_believes_in_it():
    torch.manual_seed(0)
    values = {"detector": "faster-rcnn", "backbone": "test_resnet", "network": {"weights": "random"}}
    detector = create_detector(to_settings(values, "test"), ["a"], None)
    targets = Targets(BoxBatch.of(BOX[None, None], torch.tensor([[0]])), torch.tensor([[True]]))
    matches = detector.match(detector(Images(torch.rand(1, 3, 64, 64), torch.full((1, 2), 64.0))), targets)
    none, half, whole = (
        detector.losses(detector.weigh_background(matches, lambda r, t=trust: r[..., 0] * 0 + t))["class"]
        for trust in (0, 0.5, 1)
    )
    assert 0 < none.count == matches.heads[0].boxes.present.sum() < whole.count
    assert half.count == (none.count + whole.count) / 2
    torch.testing.assert_close(half.total, (none.total + whole.total) / 2)
