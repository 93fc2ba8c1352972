import math
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from timm.models.convnext import ConvNeXtBlock

from fewbox.config.common import NetworkSettings
from fewbox.config.parsing import to_settings
from fewbox.core import geometry
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.models import create_detector
from fewbox.models.assignment import assign_by_quality, assign_by_range, near_center, points_in_boxes
from fewbox.models.backbones import Backbone
from fewbox.models.fcos import centerness
from fewbox.models.fcos_head import BINS, bin_loss, expected_distance
from fewbox.models.losses import focal_loss, npll
from fewbox.models.suppression import Candidates, suppress
from fewbox.models.voting import fuse, vote
from fewbox.predictors.folding import folded

seeds = st.integers(0, 10_000)


def random_boxes(seed, count):
    corners = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) * 50
    return torch.cat([corners[:, :2] - 10, corners[:, :2] + corners[:, 2:] - 9], 1)


def truth(boxes, labels, ignored=None):
    return BoxBatch.of(
        torch.tensor([boxes]).float(), torch.tensor([labels]), ignored and torch.tensor([ignored])
    )


def candidates(boxes, scores):
    boxes, scores = torch.as_tensor(boxes).float()[None], torch.as_tensor(scores)[None]
    return Candidates(boxes, scores, scores, torch.zeros_like(boxes))


@given(seeds)
def test_overlaps_equal_torchvisions(seed):
    a, b = random_boxes(seed, 5), random_boxes(seed + 1, 7)
    torch.testing.assert_close(geometry.iou(a[:, None], b), torchvision.ops.box_iou(a, b))
    torch.testing.assert_close(
        geometry.generalized_iou(a[:, None], b), torchvision.ops.generalized_box_iou(a, b)
    )


@given(seeds)
def test_suppression_equals_torchvisions_class_by_class(seed):
    boxes, scores = random_boxes(seed, 40), torch.rand(40, 3, generator=torch.Generator().manual_seed(seed))
    found = suppress(candidates(boxes, scores), floor=0.2, iou=0.5, limit=200)[0]
    for label in range(3):
        over = scores[:, label] > 0.2
        kept = torchvision.ops.nms(boxes[over], scores[over, label], 0.5)
        torch.testing.assert_close(found.boxes[found.labels == label], boxes[over][kept])


def test_npll_has_its_check_value():
    edges, half = torch.ones(4), torch.full((4,), 0.5)
    assert npll(edges, edges, half, torch.tensor(1.0)) == pytest.approx(0.90317, abs=1e-5)
    # Each edge is off by 1, which adds 1 / (2 · 0.25) = 2; the IoU scales the whole.
    assert npll(edges, edges + 1, half, torch.tensor(0.5)) == pytest.approx((0.90317 + 8) / 2, abs=1e-5)


def test_npll_is_least_where_the_uncertainty_is_the_error():
    uncertainties = torch.linspace(0.05, 1, 20)
    losses = npll(
        torch.zeros(4), torch.full((4,), 0.3), uncertainties[:, None].expand(-1, 4), torch.tensor(1.0)
    )
    assert uncertainties[losses.argmin()] == pytest.approx(0.3)


def test_focal_loss_equals_torchvisions():
    logits, targets = torch.linspace(-6, 6, 20), (torch.arange(20) % 2).float()
    torch.testing.assert_close(
        focal_loss(logits, targets), torchvision.ops.sigmoid_focal_loss(logits, targets)
    )


def test_centerness():
    distances = torch.tensor([[2.0, 3, 2, 3], [1, 2, 4, 2], [1, 9, 4, 1]])
    torch.testing.assert_close(centerness(distances), torch.tensor([1, 1 / 2, 1 / 6]))


def test_binned_distances():
    assert expected_distance(torch.full((BINS,), 1 / BINS)) == pytest.approx(8)
    probabilities = torch.zeros(BINS)
    probabilities[2:4] = torch.tensor([0.75, 0.25])
    assert expected_distance(probabilities) == 2.25
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    assert bin_loss(probabilities.log(), torch.tensor(2.25)) == pytest.approx(entropy)


