"""Training, and going on with a run."""

import json
import logging
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbox.api import PathLike
from fewbox.config.layers import Layer, merge, stack
from fewbox.config.parsing import look_up
from fewbox.core import ranks
from fewbox.core.errors import InputError, Interrupted
from fewbox.core.outputs import write_text
from fewbox.core.paths import quoted
from fewbox.core.stored import model_file
from fewbox.core.terminal import show_logs
from fewbox.recipes.presets import PRESETS
from fewbox.runs.config_file import checked, read_config, write_config
from fewbox.runs.folder import RunFolder, launcher
from fewbox.runs.job import Job, open_job
from fewbox.runs.record import Callback
from fewbox.runs.signals import stop_requests

if TYPE_CHECKING:
    from fewbox.runs.execution import Outcome

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: dict[str, Any]  # as in metrics.json

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train a detector into the folder `out`, or go on with the run in `resume`.

    Each field of `fewbox.config.Settings` is an argument, and each of its groups a dict:
    `train(labeled="labels.json", out="run", time="15m", optimizer={"lr": 5e-4})`.
    `callback` is called with a `fewbox.Update` as training goes on, and with each score.
    """
    started = time.monotonic()
    show_logs()
    if resume is not None and (out or preset or config or overwrite or settings):
        raise InputError("--resume takes no other settings: a run goes on as its config.yaml says.")
    if not (path := resume or out):
        raise InputError("Give --out RUN, the folder to write to, or --resume RUN.")
    folder, given = RunFolder(path), {}
    flags = checked(settings, "Settings")
    from_file, stored = read_config(Path(config)) if config else ({}, False)
    if not resume:
        given = stack(look_up(PRESETS, preset, "preset")() if preset else {}, from_file, flags)
        if not given.get("labeled"):
            raise InputError("There is nothing to train on. Give --labeled DATA.")
    elif not folder.config.is_file() and not folder.request.is_file():
        raise InputError(f"{resume} holds no run: it has no config.yaml. Start one with --labeled and --out.")

    with ranks.joined(), stop_requests() as stop, ExitStack() as held:
        launchers = ranks.gather(launcher())
        if not resume and not ranks.on_writer(lambda: folder.was_started_by(launchers)):
            inputs = [config or "", model_file(Path(given["init"])) if given.get("init") else ""]
            ranks.on_writer(lambda: folder.refuse(inputs, overwrite))
            if given.get("control"):
                ranks.on_writer(lambda: folder.control.refuse(inputs, overwrite))
            ranks.on_writer(lambda: held.enter_context(folder.claimed(given)))
        else:
            ranks.on_writer(lambda: held.enter_context(folder.locked()))
        ranks.on_writer(lambda: folder.note_launchers(launchers))
        typed = (flags, from_file) if stored else (merge(from_file, flags), {})
        metrics = _run(replace(open_job(folder, started, stop), callback=callback), *typed)
    if metrics["stopped"] == stop.cause:
        raise Interrupted(f"Stopped. To go on: fewbox train --resume {quoted(folder.path)}")
    if metrics["stopped"]:
        raise InputError(
            f"Training stopped at step {metrics['steps']}: {metrics['stopped']}. {folder.model} is the last "
            "good model. Try a lower --optimizer.lr, or --precision fp32."
        )
    return Run(folder.path, metrics)


def _run(job: Job, typed: Layer, stored: Layer) -> dict[str, Any]:
    """Begin the job, or go on with it. Gives its metrics."""
    folder, data, settings = job.folder, job.data, job.request.settings
    if job.metrics and not job.metrics["stopped"]:
        return job.metrics
    uses_others = data.tagged or (data.unlabeled and settings.method != "supervised")
    if settings.control and not (data.val and uses_others):
        raise InputError("--control needs images to score on, and unlabeled or tagged ones to learn from.")

    # Mistakes in the settings and the data have been answered without the seconds that torch takes to load.
    from fewbox.evaluation.intervals import compare
    from fewbox.recipes.table import control_for, run_job

    outcome = run_job(job, typed, stored)
    if settings.control and not outcome.metrics["stopped"]:
        log.info("Training the control, on the labels alone.")
        if not ranks.on_writer(folder.control.config.exists):
            ranks.on_writer(lambda: write_config(folder.control.request, control_for(outcome.asked)))
        control = run_job(second := open_job(folder.control, time.monotonic(), job.stop), {}, {})
        ranks.on_writer(lambda: _write(second, control))
        outcome.metrics["stopped"] = control.metrics["stopped"]
        if not control.metrics["stopped"]:
            gain = compare(outcome.truth, control.found, outcome.found)
            outcome.metrics["control"] = {"val": control.metrics["val"], "gain": asdict(gain)}
    ranks.on_writer(lambda: _write(job, outcome))
    for each in () if outcome.metrics["stopped"] else (folder.control, folder):
        ranks.on_writer(each.forget_steps)
    return outcome.metrics


def _write(job: Job, outcome: "Outcome") -> None:
    from fewbox.report.page import write_report

    write_report(
        job.folder.report,
        title=job.folder.path.resolve().name,
        truth=outcome.truth,
        found=outcome.found,
        threshold=outcome.metrics["threshold"],
        value_range=job.data.value_range,
        run=outcome.metrics,
        pseudo=outcome.pseudo,
    )
    write_text(
        job.folder.metrics, json.dumps(outcome.metrics, indent=1)
    )  # last: it says that the run is over


def pretrain(
    class_folders: PathLike,
    /,
    *,
    out: PathLike,
    backbone: str | None = None,
    tree: PathLike | None = None,
    image_size: int = 224,
    high_resolution: float | None = None,
    init: PathLike | None = None,
    val: PathLike | None = None,
    time: str | None = None,
    steps: int | None = None,
    batch: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
) -> Run:
    """Train a classifier, whose backbone `train --init` starts a detector from.

    Args:
        class_folders: One folder of images for each class, or a CSV file of tags.
        out: The folder to write the run to. `train --resume` goes on with it.
        backbone: A timm model, which starts from its published weights, or darknet19, from random ones.
        tree: A class tree, for one softmax over each set of siblings.
        image_size: The longest side in pixels. The last stage doubles it.
        high_resolution: That stage's share of the run, 0.15 by default. 0 leaves it out.
        init: A model to start from.
        val: Class folders to score on. By default, a part of the images is held out.
        time: The budget for the whole command, such as 90s, 15m or 2h.
        steps: The budget in steps.
        batch: Images in a step.
        seed: Decides the first weights, the order of images and their views.
        device: cpu, cuda or mps; by default the best one present.
        precision: fp32, bf16 or fp16; by default the fastest.
        config: A YAML file with any other settings of `train`.
        overwrite: Replace an existing run.
    """
    flags = {"backbone": backbone, "tree": tree, "init": init, "val": val, "time": time, "steps": steps}
    flags |= {"batch": batch, "seed": seed, "device": device, "precision": precision}
    given = flags | {"high_resolution": high_resolution}
    settings: Layer = {name: value for name, value in given.items() if value is not None}
    settings |= {
        "labeled": class_folders,
        "detector": "classifier",
        "method": "pretrain",
        "image_size": 2 * image_size,
    }
    if backbone == "darknet19":  # no weights are published for it, and making some is what was asked for
        settings["network"] = {"weights": "random"}
    return train(out=out, config=config, overwrite=overwrite, **settings)
