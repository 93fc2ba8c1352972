"""Where objects are small beside their images, train on crops around them, at the scale that they need.

A step then costs the same whatever the image size, and little of it goes to background.
"""

import numpy as np

from fewbox.config import Settings
from fewbox.config.layers import Layer, Request
from fewbox.core import ranks
from fewbox.core.errors import InputError
from fewbox.datasets.tiling import Tiling
from fewbox.datasets.training_data import TrainingData
from fewbox.loading.decoding import SIZE_MULTIPLE
from fewbox.recipes.choices import affordable
from fewbox.recipes.speed import SIDE, UNIT_IMAGES
from fewbox.runs.run import Run

SMALL_BOX_PIXELS = 28
MOST_ENLARGEMENT, MOST_IMAGE_SIZE = 1.5, 1024  # of what is predicted at once
TILED_FROM = 1.3 * MOST_IMAGE_SIZE  # under it, shrinking costs less than overlapping tiles do
CROPS = 128, 256  # the least and the most pixels a side, up to one unit of work
LEAST_CROP = 64  # where the image size leaves no room for more
MOST_CROP_SHARE = 0.4  # of the image size; larger crops save too little
LEAST_VIEWS_PER_BOX = 100  # crops in a run; with fewer, more steps on the labels gain more than self-training
BATCH_PIXELS, LEAST_BATCH = 8 * 128, 4  # the sides of a step's labeled crops, added up


def size_for_objects(data: TrainingData, growth: float = 1) -> float:
    """The image size at which small objects show, as long as large ones fit in a crop."""
    for_small = SMALL_BOX_PIXELS / data.small_box_share()
    for_large = growth * CROPS[1] / data.large_box_share()
    return min(for_small, for_large, MOST_ENLARGEMENT * data.source_size())


def in_tiles(data: TrainingData, request: Request) -> TrainingData:
    """Images that would be too large at that size are cut into tiles, for training and for prediction."""
    side, wanted = request.settings.tile_size, size_for_objects(data)
    if side and data.tagged:
        raise InputError(
            "A tag speaks of a whole image, so --tagged cannot go with tiles. Give --tile-size 0."
        )
    if wanted > TILED_FROM and not (data.tagged or request.fixes("image_size") or request.fixes("tile_size")):
        side = round(data.source_size() * MOST_IMAGE_SIZE / wanted)
    largest = np.quantile(data.box_shares().max(1), 0.99) * data.source_size()
    return data.tiled(Tiling(side, round(min(1.25 * largest + 8, side / 2)))) if side else data


def crop_settings(data: TrainingData, request: Request, work: float) -> Layer:
    """Nothing, if whole images suit the data better. More `work` buys more context and larger batches."""
    if request.settings.detector != "fcos" or data.tagged:  # a tag speaks of the whole image
        return {}
    asked, growth, large = request.settings, max(1, work) ** 0.2, data.large_box_share()
    wanted = min(size_for_objects(data, growth), MOST_IMAGE_SIZE)
    size = asked.image_size if request.fixes("image_size") else in_cells(wanted)
    least = np.clip(MOST_CROP_SHARE * size // SIZE_MULTIPLE * SIZE_MULTIPLE, LEAST_CROP, growth * CROPS[0])
    crop = asked.augment.crop if request.fixes("augment.crop") else in_cells(max(least, large * size))
    if not 0 < crop <= MOST_CROP_SHARE * size:
        return {}
    batch = max(LEAST_BATCH, round(growth**3 * BATCH_PIXELS / crop), 2 * ranks.count())
    return {"image_size": size, "batch": batch, "unlabeled_batch": batch, "augment": {"crop": crop}}


def is_too_short(run: Run, settings: Settings) -> bool:
    """Whether the run is on crops, and its time will end with much still to learn from the labeled boxes."""
    if not (crop := settings.augment.crop) or run.budget.in_steps or run.data.tagged:
        return False
    crops = affordable(run)[0] * UNIT_IMAGES * (SIDE / crop) ** 2
    return crops < LEAST_VIEWS_PER_BOX * len(run.data.box_shares())


def in_cells(pixels: float) -> int:
    return SIZE_MULTIPLE * max(1, round(pixels / SIZE_MULTIPLE))
