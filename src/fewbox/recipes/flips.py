"""Which flips are harmless, judged by each labeled object's nearest neighbours among those of other images.

It needs no training, and has hundreds of objects to go by, where held-out images are a handful.
N is the number of objects.
"""

import logging
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fewbox.config import Settings
from fewbox.config.layers import Layer
from fewbox.core.hardware import Hardware
from fewbox.datasets.images import UnreadableImage
from fewbox.datasets.training_data import TrainingData, spread
from fewbox.loading.decoding import Decoder
from fewbox.runs.first_weights import first_detector

log = logging.getLogger(__name__)

MOST_IMAGES, MOST_OBJECTS, LEAST_PER_CLASS = 100, 200, 12
SIDE, CELLS, CONTEXT = 64, 4, 1.2  # an object is seen in so many pixels and cells, with this much around it
NEIGHBOURS = slice(1, 6)  # the nearest may be the same object, in another photo
LEAST_OBJECTS = 30  # to show that objects have no upright
MOST_UPRIGHT = 0.66  # the share of objects that look more usual as they are; it is a half with no upright
STANDARD_ERRORS = 2.5
FLIPS = {
    "flip": lambda patches: patches.flip(3),
    "upside_down": lambda patches: patches.flip(2),
    "transpose": lambda patches: patches.mT,
}


def object_patches(data: TrainingData, size: int) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """(N, 3, SIDE, SIDE) squares around some objects of each class, with their (N,) classes and images."""
    samples = [s.select(~s.ignored) for s in spread(data.to_train_on(refit=True), MOST_IMAGES)]
    objects = sorted((label, at, row) for at, s in enumerate(samples) for row, label in enumerate(s.labels))
    each = max(LEAST_PER_CLASS, MOST_OBJECTS // len(data.classes))
    chosen = [one for _, own in groupby(objects, lambda one: one[0]) for one in spread(list(own), each)]
    decoder, patches, facts = Decoder(data.value_range), [], []
    for at, own in groupby(sorted(chosen[: 5 * MOST_OBJECTS], key=lambda one: one[1]), lambda one: one[1]):
        try:
            image, _ = decoder.decode(samples[at], size)
        except UnreadableImage:  # named when it is trained on
            continue
        for label, _, row in own:
            corners = samples[at].boxes[row].reshape(2, 2) * image.width / samples[at].width
            centre, half = corners.mean(0), max(2, CONTEXT * np.ptp(corners, axis=0).max() / 2)
            square = image.crop(tuple(np.r_[centre - half, centre + half].round()))
            patches.append(np.asarray(square.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))
            facts.append((label, at))
    labels, images = np.array(facts, int).reshape(-1, 2).T
    return torch.from_numpy(np.array(patches)).view(-1, SIDE, SIDE, 3).permute(0, 3, 1, 2), labels, images


@torch.no_grad()
def describe(backbone: nn.Module, patches: Tensor, hardware: Hardware) -> Tensor:
    """(N, D) the feature map of each patch, which keeps what lies where."""
    rows = []
    for batch in patches.split(64):
        with hardware.autocast():
            maps = backbone(batch.to(hardware.device).contiguous(memory_format=torch.channels_last) / 255)
        rows.append(min(maps, key=lambda own: abs(own.shape[2] - CELLS)).flatten(1).float().cpu())
    return torch.cat(rows)


def swapped_classes(labels: np.ndarray, upright: np.ndarray, flipped: np.ndarray) -> list[tuple[int, int]]:
    """Pairs whose objects pass for each other only when flipped. The (N,) guesses are neighbours' classes."""
    after, spoilt, mended = np.zeros((3, labels.max() + 1, labels.max() + 1))
    np.add.at(after, (labels, flipped), 1)
    np.add.at(spoilt, (labels, flipped), (upright == labels) & (flipped != labels))
    np.add.at(mended, (labels, upright), (flipped == labels) & (upright != labels))
    turns, spoilt, mended = after > after.diagonal()[:, None], spoilt + spoilt.T, mended + mended.T
    clear = spoilt - mended > STANDARD_ERRORS * np.sqrt(spoilt + mended)  # McNemar's test
    return [(a, b) for a, b in np.argwhere(turns & turns.T & clear).tolist() if a < b]


def harmless_flips(data: TrainingData, settings: Settings, hardware: Hardware) -> Layer:
    """Mirror unless it changes a class. The other flips also need objects that have no upright."""
    patches, labels, images = object_patches(data, settings.image_size)
    if len(set(images)) < 2:
        return {}
    backbone = hardware.place(first_detector(settings, data, hardware).backbone).eval()
    views = [patches, *(flip(patches) for flip in FLIPS.values())]
    features = torch.stack([describe(backbone, each, hardware) for each in views])  # (4, N, D)
    features = F.normalize((features - features.mean((0, 1))) / (features.std((0, 1)) + 1e-6), dim=2)
    likeness = np.where(images[:, None] == images, -1, (features @ features[0].T).numpy())
    guesses, usualness = labels[likeness.argmax(2)], -np.sort(-likeness, 2)[..., NEIGHBOURS].mean(2)

    can_tell = len(labels) >= LEAST_OBJECTS and (settings.init or settings.network.weights != "random")
    chances: dict[str, float] = {}
    for at, name in enumerate(FLIPS, 1):
        for pair in (pairs := swapped_classes(labels, guesses[0], guesses[at]))[:1]:
            names = (data.classes[label] for label in pair)
            log.info("No --augment.%s: it would swap %s and %s.", name.replace("_", "-"), *names)
        # Near copies favour the image as it is, so its mirror image is the fairer rival.
        has_no_upright = can_tell and np.mean(usualness[1] >= usualness[at]) <= MOST_UPRIGHT
        chances[name] = 0.5 * bool(not pairs and (name == "flip" or (chances["flip"] and has_no_upright)))
    return {"augment": chances}
