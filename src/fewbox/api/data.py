"""Commands on data sets. None of them imports torch."""

from pathlib import Path

from fewbox.api import PathLike
from fewbox.data.dataset import Dataset
from fewbox.data.read import read_dataset
from fewbox.data.split import write_split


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
