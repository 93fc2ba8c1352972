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
from fewbox.training.config import inherited, read_config, requested, stack
from fewbox.training.folder import RunFolder, launcher
from fewbox.training.inputs import gather_inputs


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: dict[str, Any]  # as in metrics.json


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
    if resume is not None:
        if out or preset or config or overwrite or settings:
            raise InputError("--resume takes no other settings: a run goes on as its config.yaml says.")
        folder = RunFolder(resume)
        if not folder.config.is_file():
            raise InputError(
                f"{resume} holds no run: it has no config.yaml. Start one with --labeled and --out."
            )
        return _run(read_config(folder.config), folder, started, fresh=False)
    if out is None:
        raise InputError("Give --out RUN, the folder to write to, or --resume RUN.")
    given, folder = requested(settings, Path(config) if config else None, preset), RunFolder(out)
    if not launcher():  # under torchrun the ranks decide together
        folder.refuse_existing(overwrite)
    return _run(given, folder, started, fresh=True, overwrite=overwrite)


def _run(given: Layer, folder: RunFolder, started: float, fresh: bool, overwrite: bool = False) -> Run:
    architecture, trained_on = inherited(given.get("init"))
    inputs = gather_inputs(to_settings(given, "Settings"), trained_on)

    # Mistakes in the settings and the data have been answered without the seconds that torch takes to load.
    from fewbox.report.page import write_report
    from fewbox.training import ranks, run
    from fewbox.training.loop import DIVERGED
    from fewbox.training.signals import stop_requests

    with ranks.joined(), ExitStack() as held:
        launchers = ranks.gather(launcher())
        fresh = fresh and not ranks.on_writer(
            lambda: folder.was_started_by(launchers) and folder.config.exists()
        )
        if fresh:
            ranks.on_writer(lambda: folder.refuse_existing(overwrite))
        ranks.on_writer(lambda: held.enter_context(folder.locked()))
        resumes = not fresh and ranks.on_writer(folder.checkpoint.exists)
        given = stack(architecture, given) if fresh else read_config(folder.config)
        trainer = run.set_up(given, inputs, folder, started, resumes)

        stop = held.enter_context(stop_requests())
        if fresh:  # only now, so that a mistake does not cost the run that was there
            ranks.on_writer(folder.clear)
        ranks.on_writer(lambda: folder.note_launchers(launchers))
        if not resumes:
            ranks.on_writer(lambda: run.write_start(trainer, folder))
        outcome = run.train(trainer, folder, stop)
        model, metrics = outcome.model, outcome.metrics
        ranks.on_writer(
            lambda: write_report(
                folder.report,
                title=folder.path.resolve().name,
                truth=outcome.truth,
                found=outcome.found,
                threshold=model.threshold,
                white_level=model.white_level,
                run=metrics,
                pseudo=outcome.pseudo,
            )
        )
    if metrics["stopped"] == DIVERGED:
        raise InputError(
            f"Training stopped at step {metrics['steps']}: {DIVERGED}. {folder.model} is the last good model. "
            "Try a lower --optimizer.lr, or --precision fp32."
        )
    if metrics["stopped"]:
        raise Interrupted(
            f"Stopped and saved. To go on: fewbox train --resume {shlex.quote(str(folder.path))}"
        )
    return Run(folder.path, metrics)
