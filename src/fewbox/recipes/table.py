"""What `--method` names: a recipe, and the losses that it trains with."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace

from fewbox.config import Settings
from fewbox.config.layers import Layer, Request, flattened, stack
from fewbox.config.parsing import look_up
from fewbox.core.errors import InputError
from fewbox.methods.base import Method
from fewbox.methods.csd import CSD
from fewbox.methods.self_training import SELF_TRAINING
from fewbox.methods.soft_teacher import SOFT_TEACHER
from fewbox.methods.stac import STAC
from fewbox.methods.strong_weak import STRONG_WEAK
from fewbox.methods.supervised import CLASSIFICATION, SUPERVISED
from fewbox.methods.unbiased_teacher import UNBIASED_TEACHER
from fewbox.methods.unbiased_teacher_v2 import UNBIASED_TEACHER_V2
from fewbox.models import DETECTORS
from fewbox.predictors.model import Model
from fewbox.recipes import papers
from fewbox.recipes.auto import auto
from fewbox.runs.execution import Outcome, execute
from fewbox.runs.job import Job
from fewbox.runs.run import Run

log = logging.getLogger(__name__)

METHODS: dict[str, tuple[Callable[[Run, Method], Model], Method]] = {
    "auto": (auto, SELF_TRAINING),
    "supervised": (papers.supervised, SUPERVISED),
    "unbiased-teacher-v2": (papers.teacher_student, UNBIASED_TEACHER_V2),
    "strong-weak": (papers.two_heads, STRONG_WEAK),
    "unbiased-teacher": (papers.teacher_student, UNBIASED_TEACHER),
    "stac": (papers.offline_teacher, STAC),
    "csd": (papers.consistency, CSD),
    "soft-teacher": (papers.teacher_student, SOFT_TEACHER),
    "pretrain": (papers.pretrain, CLASSIFICATION),
}
# Only some methods read these.
METHOD_SETTINGS: tuple[str, ...] = ("pseudo.", "strong_weak.", "augment.cached_poses", "high_resolution")
METHOD_SETTINGS += ("tile_size", "second_backbone", "latency")


def run_job(job: Job, typed: Layer, stored: Layer) -> Outcome:
    """`typed` are the settings that the user wrote, and `stored` those from an earlier run's config."""
    request = with_detector(job.request, job.inherited)
    refuse_unread(typed, stored, request.settings)
    recipe, method = METHODS[request.settings.method]
    return execute(lambda run: recipe(run, method), replace(job, request=request))


def control_for(asked: Layer) -> Layer:
    """The settings of a run that differs from the one asked for only in having no images without boxes."""
    method = "auto" if asked.get("method", "auto") == "auto" else "supervised"
    return asked | {"method": method, "unlabeled": ["none"], "tagged": None, "control": False}


def with_detector(request: Request, inherited: Layer) -> Request:
    """Put the settings of `--init` under those given, and settle on a detector that the method can train."""
    name = request.settings.method
    _, method = look_up(METHODS, name, "method")
    able = [key for key, detector in DETECTORS.items() if issubclass(detector, method.needs)]
    needed = {group: values for group, values in method.defaults.items() if group in inherited}
    given = stack({"detector": able[0]}, inherited, needed, request.given)
    look_up(DETECTORS, given["detector"], "detector")
    if given["detector"] not in able:
        raise InputError(f"{name} cannot train {given['detector']}. It works with: {', '.join(able)}.")
    return Request(given)


def unread(layer: Layer, settings: Settings) -> dict[str, str]:
    """The settings of a layer that would have no effect, each with the flag that makes it so."""
    reads, found = {*METHODS[settings.method][1].reads.split()}, {}
    others = {each.settings_group for each in DETECTORS.values()} - {
        "network",
        DETECTORS[settings.detector].settings_group,
    }
    for name, value in flattened(layer):
        group = name.partition(".")[0]
        if group in others:
            found[name] = f"--detector {settings.detector}"
        elif name.startswith(METHOD_SETTINGS) and reads.isdisjoint((group, name, f"{name}={value}")):
            found[name] = f"--method {settings.method}"
    return found


def refuse_unread(typed: Layer, stored: Layer, settings: Settings) -> None:
    """A stored config holds every setting, so it gets only a warning."""
    for name, cause in unread(typed, settings).items():
        raise InputError(f"{cause} does not read --{name.replace('_', '-')}. Leave out one of the two.")
    usual, values = dict(flattened(asdict(Settings()))), dict(flattened(stored))
    if idle := [
        k for k in unread(stored, settings) if k.startswith(METHOD_SETTINGS) and values[k] != usual[k]
    ]:
        log.warning("--method %s does not read the config's %s.", settings.method, ", ".join(idle))
