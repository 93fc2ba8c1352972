"""Withholding the labels of part of a data set, to measure what its unlabeled images add."""

import math
from dataclasses import replace
from pathlib import Path

from fewbox.core.errors import InputError
from fewbox.core.outputs import Output
from fewbox.datasets.dataset import Dataset, Kind, Sample
from fewbox.datasets.files import read_json
from fewbox.datasets.formats import coco
from fewbox.datasets.groups import group_split
from fewbox.datasets.write import unicode_paths, write_folder


def split_dataset(
    dataset: Dataset, fraction: float, seed: int, published: Path | None = None
) -> tuple[Dataset, Dataset]:
    """The labeled images that keep their boxes, and those whose boxes are hidden.

    They are drawn in whole groups, or taken from `published`, Unbiased Teacher's COCO_supervision.txt.
    """
    if not 0 < fraction <= 1:
        raise InputError(f"--fraction is {fraction}. It must be above 0 and at most 1, such as 0.1 for 10%.")
    if seed < 0:
        raise InputError(f"--seed is {seed}. It must be 0 or more.")
    samples = dataset.of_kind(Kind.BOXED, Kind.EMPTY)
    if not samples:
        raise InputError("The data set has no labeled images to split. Run `fewbox check` on it.")
    count, chosen = max(1, round(fraction * len(samples))), set(samples)
    if published:
        chosen = set(_published_draw(samples, fraction, seed, published))
    elif count < len(samples):
        chosen = {samples[at] for at in group_split([each.path for each in samples], count, seed) or {0}}
    labeled = replace(dataset, samples=[each for each in samples if each in chosen])
    return labeled, replace(dataset, samples=[each for each in samples if each not in chosen])


def _published_draw(samples: list[Sample], fraction: float, seed: int, file: Path) -> list[Sample]:
    """The file lists positions among the images that have a box other than a crowd, sorted by id."""
    table = read_json(file, dict[float, dict[int, list[int]]], "a published split file")
    seeds: dict[int, list[int]] = next(
        (each for percent, each in table.items() if math.isclose(percent, 100 * fraction)), {}
    )
    if seed not in seeds:
        fractions = ", ".join(f"{percent / 100:g}" for percent in table)
        raise InputError(f"{file} has no split of {fraction:g} with seed {seed}. Its fractions: {fractions}.")
    if not all(isinstance(each.id, int) for each in samples):
        raise InputError(f"{file} refers to images by their COCO ids. Give COCO's instances_train2017.json.")
    pool = sorted((each for each in samples if not each.crowd.all()), key=lambda each: each.id or 0)
    positions = seeds[seed]
    if abs(len(positions) - fraction * len(pool)) >= 1 or not all(0 <= at < len(pool) for at in positions):
        raise InputError(
            f"{file} is for another data set: it lists {len(positions)} images as {fraction:g} of it, "
            f"and this one has {len(pool)} with boxes. Give all of COCO's train2017."
        )
    return [pool[at] for at in positions]


def split_output(out: Path, overwrite: bool) -> Output:
    return Output(out, "a split", overwrite, ("labeled.json", "hidden.json", "unlabeled.txt"), "coco")


def write_split(dataset: Dataset, labeled: Dataset, hidden: Dataset, output: Output) -> None:
    """Write the two parts of `dataset`, and list the images that are then without labels."""
    unlabeled = replace(dataset, samples=hidden.samples + dataset.of_kind(Kind.UNLABELED))
    files = {
        "labeled.json": coco.write(labeled, unicode_paths(labeled), coco.SPLIT_MARK),
        "hidden.json": coco.write(hidden, unicode_paths(hidden), coco.SPLIT_MARK),
        "unlabeled.txt": "".join(f"{path}\n" for path in unicode_paths(unlabeled)).encode(),
    }
    write_folder(files.items(), output)
