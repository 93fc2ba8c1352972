"""The commands `anchors`, which imports no torch, and `import-darknet`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewbox.api import PathLike
from fewbox.api.data import read
from fewbox.core.errors import InputError
from fewbox.core.outputs import Output
from fewbox.core.stored import model_file
from fewbox.datasets.anchors import cluster, mean_iou
from fewbox.datasets.dataset import Kind

MOST_ANCHORS = 100


@dataclass(frozen=True)
class Anchors:
    anchors: list[list[float]]  # width and height in pixels, smallest first
    mean_iou: float  # of each box with its closest anchor
    image_size: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        flag = " ".join(f"{side:g}" for anchor in self.anchors for side in anchor)
        lines = [f"Widths and heights in pixels, where an image's longest side is {self.image_size}:"]
        lines += [f"  {width:6.1f} × {height:.1f}" for width, height in self.anchors]
        lines.append(f"Mean IoU of a box with its closest anchor: {self.mean_iou:.3f}")
        lines.append(f"To train with them: --image-size {self.image_size} --yolov2.priors {flag}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Imported:
    path: Path
    classes: tuple[str, ...]
    parameters: int

    def __str__(self) -> str:
        return f"Wrote {self.path}: {self.parameters:,} parameters and {len(self.classes):,} classes."


def anchors(
    data: PathLike,
    /,
    *,
    count: int = 5,
    image_size: int = 416,
    seed: int = 0,
    images: PathLike | None = None,
    split: str | None = None,
) -> Anchors:
    """Cluster the sizes of a data set's boxes, by k-means with the distance 1 - IoU.

    Args:
        data: An annotation file or a folder, in any format.
        count: How many anchors to find.
        image_size: The longest side of an image, in the pixels that the anchors are given in.
        seed: Decides where the clusters start.
        images: One more folder in which to look for images.
        split: The split to read; by default, train.
    """
    if not 1 <= count <= MOST_ANCHORS or image_size < 32 or seed < 0:
        raise InputError(f"Give --count from 1 to {MOST_ANCHORS}, --image-size from 32, and --seed from 0.")
    dataset = read(data, images, split, prefer="train", need_images=False)
    samples = [sample for sample in dataset.of_kind(Kind.BOXED) if sample.width and not sample.ignored.all()]
    if not samples:
        raise InputError(f"{data} has no usable boxes in images of a known size. `fewbox check` says why.")
    boxes = np.concatenate([s.boxes[~s.ignored] * (image_size / max(s.width, s.height)) for s in samples])
    sizes = boxes[:, 2:] - boxes[:, :2]
    found = cluster(sizes, count, seed).round(2).clip(min=0.01)
    if len(found) < count:
        raise InputError(f"{data} has boxes of only {len(found)} sizes. Give --count {len(found)} or less.")
    return Anchors(found.tolist(), mean_iou(sizes, found), image_size)


def import_darknet(
    cfg: PathLike,
    weights: PathLike,
    /,
    *,
    out: PathLike,
    names: PathLike | None = None,
    overwrite: bool = False,
) -> Imported:
    """Make a model from darknet's files for YOLOv2, tiny YOLOv2 or YOLO9000.

    Args:
        cfg: The network's .cfg file.
        weights: Its .weights file.
        out: The model file to write.
        names: A .names file with the class names. Without one, the classes are numbered.
        overwrite: Replace an earlier output that nobody has changed.
    """
    path = model_file(Path(out))
    output = Output(path, "a model", overwrite)
    output.check(filter(None, (cfg, weights, names)))
    from fewbox.predictors.darknet import import_model

    model = import_model(Path(cfg), Path(weights), Path(names) if names else None)
    with output.writing() as scratch:
        model.save(scratch)
    return Imported(path, model.classes, sum(parameter.numel() for parameter in model.detector.parameters()))
