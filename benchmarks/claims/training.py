"""Training and scoring one arm, with the settings and the loop of `fewbox train`."""

import json
import math
import statistics
import time
import timeit
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from claims.arms import UNBOXED, Arm
from common import DATA_SETS
from mechanisms import Judge, as_unlabeled

from fewbox.api.tree import choose_senses
from fewbox.classes.tree import fitted
from fewbox.classes.wordnet import word_tree
from fewbox.config.layers import Layer, Request, merge
from fewbox.core.hardware import Hardware
from fewbox.core.outputs import write_text
from fewbox.core.stored import read_tensors, write_tensors
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.read import read_dataset
from fewbox.datasets.split import split_dataset
from fewbox.datasets.training_data import Origin, TrainingData, spread
from fewbox.evaluation.scores import score
from fewbox.loading.reader import ImageReader
from fewbox.methods.base import weighted_total
from fewbox.methods.supervised import supervised_beside
from fewbox.methods.teacher import student_view
from fewbox.predictors.model import Model
from fewbox.recipes.papers import settings_for
from fewbox.recipes.table import METHODS
from fewbox.runs.first_weights import first_detector
from fewbox.training.trainer import Phase, Position, Trainer

CACHE_BYTES = 2**31  # all of voc07
CURVE_POINTS = 5


@cache
def voc07():
    train, (val,) = DATA_SETS["voc07"]
    return read_dataset(train), read_dataset(val)


@cache
def split_of(fraction, seed):
    return split_dataset(voc07()[0], fraction, seed)


@cache
def reader_for(hardware, longest):
    return ImageReader(hardware, None, longest, CACHE_BYTES)


def data_for(arm: Arm) -> tuple[TrainingData, list[Sample]]:
    """The arm's data, and its unlabeled images with their hidden boxes."""
    (labeled, hidden), tagged = split_of(arm.fraction, arm.split), []
    classes, boxed = labeled.classes, labeled.samples
    if arm.tags:
        unboxed = {classes.index(name) for name in UNBOXED}
        declared, shown = frozenset(range(len(classes))) - unboxed, [unboxed & {*s.labels} for s in boxed]
        pairs = list(zip(boxed, shown, strict=True))
        tagged = [
            Sample(s.path, Kind.TAGGED, s.width, s.height, tags=(*map(int, own),)) for s, own in pairs if own
        ]
        boxed = [replace(sample, declared=declared) for sample, own in pairs if not own]
    tree = fitted(word_tree(choose_senses(list(classes))), classes, "WordNet").to_json() if arm.tree else None
    paths = [sample.path for sample in hidden.samples]
    data = TrainingData(classes, boxed, [], False, paths, tagged, None, tree, Origin())
    return data, as_unlabeled(hidden.samples)


def new_model(arm: Arm, data: TrainingData, steps: int, flags: Layer) -> Model:
    request = Request(merge(arm.settings, {"steps": steps, "seed": arm.split}, flags))
    hardware = Hardware.choose(request.settings.device, request.settings.precision)
    run = SimpleNamespace(request=request, data=data, hardware=hardware, step=lambda _, compute: compute())
    settings = settings_for(run, METHODS[request.settings.method][1])
    longest = math.ceil(settings.image_size * max(settings.augment.scale) * max(settings.augment.zoom))
    detector = hardware.place(first_detector(settings, data, hardware)).eval()
    return Model(detector, settings, hardware, reader=reader_for(hardware, longest))


def labels_in_place_of_pseudo_labels(step):
    """The control: the batches, views and weights of a method with a teacher, from the labels alone."""
    pseudo = step.settings.pseudo
    images, targets = student_view(step, step.views["unlabeled"].targets, 0, pseudo.mixup)
    labeled, outputs = supervised_beside(step, images)
    return weighted_total(labeled, step.student.losses(step.student.match(outputs, targets)), pseudo)


def renamed(tensors, names):
    """The optimizer's state is by number, and an arm may lack some of its burn-in's parameters."""
    parts = ((key.split("/"), value) for key, value in tensors.items())
    return {
        "/".join([group, names[first], *rest] if group == "optimizer" else [group, first, *rest]): value
        for (group, first, *rest), value in parts
        if group != "optimizer" or first in names
    }


