"""Whether the papers' ways of picking pseudo-labels work, judged by the boxes that `fewbox split` hid.

python benchmarks/mechanisms.py RUN hidden.json [--images 400]

The student and the teacher are those of the run's checkpoint, and see the views that they saw in training.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import iou, take
from fewbox.core.hardware import Hardware
from fewbox.core.stored import read_tensors
from fewbox.datasets.prepare import with_classes
from fewbox.datasets.read import read_dataset
from fewbox.datasets.training_data import read_training_data
from fewbox.methods.base import Step
from fewbox.methods.strong_weak import teacher_grades
from fewbox.methods.supervised import supervised_losses
from fewbox.methods.teacher import choose, pseudo_label, teacher_boxes
from fewbox.methods.unbiased_teacher_v2 import edge_scores, learnt_edges
from fewbox.models.regions.coding import apply_edge_deltas
from fewbox.predictors.model import Model
from fewbox.runs.config_file import read_config
from fewbox.runs.fingerprint import remembered
from fewbox.runs.folder import RunFolder
from fewbox.training.trainer import Phase, Trainer

CORRECT_IOU = 0.5
Samples = dict[str, Tensor]  # the values whose mean is each figure


def steps(folder: RunFolder, hidden: Path, images: int) -> Iterator[Step]:
    """Training steps whose unlabeled images carry their true boxes."""
    settings = to_settings(read_config(folder.config)[0], folder.config)
    model = replace(Model.load(folder.model, Hardware.choose(precision="fp32")), settings=settings)
    for parameter in model.detector.parameters():
        parameter.requires_grad_()  # so that the student and the teacher share none
    data = read_training_data(settings, remembered(folder).origin)
    trainer = Trainer(model, torch.from_numpy(data.boxes_per_image()).float())
    saved = read_tensors(folder.checkpoint)
    trainer.load_state_dict({name: each for name, each in saved.items() if not name.startswith("optimizer/")})
    samples, batch = with_classes(read_dataset(hidden), model.classes).samples, settings.unlabeled_batch
    loader = trainer.loader(Phase("judged", supervised_losses, {"unlabeled": samples}))
    for number in range(max(1, min(images, len(samples)) // batch)):
        yield trainer.step_for({"unlabeled": loader.views("unlabeled", number, range(batch))}, 1)


def nearest_truth(step: Step, found: BoxBatch) -> tuple[Tensor, Tensor]:
    """Each box's best IoU with a true box of its class, and that box."""
    truth = step.views["unlabeled"].targets.boxes
    alike = truth.present[:, None] & (found.labels[:, :, None] == truth.labels[:, None])
    best, index = (iou(found.boxes[:, :, None], truth.boxes[:, None]) * alike).max(-1)
    return best, take(truth.boxes, index)


def listening(step: Step) -> Samples:
    """Over the edges that the student predicts for those pseudo-labels that stand for a true one."""
    student, views, pseudo = step.student, step.views["unlabeled"], step.settings.pseudo
    candidates = step.teacher_candidates(views.weak)
    targets = pseudo_label(step, candidates)
    if pseudo.edge_set:
        found = teacher_boxes(step, candidates.ranked_by(edge_scores(candidates)))
        targets = replace(targets, boxes=choose(step, found, "edge_scores"))
    matches = student.match(student(views.strong), targets)
    edges = student.edges(matches)
    if step.settings.detector == "fcos":
        taught, own = matches.boxes, matches.outputs.boxes
    else:
        taught, own = matches.heads[0].boxes, apply_edge_deltas(matches.regions, edges.predicted)
    overlap, truth = nearest_truth(step, taught)
    nearer = (taught.boxes - truth).abs() < (own - truth).abs()
    judged = (edges.matched & (overlap >= CORRECT_IOU))[..., None].expand_as(nearer)
    passed = learnt_edges(edges, replace(pseudo, box_loss="listen2student"))
    return {
        "Edges that pass the gate": passed[judged],
        "The teacher is nearer the truth: all edges": nearer[judged],
        "The teacher is nearer the truth: those that pass": nearer[judged & passed],
    }


def grading(step: Step) -> Samples:
    boxes = teacher_grades(step)
    overlap, _ = nearest_truth(step, boxes)
    kinds = {
        "Clean": boxes.clean,
        "Dirty": boxes.dirty,
        "Dirty by score": boxes.dirty & boxes.agreed,
        "Dirty by agreement": boxes.dirty & boxes.confident,
    }
    samples = {f"{name}: precision at IoU 0.5": overlap[kind] >= CORRECT_IOU for name, kind in kinds.items()}
    return samples | {f"{name}: IoU with the truth": overlap[kind] for name, kind in kinds.items()}


MEASURES = {"unbiased-teacher-v2": listening, "strong-weak": grading}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=RunFolder, help="a run of unbiased-teacher-v2 or strong-weak")
    parser.add_argument("hidden", type=Path)
    parser.add_argument("--images", type=int, default=400)
    arguments = parser.parse_args()
    method = read_config(arguments.run.config)[0]["method"]
    if method not in MEASURES:
        parser.error(f"{method} has neither a gate nor two heads")

    torch.manual_seed(0)
    figures = defaultdict(list)
    for step in steps(arguments.run, arguments.hidden, arguments.images):
        for name, values in MEASURES[method](step).items():
            figures[name] += values.tolist()
    print("| Figure | Mean | Count |\n|---|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {f'{fmean(values):.3f}' if values else 'none'} | {len(values)} |")


if __name__ == "__main__":
    main()
