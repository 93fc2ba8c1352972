"""Commands that use a trained model. Each answers mistakes before it takes the seconds to load torch."""

import io
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fewbox.api import PathLike, Sources
from fewbox.api.data import read, refuse_annotations, refuse_output
from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.data.duplicates import content_key
from fewbox.data.images import list_images, load_image
from fewbox.data.video import split_frame
from fewbox.data.write import MANIFEST, output_stems, save_frames, write_dataset, write_folder
from fewbox.errors import InputError, needs_extra
from fewbox.inference.results import as_sample, mention_tiles, readable, tracked
from fewbox.stored import model_file, read_facts
from fewbox.terminal import show_logs

if TYPE_CHECKING:
    from fewbox.inference.model import Model

log = logging.getLogger(__name__)

Precision = Literal["auto", "fp32", "bf16", "fp16"]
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
    from fewbox.hardware import Hardware
    from fewbox.inference.model import Model

    return Model.load(Path(path), Hardware.choose(device, precision))


def predict(
    model: PathLike,
    images: Sources,
    /,
    *,
    out: PathLike,
    format: str = "coco",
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
        format: coco, yolo, voc, cvat, labelme or label-studio.
        threshold: The lowest score to report; by default, the one chosen in training.
        draw: Also write each image with its boxes to this folder.
        descend: With a class tree, stop at an inner node where no kind of it is sure enough.
        tile: Cut each image into tiles as large as the training images were. For mosaics and scans.
        tile_size: Cut each image into tiles of this many pixels.
        video_stride: Every how many frames of a video are used.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace existing outputs.
    """
    show_logs()
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"--threshold is {threshold}. It must be from 0 to 1, such as 0.4.")
    side, tree = tiling(tile, tile_size), facts_of(model).get("tree")
    if descend and not tree:
        raise InputError(
            f"--descend needs a class tree, and {model} has none. Leave it out, or train with --tree."
        )
    refuse_annotations(Path(out), format, overwrite)
    if draw:
        refuse_output(Path(draw), overwrite, folder=True)
        if Path(draw).resolve() == Path(out).resolve():
            raise InputError(f"--out and --draw are both {out}. Give each its own path.")
    paths = _listed(images, video_stride, [out, draw] if draw else [out])

    loaded, unreadable = load(model, device=device, precision=precision), list[str]()
    seen = readable(
        paths, loaded.survey(paths, threshold, tile=side, descend=descend), "Predicting", unreadable
    )
    dataset = Dataset(loaded.names(descend), [as_sample(path, *each) for path, each in seen])
    if not side:
        mention_tiles(dataset.samples, loaded.source_size)
    write_dataset(dataset, format, Path(out), overwrite=overwrite)
    if draw:
        write_folder(_drawings(dataset, loaded.white_level), Path(draw).absolute())
    return Written(Path(out), dataset, unreadable)


def _drawings(dataset: Dataset, white_level: int | None) -> Iterator[tuple[str, bytes]]:
    from fewbox.report.drawing import draw

    names = output_stems([sample.path for sample in dataset.samples])
    for name, sample in tracked(zip(names, dataset.samples, strict=True), len(names), "Drawing"):
        assert sample.scores is not None
        found, content = Detections(sample.boxes, sample.scores, sample.labels, dataset.classes), io.BytesIO()
        draw(load_image(sample.path, white_level=white_level), found).save(content, "JPEG", quality=90)
        yield f"{name}.jpg", content.getvalue()


def suggest(
    model: PathLike,
    images: Sources,
    /,
    *,
    count: int,
    out: PathLike,
    format: str = "coco",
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
        format: coco, yolo, voc, cvat, labelme or label-studio.
        labeled: The data that is labeled already. The picks are unlike it, and favour its rare classes.
        labeled_images: One more folder in which to look for its images.
        video_stride: Every how many frames of a video are used.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace an existing output.
    """
    show_logs()
    if count < 1:
        raise InputError(f"--count is {count}. It must be 1 or more.")
    trained_on = set(facts_of(model).get("trained_on", ()))
    frames = Path(f"{os.path.splitext(os.path.abspath(out))[0]}-frames")
    refuse_annotations(Path(out), format, overwrite)
    paths = _listed(images, video_stride, [out])
    if any(map(split_frame, paths)):
        refuse_output(frames, overwrite, folder=True)
    done = read(labeled, labeled_images, None) if labeled else Dataset((), [])
    by_people = [
        each for each in done.samples if each.is_annotated and (each.scores is None or each.accepted)
    ]
    keys = trained_on.union(content_key(sample.path) for sample in by_people)
    candidates = [path for path in paths if not keys or content_key(path) not in keys]
    if not candidates:
        raise InputError(f"All {len(paths)} images are labeled already. Give some that are not.")
    known = [sample.path for sample in by_people] or sorted(set(paths) - set(candidates))

    from fewbox.inference.suggestion import most_useful

    loaded, unreadable = load(model, device=device, precision=precision), list[str]()
    samples = most_useful(loaded, candidates, known, replace(done, samples=by_people), count, unreadable)
    if len(samples) < count:
        log.warning("Only %d images are neither labeled nor copies of each other.", len(samples))
    dataset = Dataset(loaded.classes, save_frames(samples, frames))
    write_dataset(dataset, format, Path(out), overwrite=overwrite)
    return Written(Path(out), dataset, unreadable)


def export(model: PathLike, /, *, out: PathLike, overwrite: bool = False) -> Path:
    """Write a model as ONNX, with scaling, normalisation and NMS inside.

    Args:
        model: A model file or a run folder.
        out: The .onnx file to write.
        overwrite: Replace an existing output.
    """
    show_logs()
    facts_of(model)
    if Path(out).suffix != ".onnx":
        raise InputError(f"--out is {out}. Give a file name that ends in .onnx.")
    refuse_output(Path(out), overwrite)
    with needs_extra("export"):
        import_module("onnxscript")
    from fewbox.inference.export import write_onnx

    write_onnx(load(model, device="cpu", precision="fp32"), Path(out))
    return Path(out)


def facts_of(model: PathLike) -> dict[str, Any]:
    return read_facts(model_file(Path(model)), "model")


def tiling(tile: bool, size: int | None) -> bool | int:
    """The two flags as `Model.predict` takes them."""
    if size is not None and size < LEAST_TILE:
        raise InputError(f"--tile-size is {size}. It must be {LEAST_TILE} pixels or more.")
    return size or tile


def _listed(images: Sources, stride: int, outputs: list[PathLike]) -> list[str]:
    """The images, without those that an earlier run wrote to the same outputs."""
    earlier = tuple(os.path.abspath(each) + os.sep for each in outputs if Path(each, MANIFEST).exists())
    sources = [images] if isinstance(images, str | Path) else images
    paths = [path for path in list_images(sources, stride=stride) if not path.startswith(earlier)]
    if not paths:
        raise InputError("There are no images to work on. Give images, folders, .txt lists or videos.")
    return paths
