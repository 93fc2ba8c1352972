"""How `auto` chooses: a short trial on the labels alone answers what the data's statistics cannot.

Which backbone suits these images, and may they be mirrored or turned upside down?
"""

import logging
from dataclasses import replace

import numpy as np

from fewbox.config import Settings
from fewbox.config.layers import Layer
from fewbox.core.boxes import Transform
from fewbox.datasets.training_data import spread
from fewbox.evaluation.scores import score
from fewbox.loading.feature_cache import MEAN_VIEW_AREA, MOST_TRANSFORMS, views_that_fit
from fewbox.methods.base import Method
from fewbox.methods.supervised import supervised_losses
from fewbox.models.backbones import is_plain_vit, plain_channels
from fewbox.models.regions.sampling import regions_for
from fewbox.recipes.choices import affordable, choose
from fewbox.recipes.crops import crop_settings
from fewbox.runs.run import Run
from fewbox.training.trainer import Phase

log = logging.getLogger(__name__)

TRIAL_SHARE = 0.04  # of the budget, for each candidate
SLOW_START = 2  # times that for a trained backbone with a frozen rival, which it trails for some 300 steps
SECONDS, STEPS = (8, 120), (40, 600)  # with less a trial says nothing, and it needs no more
MOST_TRAINED, MOST_SCORED = 200, 48  # images
FROZEN_HANDICAP = 0.9  # a backbone that is trained learns more slowly than a head on a frozen one
# A model that never saw a flip keeps at least this share of its AP on images for which the flip is harmless.
MIRROR_KEEPS, UPSIDE_DOWN_KEEPS = 0.5, 0.75
LEAST_TELLING_AP = 0.03  # below it, those ratios are noise
VIEWS_PER_UNIT = 2400  # that a frozen ViT may encode in a unit of work, of all labeled images together


def settings_with(run: Run, method: Method, backbone: str, flips: Layer) -> Settings:
    """On a CPU, a frozen ViT caches as many views as time and room allow: half for the other images."""
    data, own = run.data, {"backbone": backbone, "fcos": {"regions": regions_for(run.data.crowd())}}
    if not is_plain_vit(backbone):
        return choose(run, method, own, crop_settings(data, run.request, affordable(run)[0]), flips)
    settings = choose(run, method, own, flips)
    frozen = settings.network.frozen_stride >= 32
    can_cache = frozen and settings.detector == "fcos" and run.hardware.device.type == "cpu"
    if not can_cache or run.request.fixes("augment.cached_poses"):
        return settings
    images, size, (work, _) = data.labeled + data.val, settings.image_size, affordable(run)
    room = views_that_fit(images, size, plain_channels(backbone)) / MEAN_VIEW_AREA
    alone = not data.unlabeled and not data.tagged
    views = min(work * VIEWS_PER_UNIT * (384 / size) ** 2, room / 2) * (2 if alone else 1)
    each = int(np.clip(views // len(images), 1, MOST_TRANSFORMS))
    return choose(run, method, own, flips, {"augment": {"cached_poses": each}})


def try_out(run: Run, settings: Settings, until: float) -> list[float]:
    """Train with no flips. Gives the AP on held-out images as they are, mirrored, and upside down."""
    views, held_out = min(1, settings.augment.cached_poses), spread(run.data.val, MOST_SCORED)
    settings = replace(settings, augment=replace(settings.augment, flip=0, upside_down=0, cached_poses=views))
    name = f"trial of {settings.backbone}"
    phase = Phase(name, supervised_losses, {"labeled": spread(run.data.labeled, MOST_TRAINED)}, until)
    model = run.fit(run.create(f"first weights for the {name}", settings, phase), phase)

    def scores() -> list[float]:
        flips = Transform(), Transform(mirrored=True), Transform(upside_down=True)
        found = [
            score(*run.predict(model, [replace(s, transform=flip) for s in held_out])).AP for flip in flips
        ]
        log.info("In the %s: %.1f mAP, %.1f mirrored, %.1f upside down.", name, *(100 * ap for ap in found))
        return found

    return run.step(f"scores of the {name}", scores)


def harmless_flips(upright: float, mirrored: float, upside_down: float) -> Layer:
    flip, turn = mirrored >= MIRROR_KEEPS * upright, upside_down >= UPSIDE_DOWN_KEEPS * upright
    return {"augment": {"flip": 0.5 * flip, "upside_down": 0.5 * turn}} if upright >= LEAST_TELLING_AP else {}


def choose_by_trial(run: Run, method: Method) -> Settings:
    asked, (work, networks) = run.request.settings, affordable(run)
    backbones = [asked.backbone if run.request.fixes("backbone") else networks.convnet]
    if (
        not run.request.fixes("backbone")
        and asked.detector == "fcos"
        and asked.network.weights == "pretrained"
    ):
        backbones += [] if crop_settings(run.data, run.request, work) else [networks.vit]
    least, most = STEPS if asked.steps else SECONDS
    length = min(most, TRIAL_SHARE * run.budget.length)
    if (
        length < least
        or not run.data.val
        or run.request.fixes("backbone", "augment.flip", "augment.upside_down")
    ):
        return settings_with(run, method, backbones[0], {})

    ends = [SLOW_START * length, (SLOW_START + 1) * length] if len(backbones) > 1 else [length]
    began = run.step("start of the trial", run.budget.place)
    scores = [
        try_out(run, settings_with(run, method, backbone, {}), (began + end) / run.budget.length)
        for backbone, end in zip(backbones, ends, strict=True)
    ]
    best = int(len(scores) > 1 and FROZEN_HANDICAP * scores[1][0] > scores[0][0])
    return settings_with(run, method, backbones[best], harmless_flips(*scores[best]))