def test_a_location_takes_the_smallest_box_in_its_range():
    boxes = truth([[0, 0, 100, 100], [10, 10, 30, 30], [0, 0, 200, 200]], [0, 0, 0])
    points = torch.tensor([[[20.0, 20], [50, 50], [20, 20], [100, 100], [10, 20], [250, 250]]])
    ranges = torch.tensor([[[0.0, 64], [0, 64], [64, 128], [64, 128], [0, 64], [0, math.inf]]])
    # The fourth is on the first box's edge and the fifth on the second's, which is not inside.
    assert assign_by_range(points, ranges, boxes, points_in_boxes(boxes.boxes, points)).tolist() == [
        [1, 0, 0, 2, -1, -1]
    ]


def test_center_sampling_keeps_a_stride_and_a_half():
    boxes, points = truth([[0, 0, 100, 100]], [0]), torch.tensor([[[62.0, 50], [63, 50]]])
    near = near_center(points, torch.full((1, 2), 8.0), boxes.boxes)
    assert assign_by_range(points, torch.tensor([0, math.inf]).expand(1, 2, 2), boxes, near).tolist() == [
        [0, -1]
    ]


def test_quality_assignment_gives_the_best_location_the_best_iou():
    points = torch.tensor([[[4.0, 4], [12, 4], [60, 60]]])
    predicted = torch.tensor([[[0.0, 0, 16, 8], [0, 0, 8, 8], [0, 0, 20, 8]]])
    box = truth([[0, 0, 20, 8]], [0])
    index, quality = assign_by_quality(
        points,
        torch.full((1, 3), 8.0),
        predicted,
        torch.full((1, 3, 1), 0.5),
        box,
        points_in_boxes(box.boxes, points),
    )
    assert index.tolist() == [[0, 0, -1]]
    torch.testing.assert_close(quality, torch.tensor([[0.8, 0.8 * 0.5**6, 0]]))


@given(seeds)
def test_quality_assignment_equals_a_loop_over_the_boxes(seed):
    points = torch.cartesian_prod(*[torch.arange(2.0, 60, 4)] * 2)
    boxes, predicted = random_boxes(seed, 4), points.tile(2) + random_boxes(seed + 1, len(points)) / 5
    boxes += torch.tensor([10, 10, 14, 14])  # so that the location nearest to each centre is inside
    probabilities = torch.rand(len(points), 1, generator=torch.Generator().manual_seed(seed))
    inside, overlaps = points_in_boxes(boxes[None], points[None]), torchvision.ops.box_iou(boxes, predicted)
    overlaps = overlaps.clamp(min=1e-3) * inside[0]
    alignment, owners = probabilities.T * overlaps**6, {}
    for box in range(4):
        for at in alignment[box].argsort(descending=True)[:10].tolist():
            if overlaps[box, at] > (overlaps[owners[at], at] if at in owners else 0):
                owners[at] = box
    strides, batch = torch.full((1, len(points)), 4.0), truth(boxes.tolist(), [0] * 4)
    index, _ = assign_by_quality(points[None], strides, predicted[None], probabilities[None], batch, inside)
    assert {at: box for at, box in enumerate(index[0].tolist()) if box >= 0} == owners


def test_votes_are_weighted_by_squared_scores_within_a_class():
    voters = candidates(
        [[0, 0, 10, 10], [0, 0, 11, 10], [0, 0, 12, 10], [5, 5, 30, 30]],
        [[0.8, 0], [0.4, 0], [0, 0.9], [0.7, 0]],
    )
    voted = vote(voters.boxes[:, :1], torch.tensor([[0]]), voters, 0.7, 10)
    torch.testing.assert_close(voted, torch.tensor([[[0, 0, 10.2, 10]]]))


def test_a_box_that_one_view_misses_has_half_its_score():
    first = candidates([[0, 0, 10, 10], [50, 50, 60, 60]], [[0.8], [0.6]])
    second = candidates([[0, 0, 10, 10], [50, 50, 60, 60]], [[0.4], [0.0]])
    torch.testing.assert_close(fuse([first, second], 0.05, 0.6, 10).scores, torch.tensor([[0.6, 0.3]]))


