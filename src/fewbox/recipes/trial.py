"""How `auto` chooses its backbone. No statistic of the boxes says which suits the images, so two are tried.

Neither is thrown away: the better one goes on as the student, and the other can teach beside it.
"""

import logging
from dataclasses import asdict, replace

import numpy as np

from fewbox.config import Settings
from fewbox.config.layers import Layer, Request
from fewbox.config.parsing import to_settings
from fewbox.datasets.training_data import spread
from fewbox.loading.feature_cache import MEAN_VIEW_AREA, MOST_TRANSFORMS, views_that_fit
from fewbox.methods.base import Method
from fewbox.methods.supervised import supervised_losses
from fewbox.models.backbones import is_plain_vit, plain_channels
from fewbox.models.regions.sampling import regions_for
from fewbox.predictors.model import Model
from fewbox.recipes.choices import affordable, choose
from fewbox.recipes.crops import crop_settings
from fewbox.recipes.flips import FLIPS, harmless_flips
from fewbox.runs.run import Run
from fewbox.training.trainer import Phase

log = logging.getLogger(__name__)

SHARE = 0.08  # of the budget, for each backbone
SECONDS, STEPS = (200, 3000), (1000, 15000)  # the least budget for a trial, and the most that it grows with
LEAST_TRAINED, MOST_TRAINED = 24, 200  # images
FROZEN_HANDICAP = 0.9  # a backbone that is trained learns more slowly than a head on a frozen one
BACKBONE_LR = 0.6  # of the learning rate, on a short run; a long one has a third of that
VIEWS_PER_UNIT = 2400  # that a frozen ViT may encode in a unit of work, of all labeled images together
SHARED = ("time", "steps", "seed", "device", "precision", "tile_size")  # the user's, for a second backbone


def settings_with(run: Run, request: Request, method: Method, backbone: str, *more: Layer) -> Settings:
    """A frozen ViT caches as many views as time and room allow: half for the other images."""
    data, (work, _) = run.data, affordable(run)
    own: Layer = {"backbone": backbone, "fcos": {"regions": regions_for(data.crowd())}}
    own["tile_size"] = data.tiling.side if data.tiling else 0
    if not is_plain_vit(backbone):
        own["optimizer"] = {"backbone_lr_factor": round(BACKBONE_LR / min(9, max(1, work)) ** 0.5, 2)}
        return choose(run, method, own, crop_settings(data, request, work), *more, request=request)
    settings = choose(run, method, own, *more, request=request)
    if settings.network.frozen_stride < 32 or settings.detector != "fcos":
        return settings
    images, size = data.labeled + data.val, settings.image_size
    room = views_that_fit(images, size, plain_channels(backbone)) / MEAN_VIEW_AREA
    alone = not data.unlabeled and not data.tagged
    views = min(work * VIEWS_PER_UNIT * (384 / size) ** 2, room / 2) * (2 if alone else 1)
    each = int(np.clip(views // len(images), 1, MOST_TRANSFORMS))
    return choose(run, method, own, *more, {"augment": {"cached_poses": each}}, request=request)


def backbones_to_try(run: Run) -> list[str]:
    asked, (work, networks) = run.request.settings, affordable(run)
    first = asked.backbone if run.request.fixes("backbone") else networks.convnet
    if asked.second_backbone:
        return [first] if asked.second_backbone in ("none", first) else [first, asked.second_backbone]
    is_open = not run.request.fixes("backbone") and asked.network.weights == "pretrained"
    can_tell = run.data.val and run.budget.length >= (STEPS if asked.steps else SECONDS)[0]
    suits_a_vit = asked.detector == "fcos" and not crop_settings(run.data, run.request, work)
    return [first, networks.vit] if is_open and can_tell and suits_a_vit else [first]


def flips_for(run: Run, settings: Settings) -> Layer:
    """Each is a reflection, so a user who forbids mirroring gets none. One who set two has decided."""
    if settings.augment.flip and not run.request.fixes("augment.flip", "augment.upside_down"):
        flips = run.step("flips", lambda: harmless_flips(run.data, settings, run.hardware))
        settings = run.request.over(flips)
    return {"augment": {name: getattr(settings.augment, name) for name in FLIPS}}


def candidates(run: Run, method: Method) -> list[Settings]:
    """The flags are meant for the backbone that they name, if they name one."""
    request, backbones = run.request, backbones_to_try(run)
    flips = flips_for(run, settings_with(run, request, method, backbones[0]))
    if len(backbones) == 1:
        return [settings_with(run, request, method, backbones[0], flips)]
    if request.fixes("backbone"):
        request = Request({name: value for name, value in request.given.items() if name in SHARED})
    second = {"second_backbone": backbones[0]}
    other = run.step(
        f"settings of {backbones[1]}",
        lambda: asdict(settings_with(run, request, method, backbones[1], flips)) | second,
    )
    first = settings_with(run, run.request, method, backbones[0], flips, {"second_backbone": backbones[1]})
    run.step(f"settings of {backbones[0]}", lambda: asdict(first))  # if it loses, config.yaml will not say
    return [first, to_settings(other, run.folder.checkpoint)]


def trial_of(settings: Settings) -> str:
    return f"trial of {settings.backbone}"


def with_views(model: Model, most: int) -> Model:
    """For a short fit, which a frozen ViT would otherwise spend on filling its cache."""
    augment = replace(model.settings.augment, cached_poses=min(most, model.settings.augment.cached_poses))
    return replace(model, settings=replace(model.settings, augment=augment))


def try_out(run: Run, settings: Settings, heaviest: Phase, share: float, until: float) -> Model:
    """A frozen ViT sees each image one way, and only as many as it encodes in half of its time."""
    name, count = trial_of(settings), MOST_TRAINED
    model = run.create(f"first weights for the {name}", settings, heaviest)
    if settings.augment.cached_poses and not run.budget.in_steps:
        encoded = share * run.budget.length / 2 / max(run.seconds_per_image(model), 1e-6)
        count = int(np.clip(encoded, LEAST_TRAINED, MOST_TRAINED))
    labeled = spread(run.data.to_train_on(refit=False), count)
    phase = Phase(name, supervised_losses, {"labeled": labeled}, until)
    trained = run.fit(with_views(model, 1), phase)
    return replace(trained, settings=model.settings)


def start(run: Run, method: Method, heaviest: Phase) -> tuple[Model, Model | None]:
    """The student, and a second model if there was a trial."""
    tried = candidates(run, method)
    if len(tried) == 1:
        return run.start(tried[0], heaviest), None
    share = SHARE * min(1, (STEPS if run.budget.in_steps else SECONDS)[1] / run.budget.length)
    until, models = run.step("start of the trial", run.budget.place) / run.budget.length, {}
    for settings in sorted(tried, key=lambda own: (is_plain_vit(own.backbone), own.backbone)):
        until += share
        models[settings.backbone] = try_out(run, settings, heaviest, share, until)

    student, second = (models[settings.backbone] for settings in tried)
    if not run.request.fixes("backbone") and run.data.val:
        own, other = (run.score(trial_of(each.settings), each)["AP"] for each in (student, second))
        if FROZEN_HANDICAP * other > own:
            student, second = second, student
    return run.settle(run.keep(student)), second
