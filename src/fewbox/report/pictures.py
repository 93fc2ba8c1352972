"""The report's galleries, as small JPEGs within the page."""

import base64
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewbox.core.boxes import Detections
from fewbox.core.drawing import Colour, draw
from fewbox.datasets.dataset import Sample
from fewbox.datasets.images import UnreadableImage, ValueRange, image_size, load_image
from fewbox.evaluation.coco import FALSE_POSITIVE
from fewbox.report.errors import Errors

SIDE = 640  # px
MAX_PICTURES = 6  # in a gallery
MAX_PIXELS = 20_000_000  # a gallery ends once it has decoded this many, as the run is waiting
TRUTH, TP, FP, IGNORED = (255, 230, 90), (86, 214, 255), (255, 150, 56), (165, 165, 165)

# An image; the boxes of each view, with their colours if not by class; its TP, FP and FN if it was scored.
Entry = tuple[Sample, list[tuple[Detections, list[Colour]]], np.ndarray | None]


def worst_images(errors: Errors) -> Iterator[Entry]:
    """The images with the most errors, each with its ground truth and with the model's detections."""
    table = errors.table
    counts = errors.counts("images", len(table.samples))
    totals = counts[:, 1:].sum(1)
    for index in np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]:
        sample, rows = table.samples[index], (table.found.images == index) & errors.kept
        truth = Detections(sample.boxes, np.full(len(sample.boxes), np.nan), sample.labels, table.classes)
        own = table.found[rows]
        found = Detections(own.boxes, own.scores, own.labels, table.classes)
        colours = [TP if at >= 0 else FP if at == FALSE_POSITIVE else IGNORED for at in errors.matches[rows]]
        views = [(truth, [IGNORED if flag else TRUTH for flag in sample.ignored]), (found, colours)]
        yield sample, views, counts[index]


def gallery(entries: Iterable[Entry], value_range: ValueRange | None) -> list[dict[str, Any]]:
    """Draw the first entries. An image that cannot be read is plain grey if it was scored, else left out."""
    pictures: list[dict[str, Any]] = []
    pixels = 0
    for sample, views, counts in entries:
        extent = 1.05 * np.vstack([boxes.boxes for boxes, _ in views])[:, 2:].max(0, initial=1)
        size, image = (sample.width or extent[0], sample.height or extent[1]), None
        if Path(sample.path).is_absolute():  # else it was not found, and this is only its name
            with suppress(UnreadableImage):
                image = load_image(
                    sample.path, longest=None if sample.window else SIDE, value_range=value_range
                )
                size, pixels = image_size(sample.path), pixels + image.width * image.height
                if sample.window:
                    image, size = image.crop(sample.window), (sample.width, sample.height)
        if image or counts is not None:
            urls = [_data_url(image or Image.new("RGB", (1, 1), "#444"), size, *view) for view in views]
            name = "/".join(Path(sample.path).parts[-2:])  # enough to find it; a report gets passed around
            pictures.append({"name": name, "urls": urls, "readable": bool(image), "counts": counts})
        if len(pictures) == MAX_PICTURES or pixels > MAX_PIXELS:
            break
    return pictures


def _data_url(image: Image.Image, size: tuple, found: Detections, colours: list[Colour]) -> str:
    """`size` is that of the original image, in whose pixels the boxes are."""
    scale, jpeg = SIDE / max(size), io.BytesIO()
    image = image.resize((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))), reducing_gap=2)
    drawing = draw(image, replace(found, boxes=found.boxes * scale), colours, text_share=0.035)
    drawing.save(jpeg, "JPEG", quality=80, subsampling="4:4:4")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
