"""Whether the papers' ways of picking pseudo boxes work, judged by the boxes that `fewbox split` hid.

python benchmarks/mechanisms.py RUN hidden.json [--images 400]

The student and the teacher are those of the run's checkpoint, and see the views that they saw in training.
"""

import argparse
import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from fewbox.batches import BoxBatch, to_floats
from fewbox.data.prepare import with_classes
from fewbox.data.read import read_dataset
from fewbox.data.stores import ImageStore
from fewbox.data.streams import Stream
from fewbox.detectors.regions.coding import apply_edge_deltas
from fewbox.geometry import iou, take
from fewbox.hardware import Hardware
from fewbox.inference.model import Model
from fewbox.methods.base import Step
from fewbox.methods.pseudo_boxes import choose, pseudo_label, teacher_boxes
from fewbox.methods.strong_weak import teacher_grades
from fewbox.methods.unbiased_teacher_v2 import edge_scores, learnt_edges
from fewbox.stored import read_tensors, to_settings
from fewbox.training.config import inherited, read_config
from fewbox.training.folder import RunFolder
from fewbox.training.inputs import gather_inputs

CORRECT_IOU = 0.5
Samples = dict[str, Tensor]  # the values whose mean is each figure


def steps(folder: RunFolder, hidden: Path, images: int) -> Iterator[Step]:
    """Training steps whose unlabeled images carry their true boxes."""
    settings = to_settings(read_config(folder.config), folder.config)
    hardware, saved = Hardware.choose(precision="fp32"), read_tensors(folder.checkpoint)

    def part(prefix: str) -> dict[str, Tensor]:
        found = {name: value for name, value in saved.items() if name.startswith(prefix)}
        return {name.removeprefix(prefix): value.to(hardware.device) for name, value in found.items()}

    model = Model.load(folder.model, hardware)
    student, teacher, memory = copy.deepcopy(model.detector), model.detector, part("memory/")
    student.load_state_dict(part("student/"))
    teacher.load_state_dict(part("teacher/"))
    inputs = gather_inputs(settings, inherited(settings.init)[1])
    rates = torch.from_numpy(inputs.boxes_per_image()).float().to(hardware.device)
    samples, batch = with_classes(read_dataset(hidden), model.classes).samples, settings.unlabeled_batch
    stream = Stream(samples, batch, (0, 0), len(rates), settings, ImageStore(settings, model.white_level))
    for number in range(max(1, min(images, len(samples)) // batch)):
        views = stream.views(number).to(hardware.device)
        views = replace(views, weak=to_floats(views.weak))
        yield Step(settings, student, teacher, {"unlabeled": views}, 1, rates, memory, lambda sums: sums)


def nearest_truth(step: Step, found: BoxBatch) -> tuple[Tensor, Tensor]:
    """Each box's best IoU with a true box of its class, and that box."""
    truth = step.views["unlabeled"].targets.boxes
    alike = truth.present[:, None] & (found.labels[:, :, None] == truth.labels[:, None])
    best, index = (iou(found.boxes[:, :, None], truth.boxes[:, None]) * alike).max(-1)
    return best, take(truth.boxes, index)


def listening(step: Step) -> Samples:
    """Over the edges that the student predicts for those pseudo boxes that stand for a true one."""
    student, views, pseudo = step.student, step.views["unlabeled"], step.settings.pseudo
    candidates = step.ask_teacher(views.weak)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=RunFolder, help="a run of unbiased-teacher-v2 or strong-weak")
    parser.add_argument("hidden", type=Path)
    parser.add_argument("--images", type=int, default=400)
    arguments = parser.parse_args()
    method = read_config(arguments.run.config)["method"]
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
