"""Commands on data sets. None of them imports torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fewbox.api import PathLike
from fewbox.core.errors import InputError
from fewbox.core.terminal import show_logs
from fewbox.datasets import check as checking
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.layout import find_layout
from fewbox.datasets.read import read_dataset, show_problems
from fewbox.datasets.split import split_dataset, split_output, write_split
from fewbox.datasets.write import annotation_output, write_annotations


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


def annotation_files(*data: PathLike | None) -> Iterator[str]:
    """Those that are read, found only when an output asks whether it would replace one."""
    for path in filter(None, data):
        yield from find_layout(path).files if Path(path).is_dir() else [str(path)]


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
    out: PathLike,
    to: str | None = None,
    images: PathLike | None = None,
    split: str | None = None,
    overwrite: bool = False,
) -> Conversion:
    """Write a data set in another format, and say what that format cannot hold.

    Args:
        data: An annotation file or a folder, in any format.
        out: The file or, for yolo, voc and labelme, the folder to write.
        to: coco, yolo, voc, cvat, labelme, label-studio or csv. By default, the suffix of --out says.
        images: One more folder in which to look for images.
        split: The split to convert; by default, all.
        overwrite: Replace an earlier output that nobody has changed.
    """
    show_logs()
    output = annotation_output(Path(out), to, "labels", overwrite)
    output.check(annotation_files(data))
    dataset = read(data, images, split, need_images=False)
    show_problems(dataset)
    return Conversion(Path(out), dataset, write_annotations(dataset, output))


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
        overwrite: Replace an earlier output that nobody has changed.
    """
    show_logs()
    if Path(out).resolve() == find_layout(data).root.resolve():
        raise InputError(
            f"{out} holds the data set, and would then be read as the split. Choose another --out."
        )
    output = split_output(Path(out), overwrite)
    output.check(annotation_files(data, published))
    dataset = read(data, images, split, prefer="train")
    show_problems(dataset)
    labeled, hidden = split_dataset(dataset, fraction, seed, Path(published) if published else None)
    write_split(dataset, labeled, hidden, output)
    return labeled, hidden
