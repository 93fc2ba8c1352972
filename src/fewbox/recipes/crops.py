"""Where objects are small beside their images, train on crops around them, at the scale that they need.

A step then costs the same whatever the image size, and little of it goes to background.
"""

import numpy as np

from fewbox.config.layers import Layer, Request
from fewbox.core import ranks
from fewbox.datasets.training_data import TrainingData
from fewbox.loading.decoding import SIZE_MULTIPLE

SMALL_BOX_PIXELS = 28
MOST_ENLARGEMENT, MOST_IMAGE_SIZE = 1.5, 1024  # prediction takes whole images
CROPS = 128, 256  # the least and the most pixels a side, up to one unit of work
MOST_CROP_SHARE = 0.4  # of the image size; larger crops save too little
BATCH_PIXELS, LEAST_BATCH = 8 * 128, 4  # the sides of a step's labeled crops, added up


def crop_settings(data: TrainingData, request: Request, work: float) -> Layer:
    """Nothing, if whole images suit the data better. More `work` buys more context and larger batches."""
    if request.settings.detector != "fcos" or data.tagged:  # a tag speaks of the whole image
        return {}
    asked, growth, large = request.settings, max(1, work) ** 0.2, large_box_share(data)
    (least, most), small = (growth * side for side in CROPS), data.small_box_share()
    wanted = min(
        SMALL_BOX_PIXELS / small, most / large, MOST_ENLARGEMENT * data.source_size(), MOST_IMAGE_SIZE
    )
    size = asked.image_size if request.fixes("image_size") else in_cells(wanted)
    crop = asked.augment.crop if request.fixes("augment.crop") else in_cells(max(least, large * size))
    if not 0 < crop <= MOST_CROP_SHARE * size:
        return {}
    batch = max(LEAST_BATCH, round(growth**3 * BATCH_PIXELS / crop), 2 * ranks.count())
    return {"image_size": size, "batch": batch, "unlabeled_batch": batch, "augment": {"crop": crop}}


def in_cells(pixels: float) -> int:
    return SIZE_MULTIPLE * max(1, round(pixels / SIZE_MULTIPLE))


def large_box_share(data: TrainingData) -> float:
    """The long side of a large box, or of a usual one of the class whose boxes are largest."""
    sides = data.box_shares().max(1)
    labels = np.concatenate([sample.labels[~sample.ignored] for sample in data.labeled])
    return float(
        max(np.quantile(sides, 0.9), *(np.median(sides[labels == label]) for label in np.unique(labels)))
    )
