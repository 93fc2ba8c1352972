"""A labelling pass: a predictor draws boxes on many images once, shared among the ranks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fewbox.core import ranks
from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Sample
from fewbox.predictors.base import Predictor, Result

FIRST_CHUNK, CHUNK = 8, 64  # images for each rank between looks at the clock, doubling from one to the other


def predict_all(
    predictor: Predictor, samples: Sequence[Sample], threshold: float = 0, enough: Callable[[], bool] = bool
) -> list[Result]:
    """The results of the samples in order, until there are none left, or `enough`."""
    results: list[Result] = []
    while (start := len(results)) < len(samples):
        chunk = samples[start : start + min(max(FIRST_CHUNK * ranks.count(), start), CHUNK * ranks.count())]
        results += ranks.map_shared(lambda own: list(predictor.detect(own, threshold)), chunk)
        if enough():
            break
    return results


def pack(results: Sequence[Result]) -> dict[str, Tensor]:
    """Rows of box, score and label; and each image's width, height and count, all 0 if unreadable."""
    rows = [np.c_[each.boxes, each.scores, each.labels] for each in results if isinstance(each, Detections)]
    images = [(*each.size, len(each)) if isinstance(each, Detections) else (0, 0, 0) for each in results]
    table = np.concatenate([np.zeros((0, 6)), *rows], dtype=np.float32)
    return {"rows": torch.from_numpy(table), "images": torch.tensor(images, dtype=torch.long).view(-1, 3)}


def unpack(samples: Sequence[Sample], classes: tuple[str, ...], packed: dict[str, Tensor]) -> list[Sample]:
    """Those of the samples that the pass reached and could read, each with its scored boxes."""
    images = packed["images"].tolist()
    tables = np.split(packed["rows"].numpy(), np.cumsum([count for *_, count in images]))
    return [
        sample.with_detections(found)
        for sample, (width, height, _), table in zip(samples, images, tables, strict=False)
        if width
        for found in [
            Detections(table[:, :4], table[:, 4], table[:, 5].astype(int), classes, (width, height))
        ]
    ]
