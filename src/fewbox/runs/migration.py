"""A run that release 0.1.0 stopped goes on from its teacher, with the budget that was left."""

from dataclasses import asdict, replace
from typing import Any

from fewbox.config import Settings
from fewbox.core.stored import read_facts, read_tensors, write_tensors
from fewbox.datasets.duplicates import content_key
from fewbox.datasets.training_data import Origin, TrainingData
from fewbox.runs.config_file import write_config
from fewbox.runs.fingerprint import remember_data
from fewbox.runs.folder import RunFolder
from fewbox.runs.record import FIRST_WEIGHTS, REPORT_SECONDS, STORED, Record, Stage

EARLIER = "before the upgrade"


def origin_that_saw_held_out(folder: RunFolder, old: dict[str, Any], data: TrainingData) -> Origin | None:
    """The teacher as a model to start from, if it has trained on images that would be held out."""
    if not data.held_out or not folder.model.exists():
        return None
    facts, stages = read_facts(folder.model, "model"), {stage["name"] for stage in old["stages"]}
    if "labels alone" in stages:  # `auto` lists every image from the start, but trains on all only at the end
        saw = not stages.isdisjoint({"second round", "all labels"})
    else:
        saw = not {content_key(sample.path) for sample in data.val}.isdisjoint(facts["trained_on"])
    return replace(data.origin, trained_on=facts["trained_on"], threshold=facts["threshold"]) if saw else None


def upgrade(folder: RunFolder, old: dict[str, Any], settings: Settings, data: TrainingData) -> None:
    """`old` is the record of a checkpoint of format 1, which is replaced last."""
    steps, seconds = old["steps"], old["seconds"]
    tensors = read_tensors(folder.checkpoint)
    teacher = {
        name.removeprefix("teacher/"): each for name, each in tensors.items() if name.startswith("teacher/")
    }
    write_tensors(folder.step_file(FIRST_WEIGHTS), "step", teacher, {})
    remember_data(folder, data)
    write_config(folder.config, asdict(settings))
    span = (
        (steps, settings.steps) if settings.steps else (seconds, (settings.seconds or 0) - 2 * REPORT_SECONDS)
    )
    history = [point | {"stage": EARLIER} for point in old["history"]]
    results = {FIRST_WEIGHTS: STORED, "budget": span}
    record = Record(steps, seconds, {EARLIER: Stage(0, steps, seconds)}, results, history=history)
    write_tensors(folder.checkpoint, "checkpoint", {}, {"record": record})
