"""Commands that use a trained model. Each answers mistakes before it takes the seconds to load torch."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain, filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fewbox.api import PathLike, Sources
from fewbox.api.data import annotation_files, read
from fewbox.core.boxes import Detections
from fewbox.core.errors import InputError, needs_extra
from fewbox.core.outputs import Output
from fewbox.core.stored import model_file, read_facts
from fewbox.core.terminal import show_logs
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.duplicates import MAX_DECODED_BYTES, content_key, find_copies
from fewbox.datasets.images import ValueRange, list_images, load_image
from fewbox.datasets.video import split_frame
from fewbox.datasets.write import (
    NOT_UNICODE,
    RENAME,
    annotation_output,
    as_jpeg,
    image_output,
    output_stems,
    save_frames,
    write_annotations,
    write_folder,
)
from fewbox.predictors.base import Predictor
from fewbox.predictors.results import mention_tiles, readable, tracked
from fewbox.predictors.suggestion import most_useful

if TYPE_CHECKING:
    from fewbox.predictors.model import Model

log = logging.getLogger(__name__)

Precision = Literal["auto", "fp32", "bf16", "fp16"]
ModelLike = PathLike | Predictor  # on the command line, a path
LEAST_TILE = 32  # pixels


@dataclass(frozen=True)
class Written:
    """A model's boxes, as they were written to `out`."""

    out: Path
    dataset: Dataset
    unreadable: list[str]

    @property
    def failed(self) -> bool:
        return bool(self.unreadable)

    def __str__(self) -> str:
        samples = self.dataset.samples
        text = (
            f"Wrote {sum(len(each.boxes) for each in samples)} boxes on {len(samples)} images to {self.out}"
        )
        return text + (f"\n{len(self.unreadable)} image(s) could not be read." if self.failed else "")


def load(path: PathLike, /, *, device: str = "auto", precision: Precision = "auto") -> "Model":
    """Open a model file or a run folder."""
    facts_of(path)
    from fewbox.core.hardware import Hardware
    from fewbox.predictors.model import Model

    return Model.load(Path(path), Hardware.choose(device, precision))


def predict(
    model: ModelLike,
    images: Sources,
    /,
    *,
    out: PathLike,
    format: str | None = None,
    threshold: float | None = None,
    draw: PathLike | None = None,
    descend: bool = False,
    tile: bool = False,
    tile_size: int | None = None,
    video_stride: int = 1,
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
) -> Written:
    """Find the objects in images and videos.

    Args:
        model: A model file or a run folder.
        images: Images, folders, text files of paths, or videos.
        out: The file or, for yolo, voc and labelme, the folder to write.
        format: coco, yolo, voc, cvat, labelme, label-studio or csv. By default, the suffix of --out says.
        threshold: The lowest score to report; by default, the one chosen in training.
        draw: Also write each image with its boxes to this folder.
        descend: With a class tree, stop at an inner node where no kind of it is sure enough.
        tile: Cut each image into tiles as large as the training images were. For mosaics and scans.
        tile_size: Cut each image into tiles of this many pixels.
        video_stride: Every how many frames of a video are used.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace earlier outputs that nobody has changed.
    """
    show_logs()
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold is {threshold}. It must be from 0 to 1, such as 0.4.")
    side, facts = tiling(tile, tile_size), facts_of(model)
    if descend and not facts.get("tree", True):
        raise InputError(
            f"--descend needs a class tree, and {model} has none. Leave it out, or train with --tree."
        )
    output = annotation_output(Path(out), format, "predictions", overwrite)
    drawings = image_output(Path(draw), overwrite) if draw else None
    if drawings and drawings.path.resolve() == output.path.resolve():
        raise InputError(f"--out and --draw are both {out}. Give each its own path.")
    paths, unreadable = _listed(images, video_stride)
    for each in filter(None, (output, drawings)):
        each.check(paths)

    loaded = predictor_for(model, device, precision).with_options(side, descend)
    seen = readable(
        loaded, paths, loaded.threshold if threshold is None else threshold, "Predicting", unreadable
    )
    dataset = Dataset(loaded.classes, [sample.with_detections(found) for sample, found in seen])
    if not side:
        mention_tiles(dataset.samples, loaded.source_size)
    write_annotations(dataset, output)
    if drawings:
        write_folder(_drawings(dataset, loaded.value_range), drawings)
    return Written(Path(out), dataset, unreadable)


def _drawings(dataset: Dataset, value_range: ValueRange | None) -> Iterator[tuple[str, bytes]]:
    from fewbox.core.drawing import draw

    names = output_stems([sample.path for sample in dataset.samples])
    for name, sample in tracked(zip(names, dataset.samples, strict=True), len(names), "Drawing"):
        assert sample.scores is not None
        found = Detections(sample.boxes, sample.scores, sample.labels, dataset.classes)
        yield f"{name}.jpg", as_jpeg(draw(load_image(sample.path, value_range=value_range), found), 90)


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
        model: A model file or a run folder.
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
    paths, unreadable = _listed(images, video_stride)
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
    return Written(Path(out), dataset, unreadable)


def export(model: PathLike, /, *, out: PathLike, overwrite: bool = False) -> Path:
    """Write a model as ONNX, with scaling, normalisation and NMS inside.

    Args:
        model: A model file or a run folder.
        out: The .onnx file to write.
        overwrite: Replace an earlier output that nobody has changed.
    """
    show_logs()
    facts_of(model)
    if Path(out).suffix != ".onnx":
        raise InputError(f"--out is {out}. Give a file name that ends in .onnx.")
    output = Output(Path(out), "a model", overwrite)
    output.check([model_file(Path(model))])
    with needs_extra("export"):
        import_module("onnxscript")
    from fewbox.predictors.export import write_onnx

    with output.writing() as scratch:
        write_onnx(load(model, device="cpu", precision="fp32"), scratch)
    return Path(out)


def predictor_for(
    model: ModelLike, device: str, precision: Precision, with_features: bool = False
) -> Predictor:
    if isinstance(model, Predictor):
        return model
    return replace(load(model, device=device, precision=precision), with_features=with_features)


def facts_of(model: ModelLike) -> dict[str, Any]:
    """What is known of a model before it is loaded."""
    if isinstance(model, Predictor):
        return {"classes": model.classes, "trained_on": model.trained_on}
    return read_facts(model_file(Path(model)), "model")


def tiling(tile: bool, size: int | None) -> bool | int:
    """The two flags as `Model.predict` takes them."""
    if size is not None and size < LEAST_TILE:
        raise InputError(f"--tile-size is {size}. It must be {LEAST_TILE} pixels or more.")
    return size or tile


def _listed(images: Sources, stride: int) -> tuple[list[str], list[str]]:
    """The images to work on, and those that no output could name."""
    paths = list_images([images] if isinstance(images, str | Path) else images, stride=stride)
    odd = list(filter(NOT_UNICODE.search, paths))
    for path in odd:
        log.warning("%s %s", path, RENAME)
    if len(odd) == len(paths):
        raise InputError("There are no images to work on. Give images, folders, .txt lists or videos.")
    return list(filterfalse(NOT_UNICODE.search, paths)), odd
