"""A detector whose right answers are known: it finds one rectangle each of pure red, green and blue."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from fewbox.cli import main
from fewbox.config import Settings
from fewbox.core.hardware import Hardware
from fewbox.models import DETECTORS, create_detector
from fewbox.models.base import Detector
from fewbox.models.suppression import Candidates
from fewbox.predictors.model import Model

CLASSES = ("red", "green", "blue")
SCORES = (0.9, 0.6, 0.4)
THRESHOLD = 0.5
RED, GREEN, BLUE = (10, 20, 40, 60), (50, 10, 90, 30), (60, 40, 80, 60)


def use_colours(monkeypatch):
    """A model of 96 px, trained on images of 192 px. Its file opens while the patch lasts."""
    monkeypatch.setitem(DETECTORS, "fcos", Colours)
    monkeypatch.setattr("fewbox.models.create_backbone", lambda *_: None)
    settings = Settings(image_size=96)
    detector = create_detector(settings, CLASSES, None)
    return Model(detector, settings, Hardware.choose("cpu"), THRESHOLD, source_size=192)


def run(line):
    return main(line.split())


def scene(size, background=(100, 100, 100), **boxes):
    image = Image.new("RGB", size, background)
    for colour, box in boxes.items():
        image.paste(tuple(255 * (name == colour) for name in CLASSES), box)
    return image


def write_truth(path, boxes, score=None):
    """`boxes` maps each file name to its classes and their corners."""
    names = list(dict.fromkeys(name for each in boxes.values() for name in each))
    rows = [(at, name, box) for at, each in enumerate(boxes.values()) for name, box in each.items()]
    content = {
        "images": [{"id": at, "file_name": name, "width": 96, "height": 64} for at, name in enumerate(boxes)],
        "categories": [{"id": at + 1, "name": name} for at, name in enumerate(names)],
        "annotations": [
            {
                "image_id": at,
                "category_id": names.index(name) + 1,
                "bbox": [x, y, right - x, bottom - y],
                "score": score,
            }
            for at, name, (x, y, right, bottom) in rows
        ],
    }
    Path(path).write_text(json.dumps(content))


def write_video(path, frames, milliseconds=None, rotation=0):
    """Without loss, and by default at 10 frames a second."""
    with av.open(path, "w") as container:
        (width, height), tick = frames[0].size, Fraction(1, 1000)
        stream = container.add_stream("png", 10, width=width, height=height, pix_fmt="rgb24", time_base=tick)
        if rotation:
            stream.set_display_rotation(rotation)
        for image, time in zip(frames, milliseconds or range(0, 10**6, 100), strict=False):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_boxes(found, pixels=1, **expected):
    assert found.names == list(expected)
    np.testing.assert_allclose(found.boxes, np.reshape(list(expected.values()), (-1, 4)), atol=pixels)


class MeanColour(torch.nn.Conv2d):
    def forward(self, pixels):
        return [F.avg_pool2d(pixels, 32)]


class Colours(Detector):
    settings_group = "fcos"
    match = losses = classify = class_rows = None

    def __init__(self, backbone, *rest):
        super().__init__(MeanColour(1, 1, 1), *rest)

    def forward(self, images):
        self.backbone(images.pixels)
        return (2 * images.pixels - images.pixels.sum(1, keepdim=True) > 0.3).float()

    def candidates(self, masks):
        def span(hits):
            places = torch.arange(hits.shape[-1])
            return (places + 1e4 * (1 - hits)).amin(-1), ((places + 1) * hits).amax(-1)

        (left, right), (top, bottom) = span(masks.amax(2)), span(masks.amax(3))
        boxes = torch.stack([left, top, right, bottom], -1)
        scores = torch.tensor(SCORES).diag() * masks.amax((2, 3))[..., None]
        return Candidates(boxes, scores, scores, torch.zeros_like(boxes))
