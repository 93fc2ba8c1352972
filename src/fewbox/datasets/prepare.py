"""Getting data sets ready for training: one class list, and no image taught as what it is not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Dataset, Kind, Problem, Sample
from fewbox.datasets.names import class_key, merge_names

MAX_EMPTY_SHARE = 0.1


def join(datasets: Sequence[Dataset]) -> Dataset:
    """One data set, with classes matched by name. An image is labeled only for its own set's classes.

    An image that is in several sets gets the boxes and the classes of them all.
    """
    lists = [each.classes for each in datasets]
    classes, _ = merge_names([name for names in lists for name in names], lists)
    by_path: dict[str, Sample] = {}
    for dataset in datasets:
        for sample in with_classes(dataset, classes).samples:
            other = by_path.get(sample.path)
            by_path[sample.path] = _merge(other, sample, len(classes)) if other else sample
    return Dataset(
        classes,
        list(by_path.values()),
        "+".join(dict.fromkeys(each.format for each in datasets)),
        [problem for each in datasets for problem in each.problems],
        [path for each in datasets for path in each.unreadable],
    )


def _merge(first: Sample, second: Sample, class_count: int) -> Sample:
    """Two sets' words on one image. A person's beat a model's; for a class of both, the first counts."""
    both = first, second
    if not all(each.is_annotated and each.scores is None for each in both):
        best = max(
            both, key=lambda each: (each.is_annotated and each.scores is None, each.is_annotated, each.tags)
        )
        return replace(best, tags=tuple(sorted({*first.tags, *second.tags}))) if best.tags else best
    if first.kind is Kind.EMPTY and second.kind is Kind.BOXED:
        first, second = second, first
    if first.declared is None:
        return first
    new = ~np.isin(second.labels, list(first.declared))
    columns = ("boxes", "labels", "crowd", "difficult")
    merged: dict[str, Any] = {
        name: np.concatenate([getattr(first, name), getattr(second, name)[new]]) for name in columns
    }
    declared = first.declared | (
        frozenset(range(class_count)) if second.declared is None else second.declared
    )
    return replace(first, **merged, areas=None, declared=declared if len(declared) < class_count else None)


def with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Relabel by name to `classes`. Boxes and tags of other classes are left out and reported."""
    classes, key = tuple(classes), class_key([classes, dataset.classes])
    if classes == dataset.classes:
        return dataset
    index = {key(name): at for at, name in enumerate(classes)}
    new = np.array([index.get(key(name), -1) for name in dataset.classes], np.int64)
    if len(new) and (new < 0).all():
        raise InputError(
            f"The data has the classes {', '.join(dataset.classes[:10])}, and the model has "
            f"{', '.join(classes[:10])}. None is in both: rename them, or give other data."
        )
    declared = {}
    for old in {each.declared for each in dataset.samples}:
        kept = frozenset((new if old is None else new[list(old)]).tolist()) - {-1}
        declared[old] = kept if len(kept) < len(classes) else None
    samples = [_relabel(each, new, declared[each.declared]) for each in dataset.samples]
    problems = dataset.problems.copy()
    for at in np.flatnonzero(new < 0):
        if holders := [each.path for each in dataset.samples if at in each.labels or at in each.tags]:
            message = (
                f"The model has no class {dataset.classes[at]!r}: it was left out of {len(holders)} image(s)."
            )
            problems.append(Problem(holders[0], message))
    ids = {id: int(new[at]) for id, at in dataset.category_ids.items() if new[at] >= 0}
    return replace(dataset, classes=classes, samples=samples, problems=problems, category_ids=ids)


def _relabel(sample: Sample, new: np.ndarray, declared: frozenset[int] | None) -> Sample:
    if not sample.is_annotated:
        tags = tuple(int(new[tag]) for tag in sample.tags if new[tag] >= 0)
        kind = Kind.TAGGED if tags else Kind.UNLABELED
        return replace(sample, kind=kind, tags=tags) if sample.tags else sample
    sample = replace(sample, labels=new[sample.labels], declared=declared)
    if (keep := sample.labels >= 0).all():
        return sample
    return replace(sample.select(keep), kind=Kind.BOXED if keep.any() else Kind.EMPTY)


def too_many_empty(labeled: Sequence[Sample]) -> str | None:
    """What to tell the user, if so many images have no boxes that they may never have been looked at."""
    empty = [each for each in labeled if each.kind is Kind.EMPTY]
    if len(empty) <= MAX_EMPTY_SHARE * len(labeled):
        return None
    return (
        f"{len(empty)} of the {len(labeled)} labeled images have no boxes, such as {empty[0].path}. "
        "Tools export untouched images this way too. If someone looked and they show nothing, train with "
        "--no-boxes empty. If not, train with --no-boxes unlabeled."
    )


def resolve_no_boxes(
    dataset: Dataset,
    policy: Literal["empty", "unlabeled"] | None,
    model_boxes: Literal["labels", "unlabeled"] | None = None,
) -> Dataset:
    """Settle the images that may not have been looked at, or stop where only the user can know.

    `policy` is for images listed without boxes, `model_boxes` for those with only a model's boxes.
    """
    drawn = {each for each in dataset.samples if each.scores is not None and not each.accepted}
    if drawn and model_boxes is None:
        raise InputError(
            f"{len(drawn)} image(s), such as {min(each.path for each in drawn)}, have only boxes that a "
            "model drew, or that were imported and never edited. If a person has checked them, pass "
            "--model-boxes labels. If not, pass --model-boxes unlabeled."
        )
    aside = drawn if model_boxes == "unlabeled" else set()
    labeled = [each for each in dataset.of_kind(Kind.BOXED, Kind.EMPTY) if each not in aside]
    if policy is None and (doubt := too_many_empty(labeled)):
        raise InputError(doubt)
    aside = aside.union(dataset.of_kind(Kind.EMPTY) if policy == "unlabeled" else ())
    samples = []
    for each in dataset.samples:
        if each in aside:
            samples.append(Sample(each.path, Kind.UNLABELED, each.width, each.height))
        else:
            samples.append(each if each.scores is None else replace(each, scores=None, accepted=False))
    return replace(dataset, samples=samples)