@pytest.fixture(params=["standard", "center", "quality"])
def class_gradient(request, tiny):
    """From targets to the (P, K) gradient of all losses on the class logits, and the (P, 2) locations."""
    detector = create_detector(
        to_settings(tiny | {"fcos": {"assignment": request.param}}, "test"), ["a", "b"], None
    )

    def gradient(boxes, negatives):
        outputs = detector(Images(torch.rand(1, 3, 64, 64), torch.tensor([[64.0, 64]])))
        outputs = replace(outputs, class_logits=outputs.class_logits.detach().requires_grad_())
        losses = detector.losses(detector.match(outputs, Targets(boxes, torch.tensor([negatives]))))
        total = sum(loss.total for loss in losses.values())
        assert total.isfinite()
        total.backward()
        assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)
        return outputs.class_logits.grad[0], outputs.points[0]

    return gradient


def test_an_empty_image_is_background_only_for_the_classes_that_were_looked_for(class_gradient):
    gradient, _ = class_gradient(truth([[0, 0, 0, 0]], [-1]), [True, False])
    assert (gradient[:, 0] > 0).all()
    assert (gradient[:, 1] == 0).all()


def test_an_ignored_box_is_neither_target_nor_background(class_gradient):
    gradient, points = class_gradient(truth([[0, 0, 32, 64]], [0], [True]), [True, True])
    assert torch.equal(gradient[:, 0] == 0, points[:, 0] < 32)
    assert (gradient >= 0).all()


def test_a_box_raises_its_class_inside_it_only(class_gradient):
    gradient, points = class_gradient(truth([[0, 0, 32, 64]], [1]), [True, True])
    raised = gradient < 0
    assert raised[:, 1].any()
    assert not raised[:, 0].any()
    assert (points[raised[:, 1], 0] < 32).all()


def test_convnext_has_timms_features_and_gradients_and_folds_to_the_same():
    name = "convnext_atto.d2_in1k"
    detector = create_detector(
        to_settings({"backbone": name, "network": {"frozen_stride": 0}}, "test"), ["a"], None
    )
    backbone, reference = detector.backbone, timm.create_model(name, pretrained=True, features_only=True)
    assert not any(isinstance(module, ConvNeXtBlock) for module in backbone.modules())
    pixels = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    ours, theirs = backbone(pixels)[-1], reference((pixels - backbone.mean) / backbone.std)[-1]
    pairs = [(ours, theirs), (folded(detector, torch.float32).backbone(pixels)[-1], theirs)]
    gradients = [
        torch.autograd.grad(maps.square().sum(), list(network.parameters()))
        for maps, network in ((ours, backbone), (theirs, reference))
    ]
    for own, stock in [*pairs, *zip(*gradients, strict=True)]:
        assert (own - stock).norm() < 1e-3 * stock.norm()


def test_folded_batch_norm_gives_timms_features_and_freezes_the_first_stage():
    backbone = Backbone("resnet18.a1_in1k", NetworkSettings(frozen_stride=4)).train()
    pixels = torch.rand(2, 3, 64, 64)
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    torch.testing.assert_close(
        backbone(pixels), reference((pixels - backbone.mean) / backbone.std), atol=1e-3, rtol=1e-4
    )
    trained = {
        name.split(".")[1] for name, parameter in backbone.named_parameters() if parameter.requires_grad
    }
    assert trained == {"layer2", "layer3", "layer4"}


@pytest.mark.parametrize(
    "backbone",
    [
        "test_vit",
        "test_efficientnet",
        "mobilenetv3_small_050",
        "densenet121",
        "swin_tiny_patch4_window7_224",
        "darknet19",
    ],
)
def test_any_kind_of_backbone_gives_a_location_for_each_cell(tiny, backbone):
    detector = create_detector(to_settings(tiny | {"backbone": backbone}, "test"), ["a"], None)
    outputs = detector(Images(torch.rand(1, 3, 64, 96), torch.tensor([[96.0, 64]])))
    assert outputs.class_logits.shape == (1, 8 * 12 + 4 * 6 + 2 * 3, 1)
