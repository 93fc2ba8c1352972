"""A short trial on the labels alone, which answers what the data's statistics cannot.

Which backbone suits these images, and may they be mirrored or turned upside down?
"""

import logging
import time
from dataclasses import dataclass, replace

from fewbox.data.dataset import Dataset
from fewbox.data.views import Pose
from fewbox.evaluation.scores import score
from fewbox.hardware import Hardware
from fewbox.methods.base import Labelling, Stage
from fewbox.methods.supervised import supervised_losses
from fewbox.settings import Settings
from fewbox.settings.layers import Layer
from fewbox.stored import to_settings
from fewbox.training.assembly import assemble
from fewbox.training.choices import DEFAULT_TIME, candidates, choose
from fewbox.training.config import parse_duration, stack
from fewbox.training.inputs import Inputs, spread
from fewbox.training.labelling import label
from fewbox.training.progress import showing_progress
from fewbox.training.signals import StopRequest
from fewbox.training.start import first_detector

log = logging.getLogger(__name__)

TRIAL_SHARE = 0.04  # of the budget, for each candidate
SLOW_START = 2  # times that for a trained backbone with a frozen rival, which it trails for some 300 steps
SHORTEST_SECONDS, LONGEST_SECONDS, FEWEST_STEPS, MOST_STEPS = 8, 120, 40, 600
MOST_TRAINED, MOST_SCORED = 200, 48  # images
TRAINED_HANDICAP = 0.9  # a backbone that is trained learns more slowly than a head on a frozen one
# A model that never saw a flip keeps at least this share of its AP on images for which the flip is harmless.
MIRROR_KEEPS, UPSIDE_DOWN_KEEPS = 0.5, 0.75
LEAST_TELLING_AP = 0.03  # below it, those ratios are noise


@dataclass(frozen=True)
class Result:
    backbone: str
    frozen: bool
    upright: float  # AP
    mirrored: float
    upside_down: float


def is_frozen(settings: Settings) -> bool:
    return settings.network.frozen_stride >= 32


def trial_budget(settings: Settings, factor: int = 1) -> Layer | None:
    """None where the run is too short for a trial to say anything."""
    if settings.steps:
        steps = min(MOST_STEPS, round(TRIAL_SHARE * settings.steps))
        return {"steps": factor * steps} if steps >= FEWEST_STEPS else None
    seconds = min(LONGEST_SECONDS, TRIAL_SHARE * parse_duration(settings.time or DEFAULT_TIME))
    return {"time": f"{factor * seconds:.0f}s"} if seconds >= SHORTEST_SECONDS else None


def try_out(settings: Settings, inputs: Inputs, hardware: Hardware, stop: StopRequest) -> Result:
    """Train with no flips, and score the held-out images as they are and flipped."""
    cached_poses = min(1, settings.augment.cached_poses)
    settings = replace(
        settings, augment=replace(settings.augment, flip=0, upside_down=0, cached_poses=cached_poses)
    )
    stages = [Stage(f"trying {settings.backbone}", 1, supervised_losses)]
    trainer = assemble(
        settings, stages, inputs, first_detector(settings, inputs), hardware, time.monotonic(), None
    )
    trainer.budget.started = time.monotonic()
    with showing_progress(trainer.budget.seconds, None) as progress:
        trainer.run(progress, stop)

    poses = Pose(), Pose(mirrored=True), Pose(upside_down=True)
    found = (
        label(trainer.model, trainer.supply.store, inputs.val, Labelling(0.01, (pose,))) for pose in poses
    )
    scores = [score(Dataset(inputs.classes, inputs.val), each).AP for each in found]
    log.info(
        "Trial of %s: %.1f AP, %.1f mirrored, %.1f upside down.",
        settings.backbone,
        *(100 * ap for ap in scores),
    )
    return Result(settings.backbone, is_frozen(settings), *scores)


def harmless_flips(result: Result) -> Layer:
    if result.upright < LEAST_TELLING_AP:
        return {}
    mirrored, upside_down = result.mirrored / result.upright, result.upside_down / result.upright
    return {
        "augment": {
            "flip": 0.5 * (mirrored >= MIRROR_KEEPS),
            "upside_down": 0.5 * (upside_down >= UPSIDE_DOWN_KEEPS),
        }
    }


def choose_by_trial(given: Layer, inputs: Inputs, hardware: Hardware, stop: StopRequest) -> Settings | None:
    """None if the trial is stopped."""
    asked = to_settings(given, "Settings")
    budget, backbones = trial_budget(asked), candidates(given, hardware)
    flips_are_given = {"flip", "upside_down"} <= given.get("augment", {}).keys()
    if asked.method != "auto" or not budget or not inputs.val or (len(backbones) == 1 and flips_are_given):
        return choose(given, backbones[0], inputs, hardware)

    few = replace(inputs, labeled=spread(inputs.labeled, MOST_TRAINED), val=spread(inputs.val, MOST_SCORED))
    results = []
    for backbone in backbones:
        settings = choose(given, backbone, inputs, hardware)
        longer = len(backbones) > 1 and not is_frozen(settings) and trial_budget(asked, SLOW_START)
        results.append(try_out(replace(settings, **(longer or budget)), few, hardware, stop))
        if stop.agreed():
            return None
    best = max(results, key=lambda result: result.upright * (TRAINED_HANDICAP if result.frozen else 1))
    return choose(stack(harmless_flips(best), given), best.backbone, inputs, hardware)
