"""YOLOv2: each cell of one grid predicts a box, an objectness and a class for each of a few priors.

B is the number of images, P of predictors (cells times priors), K of classes, and C of class logits.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.batches import Batched, BoxBatch, Images, Targets
from fewbox.classes.space import ClassSpace
from fewbox.data.anchors import cluster
from fewbox.detectors.assignment import holds
from fewbox.detectors.backbones import Backbone, create_backbone
from fewbox.detectors.base import Detector, Loss, Losses
from fewbox.detectors.darknet import DARKNET19, Darknet, darknet19
from fewbox.detectors.protocols import Opinions
from fewbox.detectors.suppression import Candidates
from fewbox.detectors.yolov2 import region
from fewbox.detectors.yolov2.neck import Neck
from fewbox.errors import InputError
from fewbox.geometry import centers, iou, planar, sides, take
from fewbox.settings import Settings

PRIORS = 5
OBJECT_PRIOR = 0.02
BOX_OUTPUTS = 5  # x, y, width, height and objectness, before each predictor's class logits


@dataclass(frozen=True)
class YoloOutputs(Batched):
    codes: Tensor  # (B, P, 4), see `region`
    object_logits: Tensor  # (B, P)
    class_logits: Tensor  # (B, P, C)
    predictors: region.Predictors
    image_sizes: Tensor  # (B, 2)

    @property
    def boxes(self) -> Tensor:
        return region.decode(self.codes, self.predictors)


@dataclass(frozen=True)
class YoloMatches:
    outputs: YoloOutputs
    boxes: BoxBatch  # (B, P) each predictor's box; padding where it has none
    objectness: Tensor  # (B, P) its target
    background: Tensor  # (B, P) from 0 to 1, how surely it is background


class YoloV2(Detector[YoloOutputs, YoloMatches]):
    settings_group = "yolov2"
    priors: Tensor  # (A, 2) pixels

    def __init__(self, settings: Settings, classes: ClassSpace) -> None:
        super().__init__(settings, classes)
        self.settings = own = settings.yolov2
        self.backbone = backbone = backbone_for(settings)
        self.neck = Neck(backbone.strides, backbone.channels, settings.network.width, own)
        self.register_buffer("priors", torch.tensor(own.priors).float().view(-1, 2), persistent=False)
        self.output = nn.Conv2d(self.neck.channels, len(self.priors) * (BOX_OUTPUTS + classes.size), 1)
        assert self.output.bias is not None
        with torch.no_grad():
            self.output.weight.normal_(std=0.01)
            self.output.bias.zero_().view(len(self.priors), -1)[:, 4] = math.log(OBJECT_PRIOR)

    @classmethod
    def defaults(cls, image_size: int, box_sizes: Tensor, crowd: int) -> dict[str, Any]:
        """Priors that fit the boxes, and cells that are smaller than most of them."""
        priors = cluster(box_sizes.clamp(min=1).numpy(), PRIORS)
        small_box = float(box_sizes.prod(1).sqrt().quantile(0.25))
        own = {
            "priors": priors.round(1).flatten().tolist(),
            "stride": 32 if small_box > 64 else 16,
            "norm": "group",
            "objectness": "cross-entropy",
            "helper_iou": 0.4,
            "coord_scale": 3.0,
            "object_scale": 1.0,
        }
        return {"yolov2": own, "network": {"nms_iou": 0.45, "score_floor": 0.005}}

    def forward(self, images: Images) -> YoloOutputs:
        maps = self.output(self.neck(self.backbone(images.pixels)))
        rows = maps.permute(0, 2, 3, 1).unflatten(-1, (self.priors.shape[0], -1)).flatten(1, 3).float()
        shifts, scales, object_logits, class_logits = rows.split([2, 2, 1, self.classes.size], -1)
        if self.settings.location == "direct":
            shifts = region.direct_location(shifts)
        codes = torch.cat([shifts, scales], -1)
        return YoloOutputs(codes, object_logits[..., 0], class_logits, self.predictors(maps), images.sizes)

    def predictors(self, maps: Tensor) -> region.Predictors:
        """By row, then column, then prior."""
        stride, shape = self.settings.stride, (maps.shape[0], *maps.shape[2:], *self.priors.shape)
        rows, columns = ((torch.arange(side, device=maps.device) + 0.5) * stride for side in maps.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        units = torch.full_like(self.priors, stride) if self.settings.location == "direct" else self.priors
        parts = torch.stack([x, y], -1)[:, :, None], self.priors, units
        return region.Predictors(*(part.expand(shape).flatten(1, 3) for part in parts))

    @torch.no_grad()
    def match(self, outputs: YoloOutputs, targets: Targets) -> YoloMatches:
        own, truth, predictors, predicted = self.settings, targets.boxes, outputs.predictors, outputs.boxes
        index = region.responsible(predictors, truth, own.stride, own.helper_iou)
        boxes = truth.take(index).where(index >= 0)
        quality = iou(predicted, boxes.boxes) if own.rescore or targets.soft else 1.0

        near = iou(truth.boxes[:, :, None], planar(predicted)[:, None]).mT > own.ignore_iou
        inside = holds(truth.boxes, predictors.points).mT
        inside |= region.holds_center(predictors, truth.boxes, own.stride)
        spared = ((near | (inside & truth.ignored[:, None])) & truth.present[:, None]).any(-1)
        background = (~boxes.present & ~spared) * self.known_absent(outputs.class_logits, targets.negatives)
        return YoloMatches(outputs, boxes, targets.trust(boxes) * quality, background)

    def known_absent(self, logits: Tensor, negatives: Tensor) -> Tensor:
        """(B, P) the chance that what a predictor sees is of a class that the labellers looked for.

        All classes share one objectness, so it may fall only as far as that goes.
        """
        chances, negatives = self.classes.log_probabilities(logits).exp(), negatives[:, None]
        # In a tree a dog's kinds add to the sum, though they are known to be absent where dogs are.
        known = torch.maximum(1 - (chances * ~negatives).sum(-1), (chances * negatives).amax(-1))
        return known * negatives.any(-1)

    def losses(self, matches: YoloMatches) -> Losses:
        """The region loss: summed over each image, and averaged over the images."""
        own, outputs, boxes, positive = self.settings, matches.outputs, matches.boxes, matches.boxes.present
        targets, shares = (
            region.encode(boxes.boxes, outputs.predictors),
            sides(boxes.boxes) / outputs.image_sizes[:, None],
        )
        if own.objectness == "squared":
            objectness = region.squared_objectness_loss(outputs.object_logits, matches.objectness)
        else:
            objectness = F.binary_cross_entropy_with_logits(
                outputs.object_logits, matches.objectness, reduction="none"
            )
        classes = self.classes.cross_entropy(outputs.class_logits, boxes.labels.clamp(min=0))
        terms = {
            "box": own.coord_scale * positive * region.coordinate_loss(outputs.codes, targets, shares),
            "class": own.class_scale * positive * classes,
            "class/object": own.object_scale * positive * objectness,
            "class/background": own.noobject_scale * matches.background * objectness,
        }
        if own.prior_warmup:
            terms["box/prior"] = (
                (self.progress < own.prior_warmup) * ~positive * region.prior_loss(outputs.codes)
            )
        images = torch.ones_like(outputs.image_sizes[:, 0]).sum()
        return {name: Loss(term.sum(), images) for name, term in terms.items()}

    def candidates(self, outputs: YoloOutputs) -> Candidates:
        objectness, logits = self.classify(outputs)
        boxes, scores = outputs.boxes, objectness[..., None] * self.classes.log_probabilities(logits).exp()
        return Candidates(boxes, scores, scores, torch.zeros_like(boxes))

    def classify(self, outputs: YoloOutputs) -> tuple[Tensor, Tensor]:
        return outputs.object_logits.sigmoid(), outputs.class_logits

    def places(self, outputs: YoloOutputs) -> Tensor:
        """Each prior, in the middle of its cell."""
        return region.decode(torch.zeros_like(outputs.codes), outputs.predictors)

    def opinions(self, outputs: YoloOutputs, places: Tensor) -> Opinions:
        """Of the closest prior in the cell that holds each place's centre."""
        column, row = (centers(places) // self.settings.stride).long().unbind(-1)
        columns = (outputs.predictors.points[:, -1:, 0] // self.settings.stride).long() + 1
        prior = (sides(places)[:, :, None] - self.priors).abs().sum(-1).argmin(-1)
        index = (row * columns + column) * len(self.priors) + prior
        every = Opinions(outputs.object_logits, outputs.class_logits, outputs.boxes)
        return every.map(lambda values: take(values, index))

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        meanings = [*range(BOX_OUTPUTS), *self.classes.logit_names]
        rows = [(prior, meaning) for prior in range(len(self.priors)) for meaning in meanings]
        return dict.fromkeys(["output.weight", "output.bias"], rows)


def backbone_for(settings: Settings) -> Backbone | Darknet:
    own, weights = settings.yolov2, settings.network.weights
    if own.layers:
        if weights != "random" or settings.backbone != DARKNET19:
            raise InputError(
                "An imported darknet network is its own backbone. Start from it with --init alone."
            )
        return Darknet(own.layers)
    if settings.backbone == DARKNET19 and own.norm == "none":
        return darknet19(weights, own.norm)
    return create_backbone(settings.backbone, settings.network)
