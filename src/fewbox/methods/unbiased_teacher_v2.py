"""Unbiased Teacher v2 (Liu, Ma and Kira, 2022): pseudo boxes for classes, Listen2Student for edges."""

from dataclasses import replace

from torch import Tensor

from fewbox.detectors.base import Edges, HasUncertainEdges, Loss, Losses
from fewbox.detectors.suppression import Candidates
from fewbox.methods.base import Method, Step, weigh
from fewbox.methods.pseudo_boxes import choose, pseudo_label, teacher_boxes
from fewbox.methods.supervised import supervised_beside
from fewbox.methods.teaching import teacher_and_student, weighted_total
from fewbox.settings.common import PseudoSettings


def teacher_sure_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The authors' code: the teacher is surer of an edge than the student, and is sure."""
    return (teacher + margin < student) & (teacher < sure)


def paper_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The paper: the teacher is surer of an edge than the student, and the student is unsure."""
    return (teacher + margin <= student) & (student > sure)


def learnt_edges(edges: Edges, pseudo: PseudoSettings) -> Tensor:
    """(B, P, 4) the edges of pseudo boxes that the student learns."""
    matched = edges.matched[..., None].expand_as(edges.target)
    if pseudo.box_loss == "confidence":
        return matched
    gate = paper_gate if pseudo.gate == "paper" else teacher_sure_gate
    return matched & gate(edges.target_uncertainty, edges.uncertainty.detach(), pseudo.margin, pseudo.sure)


def listen2student(edges: Edges, learnt: Tensor) -> Loss:
    """L1 between the student's and the teacher's edges."""
    total = ((edges.predicted - edges.target).abs() * learnt).sum()
    return Loss(total, learnt.sum() if edges.count is None else edges.count)


def edge_scores(candidates: Candidates) -> Tensor:
    """(B, P, K) the geometric mean of class probability and the mean certainty of the edges."""
    return (candidates.class_scores * (1 - candidates.uncertainty).mean(-1, keepdim=True)).sqrt()


def mutual_learning(step: Step) -> Losses:
    pseudo, student, views = step.settings.pseudo, step.student, step.views["unlabeled"]
    assert isinstance(student, HasUncertainEdges)
    candidates = step.ask_teacher(views.weak)
    targets = pseudo_label(step, candidates)
    labeled, outputs = supervised_beside(step, views.strong)
    matches = student.match(outputs, targets)
    unlabeled = weigh(student.losses(matches), classes=1, boxes=0)

    if pseudo.box_loss != "none":
        if pseudo.edge_set:
            found = teacher_boxes(step, candidates.ranked_by(edge_scores(candidates)))
            matches = student.match(outputs, replace(targets, boxes=choose(step, found, "edge_scores")))
        edges = student.edges(matches)
        learnt = learnt_edges(edges, pseudo)
        step.note("gate_share", learnt.sum(), 4 * edges.matched.sum())
        unlabeled["box"] = listen2student(edges, learnt)
    return weighted_total(labeled, unlabeled, pseudo)


UNBIASED_TEACHER_V2 = Method(teacher_and_student(mutual_learning), needs=HasUncertainEdges)
