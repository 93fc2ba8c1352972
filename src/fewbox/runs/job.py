"""What a run folder asks for, and how far it has come. Needs no torch, so mistakes show at once."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewbox.config.layers import Layer, Request, stack
from fewbox.core import ranks
from fewbox.core.stored import model_file, read_facts
from fewbox.datasets.files import read_json
from fewbox.datasets.training_data import Origin, TrainingData, read_training_data
from fewbox.runs.config_file import read_config
from fewbox.runs.fingerprint import refuse_changed_data, remembered
from fewbox.runs.folder import RunFolder
from fewbox.runs.migration import origin_that_saw_held_out
from fewbox.runs.record import Callback
from fewbox.runs.signals import StopRequest

log = logging.getLogger(__name__)

DEFAULT_TIME = "15m"
REQUEST = "request"  # the step that keeps what a run began with, but for its paths, which may move


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    request: Request
    inherited: Layer  # settings from the model of --init
    data: TrainingData
    checkpoint: dict[str, Any]  # its facts; empty before the first
    metrics: dict[str, Any]  # empty until the run has ended or was stopped
    started: float  # by `time.monotonic`
    stop: StopRequest
    callback: Callback | None = None


def open_job(folder: RunFolder, started: float, stop: StopRequest) -> Job:
    def read() -> tuple[Layer, dict[str, Any], dict[str, Any]]:
        if folder.request.exists():
            return read_config(folder.request)[0], {}, {}
        facts = read_facts(folder.checkpoint, "checkpoint") if folder.checkpoint.exists() else {}
        metrics = (
            read_json(folder.metrics, dict, "a run's metrics") if facts and folder.metrics.exists() else {}
        )
        return read_config(folder.config)[0], facts, metrics

    given, checkpoint, metrics = ranks.on_writer(read)
    if not given.get("time") and not given.get("steps"):
        log.info("No budget was given, so this run takes %s. --time or --steps sets another.", DEFAULT_TIME)
    request = Request(stack({"time": DEFAULT_TIME}, given))
    if not checkpoint:
        inherited, origin = handed_down(request.settings.init)
        data = read_training_data(request.settings, origin)
        return Job(folder, request, inherited, data, {}, {}, started, stop)
    inherited = checkpoint["record"].get("results", {}).get(REQUEST, {})
    data = read_training_data(request.settings, remembered(folder).origin)
    refuse_changed_data(folder, data)
    if checkpoint["format"] == 1 and (seen := origin_that_saw_held_out(folder, checkpoint["record"], data)):
        data = read_training_data(request.settings, seen)
    return Job(folder, request, inherited, data, checkpoint, metrics, started, stop)


def handed_down(init: str | None) -> tuple[Layer, Origin]:
    """The settings of the model to start from, and what else a run needs to know of it."""
    if not init:
        return {}, Origin()
    facts = read_facts(model_file(Path(init)), "model")
    if (settings := facts["settings"])["detector"] == "classifier":  # only its backbone is of use
        return {"backbone": settings["backbone"], "network": {"weights": "random"}}, Origin(
            facts["trained_on"]
        )
    tiles = {"tile_size": facts["source_size"]} if facts.get("tile_overlap") else {}
    return settings | tiles, Origin(facts["trained_on"], facts["tree"], facts["threshold"])
