"""The report's pictures, as small JPEGs within the page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset, Sample
from fewbox.data.images import UnreadableImage, image_size, load_image
from fewbox.report.drawing import Colour, class_colour, draw_boxes, scored_names
from fewbox.report.mistakes import Mistakes, Tally

SIDE = 640  # px
MOST_PICTURES = 6  # in a gallery
PIXEL_BUDGET = 20_000_000  # a gallery ends once it has decoded this many, as the run is waiting
TRUE, RIGHT, WRONG, NEITHER = (255, 230, 90), (86, 214, 255), (255, 150, 56), (165, 165, 165)


@dataclass(frozen=True)
class Picture:
    name: str
    views: list[str]  # data URLs
    readable: bool
    tally: Tally | None = None


class Backdrop:
    """An image at the report's size, or plain grey where it cannot be read."""

    def __init__(self, path: str, size: Sequence[float], white_level: int | None) -> None:
        self.name = "/".join(Path(path).parts[-2:])  # enough to find it; a report gets passed around
        image = None
        if Path(path).is_absolute():  # else it was not found, and this is only its name
            try:
                size, image = image_size(path), load_image(path, longest=SIDE, white_level=white_level)
            except UnreadableImage:
                image = None
        self.decoded_pixels = image.width * image.height if image else 0
        self.scale = SIDE / max(size)
        width, height = (max(1, round(side * self.scale)) for side in size)
        self.image = (image or Image.new("RGB", (1, 1), "#444")).resize((width, height), reducing_gap=2)

    def showing(self, boxes: np.ndarray, captions: list[str], colours: list[Colour]) -> str:
        jpeg = io.BytesIO()
        drawing = draw_boxes(self.image, boxes * self.scale, captions, colours, text_share=0.035)
        drawing.save(jpeg, "JPEG", quality=80, subsampling="4:4:4")
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def worst_images(truth: Dataset, mistakes: Mistakes, white_level: int | None) -> list[Picture]:
    """The images with the most misses and false alarms, each with its true boxes and with the model's."""
    tally, found = mistakes.per_image(), mistakes.table.found
    errors = tally.misses + tally.false_alarms
    pictures, pixels = [], 0
    for index in np.argsort(-errors, kind="stable")[:MOST_PICTURES]:
        if not errors[index] or pixels > PIXEL_BUDGET:
            break
        sample, rows = truth.samples[index], np.flatnonzero((found.images == index) & mistakes.shown)
        seen = Detections(found.boxes[rows], found.scores[rows], found.labels[rows], truth.classes)
        backdrop = Backdrop(sample.path, _size(sample, seen), white_level)
        names = [truth.classes[label] for label in sample.labels]
        colours = [
            RIGHT if mistakes.right[row] else WRONG if mistakes.wrong[row] else NEITHER for row in rows
        ]
        views = [
            backdrop.showing(sample.boxes, names, [NEITHER if flag else TRUE for flag in sample.ignored]),
            backdrop.showing(seen.boxes, scored_names(seen), colours),
        ]
        pictures.append(Picture(backdrop.name, views, backdrop.decoded_pixels > 0, tally[index]))
        pixels += backdrop.decoded_pixels
    return pictures


def _size(sample: Sample, seen: Detections) -> Sequence[float]:
    """The recorded size, or else one that holds the boxes."""
    if sample.width and sample.height:
        return sample.width, sample.height
    return (1.05 * np.vstack([sample.boxes, seen.boxes])[:, 2:].max(0, initial=1)).tolist()


def pseudo_images(pseudo: Sequence[tuple[str, Detections]], white_level: int | None) -> list[Picture]:
    pictures, pixels = [], 0
    for path, seen in pseudo[:MOST_PICTURES]:
        if pixels > PIXEL_BUDGET:
            break
        backdrop = Backdrop(path, (1, 1), white_level)
        if backdrop.decoded_pixels:
            view = backdrop.showing(seen.boxes, scored_names(seen), list(map(class_colour, seen.labels)))
            pictures.append(Picture(backdrop.name, [view], readable=True))
        pixels += backdrop.decoded_pixels
    return pictures
