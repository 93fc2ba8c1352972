"""Commands on data sets. None of them imports torch."""

import os
from dataclasses import dataclass
from pathlib import Path

from fewbox.api import PathLike
from fewbox.data import check as checking
from fewbox.data.dataset import Dataset
from fewbox.data.formats import FORMATS
from fewbox.data.read import read_dataset, show_problems
from fewbox.data.split import write_split
from fewbox.data.write import write_dataset
from fewbox.errors import InputError
from fewbox.outputs import refuse_existing
from fewbox.terminal import show_logs


def read(
    data: PathLike,
    images: PathLike | None,
    split: str | None,
    prefer: str | None = None,
    need_images: bool = True,
) -> Dataset:
    return read_dataset(
        data, images=Path(images) if images else None, split=split, prefer=prefer, need_images=need_images
    )


def refuse_output(out: Path, overwrite: bool, *, folder: bool = False) -> None:
    """Stop now, and not after the work, if `out` cannot be written."""
    refuse_existing(out, overwrite)
    start = out.absolute() if folder or out.is_dir() else out.absolute().parent
    home = next(each for each in (start, *start.parents) if each.exists())
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise InputError(f"Cannot write {out}: {home} is not a folder open to writing. Choose another path.")


def refuse_annotations(out: Path, format: str, overwrite: bool) -> None:
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}. Choose one of: {', '.join(FORMATS)}.")
    refuse_output(out, overwrite, folder=FORMATS[format].per_image)


def check(
    data: PathLike, /, *, images: PathLike | None = None, split: str | None = None
) -> checking.CheckResult:
    """Count what a data set holds, and list each problem with its file and its fix.

    Args:
        data: An annotation file or a folder, in any format.
        images: One more folder in which to look for images.
        split: The split to check; by default, all.
    """
    return checking.check(data, images=Path(images) if images else None, split=split)


@dataclass(frozen=True)
class Conversion:
    out: Path
    dataset: Dataset
    losses: list[str]  # what the format could not hold

    def __str__(self) -> str:
        annotated = [sample for sample in self.dataset.samples if sample.is_annotated]
        boxes = sum(len(sample.boxes) for sample in annotated)
        return "\n".join([f"Wrote {boxes} boxes on {len(annotated)} images to {self.out}", *self.losses])


def convert(
    data: PathLike,
    /,
    *,
    to: str,
    out: PathLike,
    images: PathLike | None = None,
    split: str | None = None,
    overwrite: bool = False,
) -> Conversion:
    """Write a data set in another format, and say what that format cannot hold.

    Args:
        data: An annotation file or a folder, in any format.
        to: coco, yolo, voc, cvat, labelme or label-studio.
        out: The file or, for yolo, voc and labelme, the folder to write.
        images: One more folder in which to look for images.
        split: The split to convert; by default, all.
        overwrite: Replace an existing output.
    """
    show_logs()
    refuse_annotations(Path(out), to, overwrite)
    if os.path.exists(data) and os.path.exists(out) and os.path.samefile(data, out):
        raise InputError(f"{out} is the data set itself, which is never rewritten. Choose another --out.")
    dataset = read(data, images, split, need_images=False)
    show_problems(dataset)
    return Conversion(Path(out), dataset, write_dataset(dataset, to, Path(out), overwrite=overwrite))


def split(
    data: PathLike,
    /,
    *,
    out: PathLike,
    fraction: float = 0.1,
    seed: int = 0,
    published: PathLike | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    overwrite: bool = False,
) -> tuple[Dataset, Dataset]:
    """Hide the boxes of most images, to measure what unlabeled images add.

    Args:
        data: An annotation file or a folder, in any format.
        out: The folder for labeled.json, unlabeled.txt and hidden.json.
        fraction: The share of the images that keep their boxes.
        seed: Decides which those are.
        published: Take them from Unbiased Teacher's COCO_supervision.txt instead.
        images: One more folder in which to look for images.
        split: The split to divide; by default, train.
        overwrite: Replace an existing output.
    """
    dataset = read(data, images, split, prefer="train")
    source = Path(published) if published else None
    return write_split(
        dataset, Path(out), fraction=fraction, seed=seed, published=source, overwrite=overwrite
    )
