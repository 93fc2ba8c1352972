"""Writing a data set or a model's boxes in any format."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fewbox.data.dataset import Dataset, Kind, Sample
from fewbox.data.files import is_image, read_text
from fewbox.data.formats import FORMATS
from fewbox.data.images import load_image
from fewbox.data.read import paused_collector
from fewbox.data.video import split_frame
from fewbox.errors import InputError
from fewbox.outputs import refuse_existing, whole_file

MANIFEST = ".fewbox-files"  # in an output folder: all that --overwrite may remove


@paused_collector()
def write_dataset(dataset: Dataset, format: str, out: Path, *, overwrite: bool = False) -> list[str]:
    """Write one file (coco, cvat, label-studio) or a folder. Returns what the format could not hold.

    The boxes of samples with `scores` are marked as a model's.
    """
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    refuse_existing(out, overwrite)
    target, out = FORMATS[format], Path(os.path.abspath(out))
    sizeless = [each.path for each in dataset.samples if len(each.boxes) and not (each.width and each.height)]
    if sizeless and format in ("yolo", "label-studio"):
        raise InputError(f"{format} needs the size of {sizeless[0]}. Give its folder with --images.")
    paths = [each.path for each in dataset.samples]
    if target.write_folder:
        write_folder(target.write_folder(dataset, output_stems(paths), out), out)
    elif target.write_file:
        with whole_file(out / f"annotations{target.suffix}" if out.is_dir() else out) as scratch:
            scratch.write_bytes(target.write_file(dataset, short_names(paths)))
    return _losses(dataset, format)


def short_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folder that they all share, so that two images of one name stay apart."""
    folders = {path.rpartition(os.sep)[0] or os.sep for path in paths if os.path.isabs(path)}
    shared = os.path.join(os.path.commonpath(folders), "") if folders else ""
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


def write_folder(files: Iterable[tuple[str, bytes | Path]], out: Path) -> None:
    """Build the folder beside `out`, and move it in once it is whole."""
    if out.is_file():
        raise InputError(f"{out} is a file, and this format is a folder. Choose another path.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as temporary:
            scratch, names = Path(temporary, "folder"), []
            scratch.mkdir()
            for name, content in files:
                names.append(name)
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    (scratch / name).write_bytes(content)
                else:
                    _link(content.resolve(), scratch / name)
            (scratch / MANIFEST).write_text("\n".join(names), encoding="utf-8")
            if out.exists():
                _replace_contents(scratch, names, out)
            else:
                scratch.rename(out)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror}. Free some space or choose another."
        ) from error


def _link(image: Path, link: Path) -> None:
    try:
        link.symlink_to(image)
    except OSError:  # Windows and some drives have no links
        shutil.copyfile(image, link)


def _replace_contents(scratch: Path, names: list[str], out: Path) -> None:
    ours = set(read_text(out / MANIFEST).splitlines()) if (out / MANIFEST).exists() else set()
    if theirs := [name for name in names if name not in ours and os.path.lexists(out / name)]:
        raise InputError(
            f"{out / theirs[0]} would be replaced, and fewbox did not write it. Choose another --out."
        )
    for name in ours:
        if (out / name).parent.resolve().is_relative_to(out.resolve()):
            (out / name).unlink(missing_ok=True)
    for name in (MANIFEST, *names):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(scratch / name, out / name)


def _losses(dataset: Dataset, format: str) -> list[str]:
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
    stems = (each.replace("#frame=", "_frame_") for each in output_stems(frames))
    saved = {frame: folder.absolute() / f"{name}.jpg" for frame, name in zip(frames, stems, strict=True)}
    for frame, path in saved.items():
        with whole_file(path) as scratch:
            load_image(frame).save(scratch, "JPEG", quality=95)
    return [replace(each, path=str(saved.get(each.path, each.path))) for each in samples]
