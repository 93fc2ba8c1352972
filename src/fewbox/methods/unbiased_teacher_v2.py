"""Unbiased Teacher v2 (Liu, Ma and Kira, 2022): pseudo-labels for classes, Listen2Student for edges."""

from dataclasses import replace

from torch import Tensor

from fewbox.config.common import PseudoSettings
from fewbox.core.batches import Targets
from fewbox.loading.mixing import mix_views
from fewbox.methods.base import Method, Step, weigh, weighted_total
from fewbox.methods.supervised import supervised_beside
from fewbox.methods.teacher import TEACHER_SETTINGS, choose, pseudo_label, student_view, teacher_boxes
from fewbox.models.base import Edges, HasUncertainEdges, Loss, Losses
from fewbox.models.suppression import Candidates


def teacher_sure_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The authors' code: the teacher is surer of an edge than the student, and is sure."""
    return (teacher + margin < student) & (teacher < sure)


def paper_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The paper: the teacher is surer of an edge than the student, and the student is unsure."""
    return (teacher + margin <= student) & (student > sure)


def relative_gate(teacher: Tensor, student: Tensor, margin: float, sure: float) -> Tensor:
    """The margin holds for a student's δ of `sure`, and scales with it. So the errors may be of any size."""
    return sure * teacher < (sure - margin) * student


GATES = {"teacher-sure": teacher_sure_gate, "paper": paper_gate, "relative": relative_gate}


def learnt_edges(edges: Edges, pseudo: PseudoSettings) -> Tensor:
    """(B, P, 4) the edges of pseudo-labels that the student learns."""
    matched = edges.matched[..., None].expand_as(edges.target)
    if pseudo.box_loss == "confidence":
        return matched
    gate = GATES[pseudo.gate]
    return matched & gate(edges.target_uncertainty, edges.uncertainty.detach(), pseudo.margin, pseudo.sure)


def listen2student(edges: Edges, learnt: Tensor) -> Loss:
    """L1 between the student's and the teacher's edges."""
    total = ((edges.predicted - edges.target).abs() * learnt).sum()
    return Loss(total, learnt.sum() if edges.count is None else edges.count)


def edge_scores(candidates: Candidates) -> Tensor:
    """(B, P, K) the geometric mean of class probability and the mean certainty of the edges."""
    return (candidates.class_scores * (1 - candidates.uncertainty).mean(-1, keepdim=True)).sqrt()


def edge_set(step: Step, candidates: Candidates, targets: Targets) -> Targets:
    """The second set of pseudo-labels, from which only edges are learnt."""
    found = teacher_boxes(step, candidates.ranked_by(edge_scores(candidates)))
    return replace(targets, boxes=choose(step, found, "edge_scores"))


def mutual_learning(step: Step) -> Losses:
    pseudo, student = step.settings.pseudo, step.student
    assert isinstance(student, HasUncertainEdges)
    step = step.with_partners("unlabeled", 0, pseudo.mixup)
    views = step.views["unlabeled"]
    candidates = step.teacher_candidates(views.weak)
    targets = pseudo_label(step, candidates)
    images, taught = student_view(step, targets, 0, pseudo.mixup)
    labeled, outputs = supervised_beside(step, images)
    matches = student.match(outputs, taught)
    unlabeled = weigh(student.losses(matches), classes=1, boxes=0)

    if pseudo.box_loss != "none":
        if pseudo.edge_set:
            _, taught = mix_views(views, views.weak, edge_set(step, candidates, targets), 0, pseudo.mixup)
            matches = student.match(outputs, taught)
        edges = student.edges(matches)
        learnt = learnt_edges(edges, pseudo)
        step.log("gate_share", learnt.sum(), 4 * edges.matched.sum())
        unlabeled["box"] = listen2student(edges, learnt)
    return weighted_total(labeled, unlabeled, pseudo)


UNBIASED_TEACHER_V2 = Method(
    mutual_learning,
    reads=f"{TEACHER_SETTINGS} pseudo.select_by pseudo.box_weight pseudo.box_loss pseudo.gate pseudo.margin "
    "pseudo.sure pseudo.edge_set pseudo.mask pseudo.mixup",
    needs=HasUncertainEdges,
    defaults={
        "pseudo": {
            "class_weight": 2.0,
            "box_weight": 1.0,
            "gate": "relative",
            "mask": 0.5,
            "mixup": 0.5,
        }
    },
    by_detector={"faster-rcnn": {"faster_rcnn": {"focal_gamma": 1.5}, "pseudo": {"total": "sum"}}},
)
