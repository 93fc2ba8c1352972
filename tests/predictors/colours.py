"""A detector whose right answers are known: it finds one rectangle each of pure red, green and blue."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from fewbox.models.base import Detector
from fewbox.models.suppression import Candidates

CLASSES = ("red", "green", "blue")
SCORES = (0.9, 0.6, 0.4)
THRESHOLD = 0.5


def scene(size, background=(100, 100, 100), **boxes):
    image = Image.new("RGB", size, background)
    for colour, box in boxes.items():
        image.paste(tuple(255 * (name == colour) for name in CLASSES), box)
    return image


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
