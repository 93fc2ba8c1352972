"""Unbiased Teacher v2 (Liu, Ma and Kira, 2022): pseudo-labels for classes, Listen2Student for edges."""

from dataclasses import replace

from torch import Tensor

from fewbox.config.common import PseudoSettings
from fewbox.methods.base import Method, Step, weigh, weighted_total
from fewbox.methods.supervised import supervised_beside
from fewbox.methods.teacher import TEACHER_SETTINGS, choose, pseudo_label, teacher_boxes
from fewbox.models.base import Edges, HasUncertainEdges, Loss, Losses
from fewbox.models.suppression import Candidates


def teacher_sure_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The authors' code: the teacher is surer of an edge than the student, and is sure."""
    return (teacher + margin < student) & (teacher < sure)


def paper_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The paper: the teacher is surer of an edge than the student, and the student is unsure."""
    return (teacher + margin <= student) & (student > sure)


def learnt_edges(edges: Edges, pseudo: PseudoSettings) -> Tensor:
    """(B, P, 4) the edges of pseudo-labels that the student learns."""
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
    candidates = step.teacher_candidates(views.weak)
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
        step.log("gate_share", learnt.sum(), 4 * edges.matched.sum())
        unlabeled["box"] = listen2student(edges, learnt)
    return weighted_total(labeled, unlabeled, pseudo)


UNBIASED_TEACHER_V2 = Method(
    mutual_learning,
    reads=f"{TEACHER_SETTINGS} pseudo.select_by pseudo.box_weight pseudo.box_loss pseudo.gate pseudo.margin "
    "pseudo.sure pseudo.edge_set",
    needs=HasUncertainEdges,
)
