"""Opening a model, and `suggest`. A command answers mistakes before it takes the seconds to load torch."""

import logging
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fewbox.api import PathLike, Sources
from fewbox.api.data import annotation_files, read
from fewbox.config import LEAST_TILE
from fewbox.core.errors import InputError
from fewbox.core.stored import model_file, read_facts
from fewbox.core.terminal import show_logs
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.duplicates import MAX_DECODED_BYTES, content_key, find_copies
from fewbox.datasets.images import list_images
from fewbox.datasets.video import split_frame
from fewbox.datasets.write import (
    NOT_UNICODE,
    RENAME,
    annotation_output,
    image_output,
    save_frames,
    write_annotations,
)
from fewbox.predictors.base import Predictor
from fewbox.predictors.exported import ExportedModel
from fewbox.predictors.runtimes import is_exported
from fewbox.predictors.suggestion import most_useful

if TYPE_CHECKING:
    from fewbox.predictors.model import Model

log = logging.getLogger(__name__)

Precision = Literal["auto", "fp32", "bf16", "fp16"]
ModelLike = PathLike | Predictor  # on the command line, a path


@dataclass(frozen=True)
class Written:
    """A model's boxes, as they were written to `out`."""

    out: Path
    images: int
    boxes: int
    unreadable: list[str]
    objects: Counter[str] | None = None  # the distinct ones of each class, if they were tracked
    kept: Dataset | None = field(default=None, repr=False)  # a table is not kept in memory

    @property
    def dataset(self) -> Dataset:
        return self.kept or read(self.out, None, None, need_images=False)

    @property
    def failed(self) -> bool:
        return bool(self.unreadable)

    def __str__(self) -> str:
        lines = [f"Wrote {self.boxes} boxes on {self.images} images to {self.out}"]
        if self.objects is not None:
            lines.append(f"Distinct objects: {self.objects.total()}")
            lines += (f"  {name}: {count}" for name, count in self.objects.most_common())
        return "\n".join(lines + [f"{len(self.unreadable)} image(s) could not be read."] * self.failed)


def load(path: PathLike, /, *, device: str = "auto", precision: Precision = "auto") -> Predictor:
    """Open a model file, a run folder, or a file that `export` wrote. The last needs no torch."""
    if is_exported(path):
        if device not in ("auto", "cpu") or precision not in ("auto", "fp32"):
            raise InputError(
                f"fewbox runs {path} on the CPU, as it was exported. Leave out --device and --precision."
            )
        return ExportedModel.load(Path(path))
    return load_model(path, device, precision)


def load_model(path: PathLike, device: str, precision: Precision) -> "Model":
    read_facts(model_file(Path(path)), "model")
    from fewbox.core.hardware import Hardware
    from fewbox.predictors.model import Model

    return Model.load(Path(path), Hardware.choose(device, precision))


def suggest(
    model: ModelLike,
    images: Sources,
    /,
    *,
    count: int,
    out: PathLike,
    format: str | None = None,
    labeled: PathLike | None = None,
    labeled_images: PathLike | None = None,
    video_stride: int = 10,
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
) -> Written:
    """Pick the images most worth labelling next, and write them with the model's boxes to start from.

    Args:
        model: A model file, a run folder, or a file that `export` wrote.
        images: Images, folders, text files of paths, or videos.
        count: How many to pick.
        out: The file or, for yolo, voc and labelme, the folder to write.
        format: coco, yolo, voc, cvat, labelme, label-studio or csv. By default, the suffix of --out says.
        labeled: The data that is labeled already. The picks are unlike it, and favour its rare classes.
        labeled_images: One more folder in which to look for its images.
        video_stride: Every how many frames of a video are used.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace an earlier output that nobody has changed.
    """
    show_logs()
    if count < 1:
        raise InputError(f"--count is {count}. It must be 1 or more.")
    trained_on = set(facts_of(model).get("trained_on", ()))
    frames = Path(f"{os.path.splitext(os.path.abspath(out))[0]}-frames")
    output = annotation_output(Path(out), format, "predictions", overwrite)
    paths, unreadable = listed(images, video_stride)
    output.check(chain(paths, annotation_files(labeled)))
    if any(map(split_frame, paths)):
        image_output(frames, overwrite).check()
    done = read(labeled, labeled_images, None) if labeled else Dataset((), [])
    by_people = [
        each for each in done.samples if each.is_annotated and (each.scores is None or each.accepted)
    ]
    keys = trained_on.union(content_key(sample.path) for sample in by_people)
    candidates = [path for path in paths if not keys or content_key(path) not in keys]
    copies = find_copies(candidates, [sample.path for sample in by_people], most_bytes=MAX_DECODED_BYTES)
    if not (candidates := [path for path in candidates if path not in copies]):
        raise InputError(f"All {len(paths)} images are labeled already. Give some that are not.")
    known = [sample.path for sample in by_people] or sorted(set(paths) - set(candidates))

    loaded = predictor_for(model, device, precision, with_features=True)
    samples = most_useful(loaded, candidates, known, replace(done, samples=by_people), count, unreadable)
    if len(samples) < count:
        log.warning("Only %d images are neither labeled nor copies of each other.", len(samples))
    dataset = Dataset(loaded.classes, save_frames(samples, frames))
    write_annotations(dataset, output)
    boxes = sum(len(each.boxes) for each in samples)
    return Written(Path(out), len(samples), boxes, unreadable, kept=dataset)


def predictor_for(
    model: ModelLike, device: str, precision: Precision, with_features: bool = False
) -> Predictor:
    if isinstance(model, Predictor):
        return model
    if is_exported(model):
        return load(model, device=device, precision=precision)
    return replace(load_model(model, device, precision), with_features=with_features)


def facts_of(model: ModelLike) -> dict[str, Any]:
    """What is known of a model before it is loaded."""
    if isinstance(model, Predictor):
        return Predictor.facts(model)
    if is_exported(model):
        return load(model).facts()
    return read_facts(model_file(Path(model)), "model")


def tiling(tile: bool, size: int | None) -> bool | int:
    """The two flags as `Model.predict` takes them."""
    if size is not None and size < LEAST_TILE:
        raise InputError(f"--tile-size is {size}. It must be {LEAST_TILE} pixels or more.")
    return size or tile


def listed(images: Sources, stride: int) -> tuple[list[str], list[str]]:
    """The images to work on, and those that no output could name."""
    paths = list_images([images] if isinstance(images, str | Path) else images, stride=stride)
    odd = list(filter(NOT_UNICODE.search, paths))
    for path in odd:
        log.warning("%s %s", path, RENAME)
    if len(odd) == len(paths):
        raise InputError("There are no images to work on. Give images, folders, .txt lists or videos.")
    return list(filterfalse(NOT_UNICODE.search, paths)), odd
