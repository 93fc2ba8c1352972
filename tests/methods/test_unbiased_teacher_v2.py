from types import SimpleNamespace

import pytest
import torch

from fewbox.config import Settings
from fewbox.config.common import PseudoSettings
from fewbox.core.batches import BoxBatch
from fewbox.methods.base import Step, weighted_total
from fewbox.methods.teacher import pseudo_label
from fewbox.methods.unbiased_teacher_v2 import (
    edge_scores,
    learnt_edges,
    listen2student,
    paper_gate,
    relative_gate,
    teacher_sure_gate,
)
from fewbox.models.base import Edges, Loss
from fewbox.models.suppression import Candidates
from fewbox.pseudo_labels.thresholds import count_matched

TEACHER, STUDENT = torch.tensor([0.1, 0.4, 0.6, 0.1]), torch.tensor([0.3, 0.7, 0.9, 0.15])


def test_the_gates_have_their_check_values():
    assert paper_gate(TEACHER, STUDENT, 0.1, 0.5).tolist() == [False, True, True, False]
    assert teacher_sure_gate(TEACHER, STUDENT, 0.1, 0.5).tolist() == [True, True, False, False]
    assert teacher_sure_gate(TEACHER, STUDENT, 0.1, 0.2).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (1 + 2) / 2), ({"gate": "paper"}, (2 + 3) / 2), ({"box_loss": "confidence"}, 10 / 4)],
)
def test_listen2student_is_the_mean_error_of_the_edges_that_pass(settings, expected):
    errors = torch.tensor([[[1.0, -2, 3, 4], [9, 9, 9, 9]]])
    matched = torch.tensor([[True, False]])
    edges = Edges(errors, torch.zeros(1, 2, 4), STUDENT.expand(1, 2, 4), TEACHER.expand(1, 2, 4), matched)
    loss = listen2student(edges, learnt_edges(edges, PseudoSettings(**settings)))
    assert loss.total / loss.count == expected


@pytest.mark.parametrize(
    ("total", "expected"),
    [("average", (1 + 2 + 2 * 4) / 3 + (3 + 0.2 * 5) / 1.2), ("sum", 1 + 2 + 2 * 4 + 3 + 0.2 * 5)],
)
def test_the_weighted_total(total, expected):
    def losses(values):
        return {name: Loss(torch.tensor(float(value)), torch.tensor(1)) for name, value in values.items()}

    labeled, unlabeled = losses({"class": 1, "class/centerness": 2, "box": 3}), losses({"class": 4, "box": 5})
    joined = weighted_total(labeled, unlabeled, PseudoSettings(class_weight=2, box_weight=0.2, total=total))
    assert sum(loss.total for loss in joined.values()) == pytest.approx(expected)


def test_the_edge_set_is_ranked_by_class_and_certainty():
    scores = torch.tensor([[[0.5]]])
    found = Candidates(torch.zeros(1, 1, 4), scores, scores, torch.tensor([[[0.1, 0.3, 0.5, 0.22]]]))
    assert edge_scores(found) == pytest.approx(0.6)


def test_a_fitted_threshold_lets_through_the_rate_of_the_labeled_set():
    histogram = torch.tensor([[5.0, 2, 1, 0.5], [5, 2, 1, 0.5]])
    assert count_matched(histogram, torch.tensor([1.5, 0.1])).tolist() == [0.5, 1]


def label(class_scores, box_scores=None, **settings):
    """Targets from two images with two far apart boxes each."""
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30]]).expand(2, 2, 4)
    class_scores = torch.tensor(class_scores)[..., None]
    box_scores = class_scores if box_scores is None else torch.tensor(box_scores)[..., None]
    views = {"unlabeled": SimpleNamespace(readable=torch.ones(2, dtype=torch.bool))}
    step = Step(
        Settings(pseudo=PseudoSettings(**settings)), None, None, views, 0, torch.ones(1), {}, lambda x: x
    )
    return pseudo_label(step, Candidates(boxes, class_scores, box_scores, torch.zeros(2, 2, 4)))


def lefts(boxes: BoxBatch, mask):
    return boxes.boxes[mask][:, 0].tolist()


def test_pseudo_boxes_are_chosen_by_the_score_that_is_asked_for():
    scores = [[0.6, 0.4], [0.0, 0.0]], [[0.4, 0.6], [0.0, 0.0]]
    by_class, by_box = (
        label(*scores, threshold=0.5, select_by=name).boxes for name in ("class-score", "box-score")
    )
    assert (lefts(by_class, by_class.is_target), lefts(by_box, by_box.is_target)) == ([0], [20])


def test_what_the_teacher_is_unsure_of_is_not_background():
    targets = label([[0.6, 0.4], [0.3, 0.0]], threshold=0.5)
    assert lefts(targets.boxes, targets.boxes.present & targets.boxes.ignored) == [20, 0]
    assert targets.negatives.tolist() == [[True], [False]]


def test_the_published_rule_takes_the_rest_as_background():
    targets = label([[0.6, 0.4], [0.3, 0.0]], threshold=0.5, ignore_unsure=False)
    assert targets.boxes.present.sum() == 1
    assert targets.negatives.all()


@pytest.mark.parametrize("settings", [{}, {"threshold": 0.5, "ignore_unsure": False}])
def test_a_teacher_that_finds_nothing_teaches_no_background(settings):
    targets = label([[0.1, 0.0], [0.0, 0.0]], **settings)
    assert not targets.boxes.is_target.any()
    assert not targets.negatives.any()


def test_the_relative_gate_is_the_same_at_any_scale():
    for scale in (0.1, 1):
        passed = relative_gate(scale * torch.tensor([0.7, 0.85, 1.0]), scale * torch.ones(3), 0.1, 0.5)
        assert passed.tolist() == [True, False, False]
