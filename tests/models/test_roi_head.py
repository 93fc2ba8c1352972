import math

import pytest
import torch

from fewbox.classes.space import ClassSpace
from fewbox.core.batches import BoxBatch, Targets
from fewbox.core.geometry import iou
from fewbox.models.roi_head import RoiHead, iou_target, jittered_boxes, select_proposals
from fewbox.models.suppression import Candidates

HERE, NEARLY_HERE, THERE, FAR = [0, 0, 20, 20], [0, 0, 20, 21], [30, 30, 50, 50], [0, 40, 10, 60]
LIKELY = math.log(3)  # the logit of 0.75
LEVELS = [torch.zeros(1, 4, 8, 8)]


def dense(boxes, scores):
    boxes, scores = torch.tensor([boxes]).float(), torch.tensor([scores])
    return Candidates(boxes, scores, scores, torch.zeros_like(boxes))


def head(regions=2, box_outputs=(0, 0, 0, 0, 0), class_logits=(0, 0)):
    """One that gives these outputs, since it sees only zeros."""
    made = RoiHead(4, (8,), regions, ClassSpace(["cat", "dog"]))
    made.box_output.bias.data, made.class_output.bias.data = (
        torch.Tensor(box_outputs),
        torch.Tensor(class_logits),
    )
    return made


def test_fit_rises_from_an_iou_of_three_tenths():
    assert iou_target(torch.tensor([0, 0.3, 0.65, 1])).tolist() == pytest.approx([0, 0, 0.5, 1])


def test_copies_of_a_box_are_looked_at_once_whatever_their_class():
    found = dense([THERE, HERE, NEARLY_HERE], [[0.1, 0], [0, 0.8], [0.9, 0]])
    assert select_proposals(found, 3).tolist() == [[2, 0, -1]]


def test_the_best_boxes_are_moved_and_scored_again_in_their_own_rows():
    found = dense([FAR, HERE, THERE], [[0.1, 0.0], [0.9, 0.2], [0.0, 0.5]])
    revised = head(box_outputs=(0, 1, 0, 0, -2), class_logits=(0, -math.log(7))).refine(LEVELS, found, 0)
    assert revised.boxes[0].tolist() == [FAR, [2, 0, 20, 16], [32, 30, 50, 46]]
    expected = [0, 0, 0.9**0.4 * 0.5**0.6, 0.2**0.4 * 0.25**0.6, 0, 0.5**0.4 * 0.25**0.6]
    assert revised.scores.flatten().tolist() == pytest.approx(expected)


def test_loose_copies_are_of_taught_boxes_and_span_good_and_bad():
    torch.manual_seed(0)
    boxes = torch.tensor([[HERE, [500, 500, 520, 520]]]).float()
    truth = BoxBatch.of(boxes, torch.tensor([[0, 1]]), ignored=torch.tensor([[False, True]]))
    copies = jittered_boxes(truth, 200)[0]
    overlaps = iou(copies, boxes[0, 0])
    assert copies.max() < 100 and (copies[:, 2:] >= copies[:, :2]).all()
    assert min((overlaps > 0.8).sum(), (overlaps < 0.5).sum()) > 30


@pytest.mark.parametrize(("graded", "target"), [(False, 0.5), (True, 0.25)])
def test_a_region_learns_its_fit_and_nothing_of_a_class_that_nobody_looked_for(graded, target):
    truth = BoxBatch.of(torch.tensor([[HERE]]).float(), torch.tensor([[0]]))
    truth.scores.fill_(0.5)
    own = head(box_outputs=(LIKELY, 0, 0, 0, 0), class_logits=(LIKELY, LIKELY))
    regions = torch.tensor([[[0.0, 0, 20, 13]]])  # an IoU of 0.65
    losses = own.losses(LEVELS, regions, Targets(truth, torch.tensor([[True, False]]), graded=graded))
    losses["class/region"].total.backward()
    assert own.class_output.bias.grad.tolist() == pytest.approx([0.75 - target, 0])
    assert own.box_output.bias.grad[0].item() == pytest.approx(0.75 - target)
    assert (losses["box/region"].total / losses["box/region"].count).item() == pytest.approx(
        0.25 * 10 * 7 / 13
    )
