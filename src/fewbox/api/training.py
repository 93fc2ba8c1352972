"""Training, and going on with a run."""

import shlex
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewbox.api import PathLike
from fewbox.errors import InputError, Interrupted
from fewbox.settings.layers import Layer
from fewbox.stored import to_settings
from fewbox.terminal import show_logs
from fewbox.training import ranks
from fewbox.training.config import inherited, read_config, requested
from fewbox.training.fingerprint import remembered
from fewbox.training.folder import RunFolder, launcher
from fewbox.training.inputs import gather_inputs
from fewbox.training.signals import StopRequest, stop_requests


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
    **settings: Any,
) -> Run:
    """Train a detector into the folder `out`, or go on with the run in `resume`.

    Each field of `fewbox.settings.Settings` is an argument, and each of its groups a dict:
    `train(labeled="labels.json", out="run", time="15m", optimizer={"lr": 5e-4})`.
    """
    started = time.monotonic()
    show_logs()
    if resume is not None and (out or preset or config or overwrite or settings):
        raise InputError("--resume takes no other settings: a run goes on as its config.yaml says.")
    if not (path := resume or out):
        raise InputError("Give --out RUN, the folder to write to, or --resume RUN.")
    folder = RunFolder(path)
    if resume and not folder.config.is_file():
        raise InputError(f"{resume} holds no run: it has no config.yaml. Start one with --labeled and --out.")
    given = {} if resume else requested(settings, Path(config) if config else None, preset)

    with ranks.joined(), stop_requests() as stop, ExitStack() as held:
        launchers = ranks.gather(launcher())
        is_new = not resume and not ranks.on_writer(lambda: folder.was_started_by(launchers))
        ranks.on_writer(
            lambda: held.enter_context(folder.claimed(given, overwrite) if is_new else folder.locked())
        )
        metrics = _run(given if is_new else read_config(folder.config), folder, is_new, started, stop)
    if not metrics or metrics["stopped"] == stop.cause:
        raise Interrupted(f"Stopped. To go on: fewbox train --resume {shlex.quote(str(folder.path))}")
    if metrics["stopped"]:
        raise InputError(
            f"Training stopped at step {metrics['steps']}: {metrics['stopped']}. {folder.model} is the last "
            "good model. Try a lower --optimizer.lr, or --precision fp32."
        )
    return Run(folder.path, metrics)


def _run(given: Layer, folder: RunFolder, is_new: bool, started: float, stop: StopRequest) -> dict[str, Any]:
    """The run's metrics; none if it was stopped before its settings were chosen."""
    resumes = not is_new and ranks.on_writer(folder.checkpoint.exists)
    architecture, origin = ({}, remembered(folder).origin) if resumes else inherited(given.get("init"))
    inputs = gather_inputs(to_settings(given, "Settings"), origin)

    # Mistakes in the settings and the data have been answered without the seconds that torch takes to load.
    from fewbox.report.page import write_report
    from fewbox.training import run
    from fewbox.training.choices import paired

    if not (trainer := run.set_up(paired(given, architecture), inputs, folder, started, resumes, stop)):
        return {}
    if not resumes:
        ranks.on_writer(lambda: run.write_start(trainer, folder))
    launchers = ranks.gather(launcher())
    ranks.on_writer(lambda: folder.note_launchers(launchers))
    outcome = run.train(trainer, folder, stop)
    ranks.on_writer(
        lambda: write_report(
            folder.report,
            title=folder.path.resolve().name,
            truth=outcome.truth,
            found=outcome.found,
            threshold=trainer.model.threshold,
            white_level=inputs.white_level,
            run=outcome.metrics,
            pseudo=outcome.pseudo,
        )
    )
    return outcome.metrics


def pretrain(
    class_folders: PathLike,
    /,
    *,
    out: PathLike,
    backbone: str | None = None,
    tree: PathLike | None = None,
    image_size: int = 224,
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
    settings: Layer = {name: value for name, value in flags.items() if value is not None}
    settings |= {
        "labeled": class_folders,
        "detector": "classifier",
        "method": "pretrain",
        "image_size": 2 * image_size,
    }
    if backbone == "darknet19":  # no weights are published for it, and making some is what was asked for
        settings["network"] = {"weights": "random"}
    return train(out=out, config=config, overwrite=overwrite, **settings)
