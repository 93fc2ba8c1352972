from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.core.geometry import iou
from fewbox.models import create_detector
from fewbox.models.faster_rcnn import FasterRcnn
from fewbox.models.protocols import HeadMasks

BOXES = torch.tensor([[[4.0, 6, 28, 30], [36, 30, 60, 58]], [[30, 4, 58, 28], [0, 0, 0, 0]]])
LABELS = torch.tensor([[0, 1], [1, -1]])
TARGETS = Targets(BoxBatch.of(BOXES, LABELS), torch.ones(2, 2, dtype=torch.bool))


def build(**own):
    torch.manual_seed(0)
    own = {"hidden": 32, "proposals": 32, "regions": 16, "anchor_size": 3} | own
    values = {"backbone": "test_resnet", "network": {"weights": "random", "width": 16}, "faster_rcnn": own}
    return create_detector(to_settings(values | {"detector": "faster-rcnn"}, "test"), ["red", "green"], None)


def painted():
    pixels = torch.zeros(2, 3, 64, 64)
    for image, boxes, labels in zip(pixels, BOXES.long(), LABELS, strict=True):
        for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
            image[label, top:bottom, left:right] = 1
    return Images(pixels, torch.full((2, 2), 64.0))


def losses_of(detector, targets, images=None):
    return detector.losses(detector.match(detector(images or painted()), targets))


def total(losses):
    return sum(loss.total / loss.count.clamp(min=1) for loss in losses.values())


def test_it_learns_to_find_two_painted_boxes():
    detector = build()
    optimizer = torch.optim.Adam(detector.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        total(losses_of(detector, TARGETS)).backward()
        optimizer.step()
    with torch.no_grad():
        found = detector.detect(painted())[0]
    assert sorted(found.labels[:2].tolist()) == [0, 1]
    assert (iou(found.boxes[:2], BOXES[0, found.labels[:2]]) > 0.7).all()


def test_the_class_loss_is_the_softmax_cross_entropy_with_a_background():
    detector = build()
    torch.nn.init.normal_(detector.heads[0].class_output.weight)
    logits = []
    detector.heads[0].class_output.register_forward_hook(lambda _, __, output: logits.append(output))
    matches = detector.match(detector(painted()), TARGETS)
    labels, loss = matches.heads[0].boxes.labels, detector.losses(matches)["class"]
    assert set(labels.flatten().tolist()) == {-1, 0, 1}
    each = F.cross_entropy(logits[0].mT, labels % 3, reduction="none")
    torch.testing.assert_close(loss.total, (each * matches.heads[0].class_weights).sum())


def test_an_empty_image_teaches_background_and_an_unlabeled_one_nothing():
    detector = build()
    empty = replace(TARGETS, boxes=TARGETS.boxes.where(LABELS < 0))
    losses = losses_of(detector, empty)
    assert losses.keys() == losses_of(detector, TARGETS).keys()
    assert {name for name, loss in losses.items() if loss.total != 0} == {"class", "class/rpn"}
    total(losses_of(detector, replace(empty, negatives=~empty.negatives))).backward()
    assert not any(p.grad.any() for p in detector.parameters() if p.grad is not None)


def test_the_rpn_trusts_a_box_by_its_score():
    detector, totals = build(), []
    for score in (1.0, 0.25):
        torch.manual_seed(1)
        targets = replace(TARGETS, boxes=replace(TARGETS.boxes, scores=torch.full((2, 2), score)))
        totals.append(losses_of(detector, targets)["class/rpn"].total)
    torch.testing.assert_close(totals[1], totals[0] / 4)


def test_no_gradient_from_a_dirty_box_reaches_the_strong_head_or_the_rpn():
    detector, dirty = build(heads=2, cbam=True), torch.tensor([[False, True], [False, False]])

    def gradients(boxes, negatives):
        torch.manual_seed(1)
        detector.zero_grad()
        targets, head_masks = (
            Targets(boxes, negatives),
            HeadMasks(boxes.is_target & ~dirty, boxes.is_target, boxes.is_target),
        )
        total(detector.losses(detector.match_heads(detector(painted()), targets, head_masks))).backward()
        parts = (*detector.heads, detector.rpn)
        return [torch.cat([parameter.grad.flatten() for parameter in part.parameters()]) for part in parts]

    strong, weak, rpn = gradients(TARGETS.boxes.where(dirty), ~TARGETS.negatives)  # it is all that is known
    assert weak.any() and not strong.any() and not rpn.any()
    before = gradients(TARGETS.boxes, TARGETS.negatives)
    after = gradients(replace(TARGETS.boxes, labels=LABELS.where(~dirty, 0)), TARGETS.negatives)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]


@pytest.mark.parametrize(("name", "index"), [("strong", 0), ("weak", 1)])
def test_either_head_can_report(name, index):
    detector = build(heads=2, predict_with=name)
    detector.network = replace(detector.network, max_detections=5)  # a new head sees a crowd everywhere
    outputs = detector(painted())
    reported = detector.candidates(outputs).scores
    _, *heads = detector.both_heads(outputs)
    assert [torch.equal(reported, head.scores) for head in heads] == [not index, index]


def test_bf16_gives_fp32_losses_and_trains_every_layer():
    detector = build(heads=2, cbam=True, finest_stride=4, levels=5)
    with torch.autocast("cpu", torch.bfloat16):
        losses = losses_of(detector, TARGETS)
        candidates = detector.candidates(detector(painted()))
    assert {value.dtype for value in (total(losses), candidates.boxes, candidates.scores)} == {torch.float32}
    total(losses).backward()
    assert all(
        p.grad is not None and p.grad.isfinite().all() for p in detector.parameters() if p.requires_grad
    )


def test_a_class_tree_and_a_plain_vit_plug_in():
    tree = {"names": ["colour", "red", "green"], "parents": [-1, 0, 0], "ids": ["", "", ""]}
    values = {"backbone": "test_vit", "network": {"weights": "random", "width": 16}}
    detector = create_detector(
        to_settings(values | {"detector": "faster-rcnn"}, "test"), ["red", "green"], tree
    )
    total(losses_of(detector, TARGETS)).backward()
    assert detector.heads[0].class_output.bias.grad.abs().min() > 0  # three nodes and the background
    outputs = detector(painted())
    is_object, logits = detector.classify(outputs)
    assert logits.shape == (*is_object.shape, 3)
    torch.testing.assert_close(detector.candidates(outputs).scores.sum(-1), is_object)


def test_pixels_that_are_not_numbers_give_such_a_loss_and_no_error():
    images = painted()
    assert total(losses_of(build(), TARGETS, replace(images, pixels=images.pixels * torch.nan))).isnan()


def test_anchors_follow_the_boxes():
    small_and_flat = FasterRcnn.defaults(256, torch.tensor([[16.0, 4]] * 9), 5)["faster_rcnn"]
    assert small_and_flat == {"finest_stride": 4, "levels": 4, "anchor_size": 2, "anchor_ratios": [0.25]}
    varied = FasterRcnn.defaults(1024, torch.tensor([[32.0, 32], [512, 512]] * 9), 5)["faster_rcnn"]
    assert varied == {"finest_stride": 8, "levels": 5, "anchor_size": 4, "anchor_ratios": [1]}