def parameter_names(trainer):
    names = {parameter: name for name, parameter in trainer.student.named_parameters()}
    ordered = (parameter for group in trainer.optimizer.param_groups for parameter in group["params"])
    return {str(number): names[parameter] for number, parameter in enumerate(ordered)}


def scores_of(model, images, size=None):
    truth = replace(voc07()[1], samples=spread(voc07()[1].samples, images))
    sized = replace(model.settings, image_size=size or model.settings.image_size)
    return score(truth, list(replace(model, settings=sized, reader=None).detect(truth.samples))).to_json()


def state_file(out: Path, arm: Arm) -> Path:
    return out / "burn-ins" / f"{arm.name}.safetensors"


def train(arm: Arm, out: Path, steps: int, images: int, flags: Layer) -> None:
    """Writes the arm's result, and for a burn-in all that its arms go on from."""
    started, (numbers, total), (data, hidden) = time.monotonic(), arm.steps(steps), data_for(arm)
    model = new_model(arm, data, total, flags)
    trainer = Trainer(model, torch.from_numpy(data.boxes_per_image()).float())
    names = parameter_names(trainer)
    if arm.burn_in:
        numbered = {name: number for number, name in names.items()}
        trainer.load_state_dict(renamed(read_tensors(state_file(out, arm.burn_in)), numbered))

    losses, judge = METHODS[model.settings.method][1].losses, None
    sources = {"labeled": data.labeled} | ({"tagged": data.tagged} if data.tagged else {})
    if arm.control:
        losses, sources["unlabeled"] = labels_in_place_of_pseudo_labels, data.labeled
    elif model.settings.method != "supervised":
        losses = judge = Judge(losses)
        sources["unlabeled"] = hidden
        trainer.ema.update(1)  # the teacher starts as the student
    phase = Phase("after" if arm.burn_in else "first", losses, sources)

    began, failures = time.monotonic(), 0
    sums = [defaultdict(lambda: np.zeros(2)) for _ in range(CURVE_POINTS)]
    positions = [Position(at / len(numbers), number / total, 1 / total) for at, number in enumerate(numbers)]
    for values, position in zip(trainer.train(phase, 0, positions), positions, strict=True):
        failures += values is None
        for name, pair in (values or {}).items():
            sums[int(position.phase * CURVE_POINTS)][name] += pair
    trained = time.monotonic()

    if arm.until < 1:
        state_file(out, arm).parent.mkdir(exist_ok=True)
        write_tensors(state_file(out, arm), "checkpoint", renamed(trainer.state_dict(), names), {})
    teacher, device = replace(model, detector=trainer.teacher.eval()), model.hardware.device
    result = {
        "steps": [numbers.start, numbers.stop],
        "scores": scores_of(teacher, images),
        "sizes": {size: scores_of(teacher, images, size)["AP50"] for size in arm.sizes},
        "judged": judge.summary() if judge else None,
        "curves": [{name: round(a / max(b, 1), 5) for name, (a, b) in own.items()} for own in sums if own],
        "non_finite_steps": failures,
        "seconds_per_step": (trained - began) / len(numbers),
        "seconds": time.monotonic() - started,
        "hardware": f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type}, "
        f"{model.hardware.precision}, torch {torch.__version__}",
        "settings": asdict(model.settings),
    }
    write_text(out / f"{arm.name}.json", json.dumps(result))


@torch.inference_mode()
def time_on_cpu(arm: Arm, path: Path) -> None:
    """Writes the images a second at each of the arm's sizes: one 4:3 image at a time, from random weights."""
    model = new_model(arm, data_for(arm)[0], 1, {"device": "cpu", "network": {"weights": "random"}})
    speeds = {"threads": torch.get_num_threads(), "precision": model.hardware.precision}
    for size in arm.sizes:
        sized = replace(model, settings=replace(model.settings, image_size=size), reader=None)
        image = np.zeros((size * 3 // 4, size, 3), np.uint8)
        speeds[str(size)] = 1 / statistics.median(
            timeit.repeat(partial(sized.predict, image), number=1, repeat=21)
        )
    write_text(path, json.dumps(speeds))
