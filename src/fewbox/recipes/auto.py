"""The default recipe: the labels alone, then rounds of self-training, while held-out images say they pay."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fewbox.core.boxes import Transform
from fewbox.datasets.dataset import Sample
from fewbox.evaluation.intervals import compare
from fewbox.evaluation.scores import score
from fewbox.methods.base import Method
from fewbox.methods.supervised import supervised_losses
from fewbox.predictors.base import Predictor
from fewbox.predictors.ensemble import TTA
from fewbox.predictors.model import Model
from fewbox.pseudo_labels.filtering import filter_pseudo_labels
from fewbox.recipes.trial import choose_by_trial
from fewbox.runs.run import Run
from fewbox.training.trainer import Phase

LEAST_SCORE = 0.02  # of a box that a labelling pass keeps, since a tag may vouch for it
AVERAGED_SHARE = 0.4  # of an earlier model's weights in a later one
LEARNT_AFTER = 25  # epochs over the labeled images
LEAST_STEPS_ON_CROPS = 1000  # before then, more steps on the labels gain more than self-training does


def auto(run: Run, method: Method) -> Model:
    data = run.data
    labeled, all_labeled = data.to_train_on(refit=False), data.to_train_on(refit=True)
    others = {source: images for source in ("unlabeled", "tagged") if (images := getattr(data, source))}
    losses = method.losses if others else supervised_losses
    model = run.start(choose_by_trial(run, method), Phase("heaviest", losses, {"labeled": labeled} | others))

    begin = 0.55 if model.settings.augment.crop else 0.35  # a crop shows only a little of its image
    first = run.fit(model, Phase("labels alone", supervised_losses, {"labeled": labeled}, until=begin))
    run.metrics["kept"] = "labels alone"
    if data.val:
        run.metrics["first_stage"] = run.step("first scores", lambda: scores(run, first))
        run.progress.tell(run.metrics["first_stage"])
    steps = run.record.stages["labels alone"].steps
    share = AVERAGED_SHARE * min(1, steps * model.settings.batch / len(labeled) / LEARNT_AFTER)
    run.metrics["too_short"] = bool(others and model.settings.augment.crop and steps < LEAST_STEPS_ON_CROPS)

    if others and not run.metrics["too_short"]:
        teacher = first
        if data.tagged:  # tags must be learnt before they can guide a labelling pass
            begin += 0.08
            sources = {"labeled": labeled, "tagged": run.pool("tagged", first)}
            teacher = run.fit(first, Phase("tags", supervised_losses, sources, until=begin))
        middle = begin + 0.54 * (1 - begin)
        student = self_train(run, method, "first round", teacher, labeled, begin, middle)
        knows_more = data.has_unboxed_classes()  # than the first model, which the held-out boxes cannot show
        student = student if knows_more else run.keep(averaged(student, first, share))
        if data.val:
            run.metrics["gain"] = run.step("gain", lambda: gain(run, first, student))
        if knows_more or not data.val or run.metrics["gain"]["AP"] >= 0:
            run.metrics["kept"] = "all images"
            last = self_train(run, method, "second round", student, all_labeled, middle, 1)
            return averaged(last, student, share)

    last = run.fit(run.keep(first), Phase("all labels", supervised_losses, {"labeled": all_labeled}))
    return averaged(last, first, share)


def self_train(
    run: Run, method: Method, name: str, model: Model, labeled: Sequence[Sample], begin: float, until: float
) -> Model:
    """One round: the model labels the other images, and goes on to learn from them."""
    settings, sources = model.settings, {"labeled": labeled}
    pools = {source: pool for source in ("unlabeled", "tagged") if (pool := run.pool(source, model))}
    labelling = (until - begin) * (0.6 if settings.augment.cached_poses else 0.3)  # it also fills the cache
    for done, (source, pool) in enumerate(pools.items(), 1):
        end = begin + labelling * done / len(pools)
        labelled = run.label(f"{name}: labelling {source} images", with_tta(model), pool, LEAST_SCORE, end)
        kept = filter_pseudo_labels(labelled, run.data.boxes_per_image(), settings.pseudo.threshold)
        sources[source] = kept or pool[:1]  # which teaches nothing
    return run.fit(model, Phase(name, method.losses, sources, until))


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


def scores(run: Run, model: Model) -> dict[str, Any]:
    return score(*run.predict(model, run.to_score_on(model))).to_json()


def gain(run: Run, before: Model, after: Model) -> dict[str, float]:
    (truth, baseline), (_, found) = (run.predict(model, run.to_score_on(before)) for model in (before, after))
    return asdict(compare(truth, baseline, found))
