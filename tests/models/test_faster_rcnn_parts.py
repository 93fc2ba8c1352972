import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou
from torchvision.ops import roi_align as torchvision_roi_align
from torchvision.ops.poolers import LevelMapper

from fewbox.config.two_stage import FasterRcnnSettings
from fewbox.core.batches import BoxBatch, Targets
from fewbox.models.faster_rcnn.heads import Cbam, background_cross_entropy, softmax_focal_loss
from fewbox.models.faster_rcnn.proposals import Rpn, RpnOutputs, anchors_on, best_proposals
from fewbox.models.regions import coding
from fewbox.models.regions.pooling import FlatPyramid, level_for, roi_align
from fewbox.models.regions.sampling import Assignment, assign, sample_balanced

STRIDES = (4, 8, 16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_boxes(*shape, width=96, height=64):
    corners = torch.rand(*shape, 2, 2) * torch.tensor([width, height])
    return corners.sort(-2).values.flatten(-2)


def random_levels():
    return [torch.randn(2, 8, 64 // stride, 96 // stride, requires_grad=True) for stride in STRIDES]


def targets_of(boxes, ignored=None, negatives=True):
    labels = torch.zeros(boxes.shape[:2], dtype=torch.long)
    return Targets(BoxBatch.of(boxes, labels, ignored), torch.full((len(boxes), 1), negatives))


def test_center_deltas_are_torchvisions():
    anchors, boxes, deltas, coder = (
        random_boxes(50),
        random_boxes(50),
        3 * torch.randn(50, 4),
        BoxCoder((1,) * 4),
    )
    torch.testing.assert_close(
        coding.center_deltas(anchors, boxes), coder.encode_single(boxes, anchors), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(
        coding.apply_center_deltas(anchors, deltas),
        coder.decode_single(deltas, anchors),
        rtol=1e-4,
        atol=1e-3,
    )


def test_edge_deltas_are_tenths_of_the_side():
    region, box = torch.tensor([10.0, 20, 30, 60]), torch.tensor([12.0, 16, 29, 70])
    deltas = torch.tensor([1, -1, -0.5, 2.5])
    torch.testing.assert_close(coding.edge_deltas(region, box), deltas)
    torch.testing.assert_close(coding.apply_edge_deltas(region, deltas), box)


def test_roi_align_and_its_gradient_are_torchvisions():
    levels, regions, level = random_levels(), random_boxes(2, 30), torch.randint(3, (2, 30))
    regions[0, 0] = torch.tensor([0, 0, 96, 64])
    own = roi_align(FlatPyramid.of(levels, STRIDES), regions, level).flatten(0, 1).permute(0, 3, 1, 2)
    each = [
        torchvision_roi_align(maps, list(regions), 7, 1 / stride, sampling_ratio=2, aligned=True)
        for maps, stride in zip(levels, STRIDES, strict=True)
    ]
    stock = torch.stack(each)[level.flatten(), torch.arange(60)]
    torch.testing.assert_close(own, stock, rtol=1e-4, atol=1e-4)
    slope = torch.randn_like(stock)
    gradients = [torch.autograd.grad(pooled, levels, slope) for pooled in (own, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_the_level_of_a_region_is_torchvisions():
    regions = torch.cat([random_boxes(200, width=1300, height=1300), torch.tensor([[0.0, 0, 224, 224]])])
    assert torch.equal(level_for(regions, (4, 8, 16, 32), 14), LevelMapper(2, 5)([regions]))


def test_anchors_have_one_area_around_each_cell():
    anchors = anchors_on(torch.zeros(1, 1, 2, 3), stride=8, size=2, ratios=(1, 4))
    assert anchors.shape == (12, 4)
    assert anchors[2:4].tolist() == [[4, -4, 20, 12], [8, -12, 16, 20]]  # of the second cell, at (12, 4)


@pytest.mark.parametrize("count", [40, 400])
def test_proposals_are_torchvisions(count):
    anchors = [anchors_on(maps, s, 4, (0.5, 2)) for maps, s in zip(random_levels(), STRIDES, strict=True)]
    predictions = [0.3 * torch.randn(2, len(own), 5) for own in anchors]
    sizes = torch.tensor([[96.0, 64], [70, 50]])
    own = best_proposals(
        RpnOutputs([each.expand(2, -1, -1) for each in anchors], predictions, sizes), 100, count
    )

    limits = {"training": 100}, {"training": count}
    network = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.25, *limits, nms_thresh=0.7)
    every = torch.cat(predictions, 1)
    moved = torch.stack([network.box_coder.decode_single(row[:, 1:], torch.cat(anchors)) for row in every])
    stock, _ = network.filter_proposals(moved, every[..., 0], [(64, 96), (50, 70)], list(map(len, anchors)))
    for ours, theirs in zip(own, stock, strict=True):
        torch.testing.assert_close(ours, F.pad(theirs, (0, 0, 0, count - len(theirs))), rtol=1e-4, atol=1e-4)


def test_sampled_anchors_get_the_outputs_and_gradients_of_the_whole_convolution():
    network, levels = Rpn(8, STRIDES, FasterRcnnSettings()), random_levels()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    whole = torch.cat([network.predict(level) for level in levels], 1)
    index = torch.stack([torch.randperm(whole.shape[1]) for _ in range(2)])
    whole, sampled = (
        whole.take_along_dim(index[..., None], 1),
        network.predict_at(FlatPyramid.of(levels, STRIDES), index),
    )
    torch.testing.assert_close(sampled, whole, rtol=1e-4, atol=1e-4)
    slope, inputs = torch.randn_like(whole), [*levels, *network.parameters()]
    gradients = [torch.autograd.grad(predicted, inputs, slope) for predicted in (sampled, whole)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("low", "high", "rescue"), [(0.3, 0.7, True), (0.5, 0.5, False)])
def test_roles_are_those_of_torchvisions_matcher(low, high, rescue):
    places, boxes = random_boxes(1, 500), random_boxes(1, 6)
    assigned = assign(places, targets_of(boxes), low, high, rescue)[0]
    stock = Matcher(high, low, rescue)(box_iou(boxes[0], places[0]))
    assert torch.equal(assigned.matched.where(assigned.positive, -1), stock.clamp(min=-1))
    assert torch.equal(assigned.negative, stock == Matcher.BELOW_LOW_THRESHOLD)


def test_nothing_in_an_ignored_box_or_an_image_without_negatives_is_background():
    crowd, ignored = torch.tensor([[[0.0, 0, 50, 50]]]), torch.tensor([[True]])
    places = torch.tensor([[[0.0, 0, 50, 50], [10, 10, 15, 15], [45, 45, 60, 60], [0, 0, 0, 0]]])
    assigned = assign(places, targets_of(crowd, ignored), 0.5, 0.5, rescue=True)
    assert assigned.negative.tolist() == [[False, False, True, False]]
    assert not assigned.positive.any()
    assert not assign(places, targets_of(crowd, ignored, negatives=False), 0.5, 0.5).negative.any()


@pytest.mark.parametrize(
    ("positives", "negatives", "drawn"), [(30, 60, (4, 12)), (2, 60, (2, 14)), (9, 3, (4, 3))]
)
def test_a_sample_is_at_most_a_quarter_positive(positives, negatives, drawn):
    order = torch.randperm(100)[None]
    assigned = Assignment(order, order < positives, order >= 100 - negatives)
    index = sample_balanced(assigned, 16)[0]
    assert (assigned.positive[0, index].sum(), assigned.negative[0, index].sum()) == drawn
    assert len(index.unique()) == 16


def test_cbam_gates_channels_and_then_bins():
    cbam, features = Cbam(32), torch.randn(2, 3, 7, 7, 32)
    assert cbam.channel_gate(features).shape == (2, 3, 1, 1, 32)
    assert cbam.spatial_gate(features).shape == (2, 3, 7, 7, 1)
    assert cbam.mlp[0].out_features == 2
    torch.testing.assert_close(cbam(features), features)
    with torch.no_grad():
        cbam.mlp[2].bias += math.log(3) / 2  # it is added twice, so the first gate is 3/4
        cbam.conv.weight[0, 0, 3, 3] = 1  # the second is the sigmoid of a bin's largest channel
    gated = 0.75 * features
    torch.testing.assert_close(cbam(features), 4 * gated * gated.amax(-1, keepdim=True).sigmoid())


def test_softmax_focal_loss():
    cross_entropy = torch.tensor([-math.log(0.75), 0], requires_grad=True)
    assert softmax_focal_loss(cross_entropy, 1.5).tolist() == pytest.approx([0.125 * -math.log(0.75), 0])
    torch.testing.assert_close(softmax_focal_loss(cross_entropy, 0), cross_entropy)
    assert (
        torch.autograd.grad(softmax_focal_loss(cross_entropy, 0.5).sum(), cross_entropy)[0].isfinite().all()
    )


@pytest.mark.parametrize(
    ("negatives", "allowed"), [([True, True], 0.5), ([True, False], 0.8), ([False, False], 1)]
)
def test_background_leaves_room_for_classes_that_nobody_looked_for(negatives, allowed):
    log_classes = torch.tensor(
        [[[0.4, 0.6]]]
    ).log()  # with an object logit of 0: 0.2, 0.3, and 0.5 background
    loss = background_cross_entropy(torch.zeros(1, 1), log_classes, torch.tensor([negatives]))
    assert loss.item() == pytest.approx(-math.log(allowed), abs=1e-6)
