"""Writing a data set or a model's boxes in any format."""

import io
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image

from fewbox.core.errors import InputError
from fewbox.core.outputs import Content, Output
from fewbox.core.paths import shared_prefix
from fewbox.datasets.dataset import Dataset, Kind, Sample
from fewbox.datasets.files import IMAGE_SUFFIXES, is_image
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.images import load_image
from fewbox.datasets.read import gc_paused
from fewbox.datasets.video import is_video, split_frame

NOT_UNICODE = re.compile("[\ud800-\udfff]")  # what Python makes of the bytes of a name that is not UTF-8
RENAME = "has a name that is not UTF-8, which annotation files cannot hold. Rename it."


def annotation_output(out: Path, format: str | None, content: Content, overwrite: bool) -> Output:
    """Where annotations go, and their format. Without `format`, the suffix picks it, and else it is COCO."""
    if format and format not in FORMATS:
        raise InputError(f"There is no format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    suffix = "" if out.is_dir() else out.suffix.lower()
    files = {name: each.suffix for name, each in FORMATS.items() if not each.per_image}
    format = format or next((name for name in files if files[name] == suffix), "coco")
    target = FORMATS[format]
    known = is_image(suffix) or is_video(suffix) or any(each.suffix == suffix for each in FORMATS.values())
    if known and suffix != files.get(format):
        right = "a folder" if target.per_image else f"a {target.suffix} file"
        raise InputError(f"{out} ends in {suffix}, but {format} is written as {right}. Change one of them.")
    if not target.per_image:
        file = out / f"annotations{target.suffix}" if out.is_dir() else out
        return Output(file, content, overwrite, (), format)
    linked = (".yaml", *IMAGE_SUFFIXES) if format == "yolo" else ()
    return Output(out, content, overwrite, (target.suffix, *linked), format)


def image_output(out: Path, overwrite: bool) -> Output:
    """A folder of drawings or frames."""
    if (is_video(out.name) or is_image(out.name)) and not out.is_dir():
        raise InputError(
            f"{out} names one file, but each image is written as a JPEG of its own. Give a folder."
        )
    return Output(out, "images", overwrite, IMAGE_SUFFIXES)


def write_dataset(dataset: Dataset, format: str, out: Path, *, overwrite: bool = False) -> list[str]:
    """Write a data set as one file or as a folder. Returns what the format could not hold."""
    output = annotation_output(out, format, "labels", overwrite)
    output.check()
    return write_annotations(dataset, output)


@gc_paused()
def write_annotations(dataset: Dataset, output: Output) -> list[str]:
    """Returns what the format could not hold. The boxes of samples with `scores` are marked as a model's."""
    format, paths = output.annotations, unicode_paths(dataset)
    target = FORMATS[format]
    sizeless = [each.path for each in dataset.samples if len(each.boxes) and not (each.width and each.height)]
    if sizeless and format in ("yolo", "label-studio"):
        raise InputError(f"{format} needs the size of {sizeless[0]}. Give its folder with --images.")
    if target.write_folder:
        folder = Path(os.path.abspath(output.path))
        write_folder(target.write_folder(dataset, output_stems(paths), folder), output)
    elif target.write_file:
        with output.writing() as scratch:
            scratch.write_bytes(target.write_file(dataset, short_names(paths)))
    return _unsupported(dataset, format)


def unicode_paths(dataset: Dataset) -> list[str]:
    paths = [each.path for each in dataset.samples]
    if odd := next(filter(NOT_UNICODE.search, paths), None):
        raise InputError(f"{odd} {RENAME}")
    return paths


def short_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folder that they all share, so that two images of one name stay apart."""
    shared = shared_prefix(filter(os.path.isabs, paths))
    return [path.removeprefix(shared).replace(os.sep, "/") for path in paths]


def output_stems(paths: Sequence[str]) -> list[str]:
    """For each image a relative name without a suffix: no two alike, and none that leaves its folder."""
    taken: dict[str, str] = {}
    for name in short_names(paths):
        parts = (re.sub(r'[\x00-\x1f<>:"|?*]', "_", part).lstrip(". ") for part in re.split(r"[/\\]", name))
        name = "/".join(filter(None, parts)) or "image"
        choices = (name.rpartition(".")[0] if is_image(name) else name, name, f"{name}-{len(taken)}")
        free = next((each for each in choices if each.casefold() not in taken), f"{name}-{len(taken)}-")
        taken[free.casefold()] = free
    return list(taken.values())


def write_folder(files: Iterable[tuple[str, bytes | Path]], output: Output) -> None:
    """`files` are names, each with its content or with the path that it links to."""
    with output.writing() as scratch:
        for name, content in files:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (scratch / name).write_bytes(content)
            else:
                _link(content.resolve(), scratch / name)


def _link(image: Path, link: Path) -> None:
    try:
        link.symlink_to(image)
    except OSError:  # Windows and some drives have no links
        shutil.copyfile(image, link)


def _unsupported(dataset: Dataset, format: str) -> list[str]:
    samples = dataset.samples
    unused = set(range(len(dataset.classes))).difference(*(each.labels.tolist() for each in samples))
    flag = {"coco": "iscrowd", "voc": "difficult"}.get(format, "ordinary boxes")
    counted = {
        "crowd": (sum(each.crowd.sum() for each in samples), f"crowd box(es): they were written as {flag}"),
        "difficult": (
            sum(each.difficult.sum() for each in samples),
            f"difficult box(es): they were written as {flag}",
        ),
        "tags": (sum(bool(each.tags) for each in samples), "tagged image(s): their tags were left out"),
        "unlabeled": (
            sum(each.kind is Kind.UNLABELED and not each.is_annotated for each in samples),
            "unlabeled image(s): they were left out, so as not to be taken for empty",
        ),
        "classes": (len(unused), "class(es) without boxes: they were left out"),
        "declared": (
            sum(each.declared is not None for each in samples),
            "image(s) that were labeled for only some classes: they now seem labeled for all",
        ),
        "splits": (len(dataset.splits) * (len(dataset.splits) > 1), "splits: convert each with --split"),
    }
    lost = [each for what, each in counted.items() if each[0] and what not in FORMATS[format].holds]
    return [f"{format} output cannot hold the {count} {what}." for count, what in lost]


def save_frames(samples: Sequence[Sample], folder: Path) -> list[Sample]:
    """The samples with each video frame saved as a JPEG in `folder`, where a labelling tool can open it."""
    frames = [each.path for each in samples if split_frame(each.path)]
    names = [f"{each.replace('#frame=', '_frame_')}.jpg" for each in output_stems(frames)]
    if frames:  # earlier ones stay, as labels may refer to them by now
        output = replace(image_output(folder, overwrite=True), grows=True)
        write_folder(zip(names, map(as_jpeg, map(load_image, frames)), strict=True), output)
    saved = {frame: str(folder.absolute() / name) for frame, name in zip(frames, names, strict=True)}
    return [replace(each, path=saved.get(each.path, each.path)) for each in samples]


def as_jpeg(image: Image, quality: int = 95) -> bytes:
    image.save(content := io.BytesIO(), "JPEG", quality=quality)
    return content.getvalue()
