"""YOLOv2: each cell of one grid predicts a box, an objectness and a class for each of a few priors.

B is the number of images, P of predictors (cells times priors), K of classes, and C of class logits.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.config.common import NetworkSettings
from fewbox.config.yolo import YoloV2Settings
from fewbox.core.batches import Batched, BoxBatch, Images, Targets
from fewbox.core.geometry import centers, iou, planar, sides, take
from fewbox.datasets.anchors import cluster
from fewbox.models.assignment import points_in_boxes
from fewbox.models.backbones import Backbone
from fewbox.models.base import Detector, Loss, Losses
from fewbox.models.layers import cell_centers
from fewbox.models.losses import binary_cross_entropy
from fewbox.models.protocols import RegionPredictions
from fewbox.models.suppression import Candidates
from fewbox.models.yolov2 import region
from fewbox.models.yolov2.neck import Neck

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
    settings: YoloV2Settings
    priors: Tensor  # (A, 2) pixels

    def __init__(
        self, backbone: Backbone, classes: ClassSpace, network: NetworkSettings, settings: YoloV2Settings
    ) -> None:
        super().__init__(backbone, classes, network, settings)
        self.neck = Neck(backbone.strides, backbone.channels, network.width, settings)
        self.register_buffer("priors", torch.tensor(settings.priors).float().view(-1, 2), persistent=False)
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
        chosen = {
            "priors": priors.round(1).flatten().tolist(),
            "stride": 32 if small_box > 64 else 16,
            "norm": "group",
            "objectness": "cross-entropy",
            "helper_iou": 0.4,
            "coord_scale": 3.0,
            "object_scale": 1.0,
        }
        return {"yolov2": chosen, "network": {"nms_iou": 0.45, "score_floor": 0.005}}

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
        stride, shape = (
            self.settings.stride,
            (maps.shape[0], maps.shape[2] * maps.shape[3], *self.priors.shape),
        )
        units = torch.full_like(self.priors, stride) if self.settings.location == "direct" else self.priors
        parts = cell_centers(maps, stride)[:, None], self.priors, units
        return region.Predictors(*(part.expand(shape).flatten(1, 2) for part in parts))

    @torch.no_grad()
    def match(self, outputs: YoloOutputs, targets: Targets) -> YoloMatches:
        settings, truth, predictors, predicted = (
            self.settings,
            targets.boxes,
            outputs.predictors,
            outputs.boxes,
        )
        index = region.responsible(predictors, truth, settings.stride, settings.helper_iou)
        boxes = truth.take(index).where(index >= 0)
        quality = iou(predicted, boxes.boxes) if settings.rescore or targets.soft else 1.0

        near = iou(truth.boxes[:, :, None], planar(predicted)[:, None]).mT > settings.ignore_iou
        inside = points_in_boxes(truth.boxes, predictors.points).mT
        inside |= region.center_in_cell(predictors, truth.boxes, settings.stride)
        spared = ((near | (inside & truth.ignored[:, None])) & truth.present[:, None]).any(-1)
        background = (~boxes.present & ~spared) * self.known_absent(outputs.class_logits, targets.negatives)
        return YoloMatches(outputs, boxes, targets.trust(boxes) * quality, background)

    def known_absent(self, logits: Tensor, negatives: Tensor) -> Tensor:
        """(B, P) the weight of background: 1, less the chance of the likeliest class that nobody looked for.

        All classes share one objectness. The chances are not summed: on background they are spread over
        all classes, of which a large tree has few with boxes.
        """
        known = negatives.any(-1, keepdim=True).float()
        if not self.settings.spare_undeclared:
            return known
        chances = self.classes.log_probabilities(logits).exp()
        return known * (1 - (chances * self.classes.unrelated(negatives)[:, None]).amax(-1))

    def losses(self, matches: YoloMatches) -> Losses:
        """The region loss: summed over each image, and averaged over the images."""
        settings, outputs, boxes, positive = (
            self.settings,
            matches.outputs,
            matches.boxes,
            matches.boxes.present,
        )
        targets, shares = (
            region.encode(boxes.boxes, outputs.predictors),
            sides(boxes.boxes) / outputs.image_sizes[:, None],
        )
        if settings.objectness == "squared":
            objectness = region.squared_objectness_loss(outputs.object_logits, matches.objectness)
        else:
            objectness = binary_cross_entropy(outputs.object_logits, matches.objectness)
        classes = self.classes.cross_entropy(outputs.class_logits, boxes.labels.clamp(min=0))
        terms = {
            "box": settings.coord_scale * positive * region.coordinate_loss(outputs.codes, targets, shares),
            "class": settings.class_scale * positive * classes,
            "class/object": settings.object_scale * positive * objectness,
            "class/background": settings.noobject_scale * matches.background * objectness,
        }
        if settings.prior_warmup:
            terms["box/prior"] = (
                (self.progress < settings.prior_warmup) * ~positive * region.prior_loss(outputs.codes)
            )
        images = torch.ones_like(outputs.image_sizes[:, 0]).sum()
        return {name: Loss(term.sum(), images) for name, term in terms.items()}

    def candidates(self, outputs: YoloOutputs) -> Candidates:
        objectness, logits = self.classify(outputs)
        boxes, scores = outputs.boxes, objectness[..., None] * self.classes.log_probabilities(logits).exp()
        return Candidates(boxes, scores, scores, torch.zeros_like(boxes))

    def classify(self, outputs: YoloOutputs) -> tuple[Tensor, Tensor]:
        return outputs.object_logits.sigmoid(), outputs.class_logits

    def reference_boxes(self, outputs: YoloOutputs) -> Tensor:
        """Each prior, in the middle of its cell."""
        return region.decode(torch.zeros_like(outputs.codes), outputs.predictors)

    def predict_regions(self, outputs: YoloOutputs, references: Tensor) -> RegionPredictions:
        """Of the closest prior in the cell that holds each reference box's centre."""
        column, row = (centers(references) // self.settings.stride).long().unbind(-1)
        columns = (outputs.predictors.points[:, -1:, 0] // self.settings.stride).long() + 1
        prior = (sides(references)[:, :, None] - self.priors).abs().sum(-1).argmin(-1)
        index = (row * columns + column) * len(self.priors) + prior
        every = RegionPredictions(outputs.object_logits, outputs.class_logits, outputs.boxes)
        return every.map(lambda values: take(values, index))

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        meanings = [*range(BOX_OUTPUTS), *self.classes.logit_names]
        rows = [(prior, meaning) for prior in range(len(self.priors)) for meaning in meanings]
        return dict.fromkeys(["output.weight", "output.bias"], rows)
