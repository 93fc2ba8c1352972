"""A labelling pass: the teacher draws boxes on many images once, shared among the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fewbox.batches import Images, to_floats
from fewbox.boxes import Detections
from fewbox.data.dataset import Sample
from fewbox.data.stores import ImageStore
from fewbox.data.views import Rendition, canvas_for
from fewbox.detectors.suppression import Candidates
from fewbox.detectors.voting import fuse
from fewbox.inference.model import Model
from fewbox.methods.base import Labelling
from fewbox.methods.pseudo_boxes import LEAST_SCORE, most_boxes
from fewbox.training import ranks

CHUNK = 96  # images for each rank between looks at the clock
BATCH = 12


def candidates_in_pose(
    model: Model, store: ImageStore, renditions: Sequence[Rendition], sizes: Tensor
) -> Candidates:
    """The teacher's predictions, brought back to the pixels of the (B, 2) original sizes."""
    canvases = store.canvases(len(renditions), *canvas_for([each.size for each in renditions]))
    for canvas, each in zip(canvases, renditions, strict=True):
        canvas[: each.cells.shape[0], : each.cells.shape[1]] = each.cells
    shown = torch.tensor([each.size for each in renditions]).float()
    images = Images(torch.from_numpy(canvases).permute(0, 3, 1, 2), shown).to(model.hardware.device)
    with model.hardware.autocast():
        found = model.detector.candidates(model.detector(to_floats(images, model.hardware.dtype)))
    shares = renditions[0].pose.flip(found.clipped(images.sizes).boxes / images.sizes.repeat(1, 2)[:, None])
    return replace(found, boxes=shares * sizes.to(shares.device).repeat(1, 2)[:, None])


@torch.no_grad()
def label_chunk(
    model: Model, store: ImageStore, samples: Sequence[Sample], how: Labelling
) -> list[Detections]:
    """Each image's boxes, fused over the poses. An unreadable image has none."""
    nothing = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64), model.classes)
    results, longest = [nothing] * len(samples), model.settings.image_size
    nms_iou = how.nms_iou or model.settings.network.nms_iou
    limit = most_boxes(model.settings)
    order = sorted(range(len(samples)), key=lambda index: np.divide(*store.size(samples[index])))
    for start in range(0, len(order), BATCH):
        rendered = {
            i: [store.render(samples[i].path, longest, pose) for pose in how.poses]
            for i in order[start : start + BATCH]
        }
        if batch := {index: list(filter(None, own)) for index, own in rendered.items() if all(own)}:
            sizes = torch.tensor([store.size(samples[index]) for index in batch]).float()
            views = [
                candidates_in_pose(model, store, posed, sizes) for posed in zip(*batch.values(), strict=True)
            ]
            found = fuse(views, min(how.floor, LEAST_SCORE), nms_iou, limit).to(torch.device("cpu"))
            for row, index in enumerate(batch):
                one = found[row]
                every = Detections(one.boxes.numpy(), one.scores.numpy(), one.labels.numpy(), model.classes)
                results[index] = every[(every.labels >= 0) & (every.scores > how.floor)]
    return results


def label(
    model: Model,
    store: ImageStore,
    samples: Sequence[Sample],
    how: Labelling,
    enough: Callable[[], bool] = lambda: False,
) -> list[Detections]:
    """Label images in order until there are none left, or `enough`."""
    results: list[Detections] = []
    for start in range(0, len(samples), CHUNK * ranks.count()):
        chunk = samples[start : start + CHUNK * ranks.count()]
        results += ranks.map_shared(lambda own: label_chunk(model, store, own, how), chunk)
        if enough():
            break
    return results


def pack(results: Sequence[Detections]) -> tuple[Tensor, Tensor]:
    """For the checkpoint: rows of box, score and label, and the number of rows of each image."""
    rows = [np.column_stack([each.boxes, each.scores, each.labels]).astype(np.float32) for each in results]
    return torch.from_numpy(np.concatenate(rows)), torch.tensor([len(each) for each in results])


def with_packed_boxes(samples: Sequence[Sample], rows: Tensor, counts: Tensor) -> list[Sample]:
    """Those of the samples that the pass reached, each with its scored boxes."""
    labelled = []
    for sample, table in zip(samples, rows.split(counts.tolist()), strict=False):
        boxes, scores, labels = table[:, :4].numpy(), table[:, 4].numpy(), table[:, 5].long().numpy()
        unmarked = np.zeros(len(table), bool)
        labelled.append(
            replace(sample, boxes=boxes, scores=scores, labels=labels, crowd=unmarked, difficult=unmarked)
        )
    return labelled
