"""Whether the papers' ways of picking pseudo-labels work, judged by the boxes that `fewbox split` hid.

    python benchmarks/mechanisms.py RUN hidden.json

It trains again from the run's config, and judges the teacher and the student as they are at every tenth step.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fewbox
from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import iou, take
from fewbox.datasets.dataset import Kind
from fewbox.datasets.prepare import with_classes
from fewbox.datasets.read import read_dataset
from fewbox.methods.strong_weak import teacher_boxes_and_quality, teacher_grades
from fewbox.methods.teacher import pseudo_label, student_view
from fewbox.methods.unbiased_teacher_v2 import edge_set, learnt_edges
from fewbox.models.regions.coding import apply_edge_deltas
from fewbox.recipes.table import METHODS
from fewbox.runs.config_file import read_config

CORRECT_IOU, STRICT_IOU = 0.5, 0.75
EVERY = 10  # steps
PERIODS = 4  # of the phase, each with its own figures


@dataclass(frozen=True)
class JudgedBoxes(BoxBatch):
    """Pseudo-labels with the nearest true box of their class, which follows them through masks and Mixup."""

    truth: Tensor  # (B, M, 4)
    overlap: Tensor  # (B, M) the IoU with it


def as_unlabeled(samples):
    """They keep their boxes, which the data loader moves with the pixels."""
    return [replace(sample, kind=Kind.UNLABELED) for sample in samples]


def overlaps(found, truth):
    """(B, M, T) IoU where the classes are the same."""
    alike = truth.present[:, None] & (found.labels[:, :, None] == truth.labels[:, None])
    return iou(found.boxes[:, :, None], truth.boxes[:, None]) * alike


def label_quality(found, taught, truth):
    """The values whose mean is each figure, for the boxes of a (B, M) mask."""
    table = overlaps(found, truth) * taught[..., None]
    best = table.amax(2)[taught]
    return {
        "boxes": taught.sum(1),
        "precision": best >= CORRECT_IOU,
        "recall": table.amax(1)[truth.is_target] >= CORRECT_IOU,
        "iou": best,
    }


def listening(step, truth):
    """The gate is judged on the edges of those pseudo-labels that stand for a true box."""
    student, pseudo = step.student, step.settings.pseudo
    candidates = step.teacher_candidates(step.views["unlabeled"].weak)
    targets = pseudo_label(step, candidates)
    values = label_quality(targets.boxes, targets.boxes.is_target, truth)
    targets = edge_set(step, candidates, targets) if pseudo.edge_set else targets
    overlap, index = overlaps(targets.boxes, truth).max(-1)
    boxes = JudgedBoxes(**vars(targets.boxes), truth=take(truth.boxes, index), overlap=overlap)
    images, targets = student_view(step, replace(targets, boxes=boxes), 0, pseudo.mixup)
    matches = student.match(student(images), targets)
    edges = student.edges(matches)
    if step.settings.detector == "fcos":
        taught, own = matches.boxes, matches.outputs.boxes
    else:
        taught, own = matches.heads[0].boxes, apply_edge_deltas(matches.regions, edges.predicted)
    nearer = (taught.boxes - taught.truth).abs() < (own - taught.truth).abs()
    judged = (edges.matched & (taught.overlap >= CORRECT_IOU))[..., None].expand_as(nearer)
    passed = learnt_edges(edges, replace(pseudo, box_loss="listen2student"))
    return values | {
        "gate": passed[judged],
        "teacher_nearer": nearer[judged],
        "teacher_nearer_passed": nearer[judged & passed],
        "teacher_uncertainty": edges.target_uncertainty[judged],
        "student_uncertainty": edges.uncertainty[judged],
    }


def grading(step, truth):
    found, quality = teacher_boxes_and_quality(step)
    boxes, own = teacher_grades(step, found, quality), step.settings.strong_weak
    as_published = replace(step.settings, strong_weak=replace(own, compare="proposal"))
    _, published = teacher_boxes_and_quality(replace(step, settings=as_published))
    confident = boxes.present & boxes.confident
    columns = boxes.labels, boxes.scores, quality, published, boxes.clean, overlaps(boxes, truth).amax(2)
    dirty = {f"dirty_{name}": values for name, values in label_quality(boxes, boxes.dirty, truth).items()}
    rows = {"confident": torch.stack([column.float() for column in columns], -1)[confident]}
    return label_quality(boxes, boxes.clean, truth) | dirty | rows


def at_equal_counts(rows):
    """Of the confident boxes, as many of each class as were clean: by score, and by either agreement."""
    labels, scores, quality, published, clean, overlap = rows.T
    figures = {"published_disagree": (published < 0.6).mean(), "confident": len(rows), "picked": clean.sum()}
    for name, values in {"score": scores, "agreement": quality, "published": published}.items():
        members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        best = [own[np.argsort(-values[own])[: int(clean[own].sum())]] for own in members]
        picked = overlap[np.concatenate(best)]
        if len(picked) and values.std() > 1e-4 and overlap.std():
            figures |= {
                f"by_{name}_precision": (picked >= CORRECT_IOU).mean(),
                f"by_{name}_strict": (picked >= STRICT_IOU).mean(),
                f"by_{name}_iou": picked.mean(),
            }
            figures[f"{name}_correlation"] = np.corrcoef(values, overlap)[0, 1]
    return figures | {"mean_agreement": quality.mean(), "mean_published": published.mean()}


MEASURES = {"unbiased-teacher-v2": listening, "strong-weak": grading}


class Judge:
    """A method's losses, for unlabeled images that carry their hidden boxes. The method never sees those."""

    def __init__(self, losses):
        self.losses, self.calls = losses, 0
        self.periods = [defaultdict(list) for _ in range(PERIODS)]

    def __call__(self, step):
        views, memory = step.views["unlabeled"], dict(step.memory)
        truth = views.targets.boxes
        blank = replace(views.targets, boxes=truth.map(lambda values: torch.zeros_like(values[:, :1])))
        blind = replace(views, targets=replace(blank, boxes=blank.boxes.where(blank.boxes.ignored)))
        step = replace(step, views=step.views | {"unlabeled": blind})
        losses, self.calls = self.losses(step), self.calls + 1
        if self.calls % EVERY == 1:  # afterwards, so that training draws the same random numbers
            with torch.no_grad():
                values = MEASURES[step.settings.method](replace(step, memory=memory, logged={}), truth)
            for name, own in values.items():
                self.periods[min(int(step.progress * PERIODS), PERIODS - 1)][name].append(own.float().cpu())
        return losses

    def summary(self):
        """The figures of each period."""
        summaries = []
        for period in filter(None, self.periods):
            values = {name: torch.cat(parts).numpy() for name, parts in period.items()}
            rows = values.pop("confident", ())
            figures = {name: own.mean() for name, own in values.items() if len(own)}
            figures |= at_equal_counts(rows) if len(rows) else {}
            summaries.append({name: round(float(value), 4) for name, value in figures.items()})
        return summaries


def judge_run(folder, hidden, out):
    """Train a run again into `out`, and give the figures of each period."""
    if (name := read_config(config := folder / "config.yaml")[0]["method"]) not in MEASURES:
        raise SystemExit(f"{name} has neither a gate nor two heads")
    recipe, method = METHODS[name]
    judge = Judge(method.losses)

    def with_hidden_boxes(run, method):
        fit, samples = run.fit, with_classes(read_dataset(hidden), run.data.classes).samples
        known = {sample.path: sample for sample in as_unlabeled(samples)}
        unlabeled = {"unlabeled": [known[path] for path in run.data.unlabeled if path in known]}

        def judged_fit(model, *phases, **options):
            return fit(
                model, *phases[:-1], replace(phases[-1], sources=phases[-1].sources | unlabeled), **options
            )

        run.fit = judged_fit
        return recipe(run, method)

    METHODS[name] = with_hidden_boxes, replace(method, losses=judge)
    fewbox.train(config=config, out=out, control=False)
    return judge.summary()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a run of unbiased-teacher-v2 or strong-weak")
    parser.add_argument("hidden", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        print(json.dumps(judge_run(arguments.run, arguments.hidden, out), indent=1))


if __name__ == "__main__":
    main()
