"""The teacher's passes over whole sets of images, shared among the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset, Kind, Sample
from fewbox.data.images import UnreadableImage, image_size
from fewbox.inference.model import Model
from fewbox.training import ranks

LABELLED_AT_ONCE = 128  # images for each rank, between looks at the clock


def predict(model: Model, paths: Sequence[str], threshold: float) -> list[Detections | None]:
    """None stands for an image that cannot be read."""
    own = model.stream(paths[ranks.index() :: ranks.count()], threshold)
    shares = ranks.gather([None if isinstance(found, UnreadableImage) else found for found in own])
    return [shares[index % len(shares)][index // len(shares)] for index in range(len(paths))]


def predict_on(model: Model, samples: Sequence[Sample]) -> tuple[Dataset, list[Detections]]:
    """The readable samples, and all that the model finds in them."""
    results = predict(model, [sample.path for sample in samples], 0)
    readable = [sample for sample, found in zip(samples, results, strict=True) if found is not None]
    return Dataset(model.classes, readable), [found for found in results if found is not None]


def label(
    model: Model, paths: Sequence[str], threshold: float, enough: Callable[[], bool]
) -> dict[str, Tensor]:
    """Label images in order until there are none left, or `enough`. Gives tensors, for the checkpoint."""
    rows, sizes, at_once = [np.zeros((0, 6))], [], LABELLED_AT_ONCE * ranks.count()
    for start in range(0, len(paths), at_once):
        chunk = paths[start : start + at_once]
        for path, found in zip(chunk, predict(model, chunk, threshold), strict=True):
            sizes.append((0, 0, 0) if found is None else (*image_size(path), len(found)))
            if found is not None:
                rows.append(np.column_stack([found.boxes, found.scores, found.labels]))
        if enough():
            break
    return {"boxes": torch.from_numpy(np.concatenate(rows)), "images": torch.tensor(sizes)}


def labelled_samples(paths: Sequence[str], pseudo: dict[str, Tensor]) -> list[Sample]:
    """The inverse of `label`'s packing."""
    images = pseudo["images"].tolist()
    tables = np.split(pseudo["boxes"].numpy(), np.cumsum([count for *_, count in images]))
    samples = []
    for path, (width, height, count), table in zip(paths, images, tables, strict=False):
        sample = Sample(path, Kind.UNLABELED, width, height, table[:, :4], table[:, 5].astype(np.int64))
        unmarked = np.zeros(count, bool)
        samples.append(replace(sample, scores=table[:, 4], crowd=unmarked, difficult=unmarked))
    return samples
