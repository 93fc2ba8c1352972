"""The default recipe: the labels alone, then self-training, with a teacher that knows more."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from fewbox.core.boxes import Transform
from fewbox.datasets.dataset import Sample
from fewbox.evaluation.intervals import compare
from fewbox.loading.loader import Sources
from fewbox.methods.base import Method, Step
from fewbox.methods.supervised import supervised_losses
from fewbox.models.base import Losses
from fewbox.predictors.base import Predictor
from fewbox.predictors.ensemble import TTA, Ensemble
from fewbox.predictors.model import Model
from fewbox.pseudo_labels.filtering import filter_pseudo_labels
from fewbox.recipes.crops import in_tiles, is_too_short
from fewbox.recipes.latency import within_latency
from fewbox.recipes.trial import start, trial_of, with_views
from fewbox.runs.run import Run
from fewbox.training.trainer import Phase

LEAST_SCORE = 0.02  # of a box that a labelling pass keeps, since a tag may vouch for it
AVERAGED_SHARE = 0.4  # of an earlier model's weights in a later one
LEARNT_AFTER = 25  # epochs over the labeled images
LEAST_EPOCHS = 10  # before then, time gains more on the labels than on self-training
SCORED_AT = 0.82  # the share of the budget at which every kind of run is scored, so that they compare
REFIT_LR, REFIT_REPEATS = 0.4, 3  # for the last stage: its learning rate, and the held-out images' weight
LEAST_TEACHING = 0.7  # of the better model's AP: a model with less would drag their ensemble down
MOST_LOST = 0.15  # of the AP, on held-out images that are too few for an interval


def auto(run: Run, method: Method) -> Model:
    data = run.data = in_tiles(run.data, run.request)
    run.request = within_latency(run, method)
    labeled = {"labeled": data.to_train_on(refit=False)}
    others = {source: images for source in ("unlabeled", "tagged") if (images := getattr(data, source))}
    heaviest = Phase("heaviest", method.losses if others else supervised_losses, labeled | others)
    model, second = start(run, method, heaviest)

    is_short = is_too_short(run, model.settings) and not (others and second)
    spent = SCORED_AT if is_short else 0.25 if second else 0.35
    first = student = run.fit(model, Phase("labels alone", supervised_losses, labeled, spent))
    if data.val:
        run.metrics["first_stage"] = run.score("labels alone", first)
    epochs = epochs_of(run, first)
    shown = min(1, (model.settings.augment.crop or math.inf) / model.settings.image_size) ** 2  # of an image
    share = AVERAGED_SHARE * min(1, epochs * shown / LEARNT_AFTER)
    too_short = is_short or (epochs < LEAST_EPOCHS and not run.budget.in_steps and not data.tagged)
    run.metrics |= {"kept": "labels alone", "too_short": bool(others and too_short)}

    if too_short or not others:
        if not is_short:
            student = run.fit(first, Phase("more labels", supervised_losses, labeled, SCORED_AT))
            student = averaged(student, first, share)
        return refit(run, student, "all labels", supervised_losses, {})

    if data.tagged:  # tags must be learnt before they can guide a labelling pass
        spent += 0.08
        tagged = {"tagged": run.pool("tagged", first)}
        student = run.fit(first, Phase("tags", supervised_losses, labeled | tagged, spent))
    knows_more = data.has_unboxed_classes()  # than the first model, which the held-out boxes cannot show
    teacher = with_tta(student)
    if second and not knows_more:
        teacher, spent = with_second(run, first, second, spent)
    pseudo = label(run, teacher, student, spent)
    student = run.fit(student, Phase("first round", method.losses, labeled | pseudo, SCORED_AT))
    student = student if knows_more else averaged(student, first, share)
    if data.val:
        run.metrics["gain"] = run.step("gain", lambda: gain(run, first, student))
        if not knows_more and harmed(run.metrics["first_stage"]["AP"], **run.metrics["gain"]):
            return refit(run, first, "all labels", supervised_losses, {})
    run.metrics["kept"] = "all images"
    return refit(run, student, "second round", method.losses, pseudo)


def epochs_of(run: Run, first: Model) -> float:
    names = trial_of(first.settings), "labels alone"
    steps = sum(stage.steps for name, stage in run.record.stages.items() if name in names)
    return steps * first.settings.batch / len(run.data.to_train_on(refit=False))


def refit(run: Run, model: Model, name: str, losses: Callable[[Step], Losses], pseudo: Sources) -> Model:
    """The last stage adds the held-out images. It is short and gentle, so that their scores still hold."""
    data, optimizer = run.data, model.settings.optimizer
    labeled = data.to_train_on(refit=True) + (REFIT_REPEATS - 1) * (data.val if data.held_out else [])
    settings = replace(model.settings, optimizer=replace(optimizer, lr=REFIT_LR * optimizer.lr))
    gentle = run.keep(replace(model, settings=settings))
    return run.fit(gentle, Phase(name, losses, {"labeled": labeled, **pseudo}))


def with_second(run: Run, first: Model, second: Model, spent: float) -> tuple[Predictor, float]:
    """Two unlike models know more than either. Also gives the share of the budget that is then spent."""
    is_frozen = second.settings.augment.cached_poses
    if is_frozen or not first.settings.augment.cached_poses:  # a convnet that lost to a ViT would need long
        spent += 0.08 if is_frozen else 0.25
        sources = {"labeled": run.data.to_train_on(refit=False)}
        second = run.fit(with_views(second, 2), Phase("second teacher", supervised_losses, sources, spent))
    if second.reader:
        second.reader.cache.clear()  # nothing more is trained from it
    second = replace(second, reader=None)
    if not run.data.val:
        return Ensemble([first, second]), spent
    own, other = run.metrics["first_stage"]["AP"], run.score("second teacher", second)["AP"]
    if other < LEAST_TEACHING * own:
        return with_tta(first), spent
    return Ensemble([second] if own < LEAST_TEACHING * other else [first, second]), spent


def label(run: Run, teacher: Predictor, student: Model, spent: float) -> dict[str, Sequence[Sample]]:
    """Pseudo-labels for as many of the other images as the first part of the round allows."""
    settings, sources = student.settings, dict[str, Sequence[Sample]]()
    pools = {source: pool for source in ("unlabeled", "tagged") if (pool := run.pool(source, student))}
    labelling = (SCORED_AT - spent) * (0.5 if settings.augment.cached_poses else 0.25)  # it fills the cache
    for done, (source, pool) in enumerate(pools.items(), 1):
        end = spent + labelling * done / len(pools)
        labelled = run.label(f"labelling {source} images", teacher, pool, LEAST_SCORE, end)
        kept = filter_pseudo_labels(labelled, run.data.boxes_per_image(), settings.pseudo.threshold)
        sources[source] = kept or pool[:1]  # which teaches nothing
    return sources


def with_tta(model: Model) -> Predictor:
    """A teacher that sees each image several ways knows more than the student that it teaches."""
    augment = model.settings.augment
    if augment.cached_poses or augment.crop:  # a view of an image costs more than all that is learnt from it
        return model
    flip, turn = augment.flip > 0, augment.upside_down > 0
    flipped, smaller, larger = (
        Transform(1, 1, flip, turn),
        Transform(0.8, 1, flip),
        Transform(1.2, 1, False, turn),
    )
    return TTA(model, list(dict.fromkeys([Transform(), flipped, smaller, larger])))


def averaged(model: Model, earlier: Model, share: float) -> Model:
    """A model and the one that it went on from make different mistakes, and their mean makes fewer."""
    own, other = model.weights(), earlier.weights()
    return model.with_weights({k: own[k].lerp(other[k], share) for k in own if own[k].is_floating_point()})


def gain(run: Run, before: Model, after: Model) -> dict[str, float]:
    (truth, baseline), (_, found) = (run.predict(model, run.to_score_on(before)) for model in (before, after))
    return asdict(compare(truth, baseline, found))


def harmed(before: float, AP: float, low: float | None, high: float | None) -> bool:
    """Whether a gain is a loss by more than chance. On a handful of images, a small one says nothing."""
    return -MOST_LOST * before > AP if high is None else high < 0
