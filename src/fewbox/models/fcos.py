"""FCOS with binned edge distances and an uncertainty for each edge, as in Unbiased Teacher v2.

B is the number of images, P of locations over all levels, K of classes, and C of class logits.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.config.common import FcosSettings, NetworkSettings
from fewbox.core.batches import Batched, BoxBatch, Images, Targets
from fewbox.core.geometry import boxes_around, centers, edge_distances, generalized_iou, iou, sides, take
from fewbox.models.assignment import (
    BEST_LOCATIONS,
    assign_by_quality,
    assign_by_range,
    near_center,
    points_in_boxes,
)
from fewbox.models.backbones import Backbone
from fewbox.models.base import Detector, Edges, Loss, Losses
from fewbox.models.fcos_head import BINS, ClassProbe, FcosHead, bin_loss, expected_distance
from fewbox.models.layers import cell_centers
from fewbox.models.losses import binary_cross_entropy, edge_uncertainty, focal_loss, npll, quality_focal_loss
from fewbox.models.protocols import RegionPredictions
from fewbox.models.pyramid import FeaturePyramid
from fewbox.models.regions.pooling import flatten_levels
from fewbox.models.roi_head import RoiHead
from fewbox.models.suppression import Candidates


@dataclass(frozen=True)
class FcosOutputs(Batched):
    class_logits: Tensor  # (B, P, C)
    bin_logits: Tensor  # (B, P, 4, BINS)
    distances: Tensor  # (B, P, 4) to the edges, in strides
    centerness_logits: Tensor  # (B, P)
    uncertainty: Tensor  # (B, P, 4) δ, in strides
    points: Tensor  # (B, P, 2) pixels
    strides: Tensor  # (B, P)
    ranges: Tensor  # (B, P, 2) pixels; where a box's farthest edge must lie for this level to learn it
    sizes: Tensor  # (B, 2) of the images
    levels: list[Tensor]  # (B, D, h, w) each; the feature pyramid

    @property
    def boxes(self) -> Tensor:
        return boxes_around(self.points, self.distances * self.strides[..., None])


@dataclass(frozen=True)
class FcosMatches:
    outputs: FcosOutputs
    targets: Targets
    boxes: BoxBatch  # (B, P) each location's box; padding where it has none
    distances: Tensor  # (B, P, 4) to the edges of that box, in strides
    quality: Tensor  # (B, P) centerness or alignment; 0 where there is no box
    inside: Tensor  # (B, M, P) whether a location is in a target box


def centerness(distances: Tensor) -> Tensor:
    """1 at the centre of a box and 0 at its edges, from the (..., 4) distances to them."""
    near = torch.minimum(distances[..., :2], distances[..., 2:])
    far = torch.maximum(distances[..., :2], distances[..., 2:])
    return (near / far).prod(-1).sqrt()


class Fcos(Detector[FcosOutputs, FcosMatches]):
    settings_group = "fcos"
    settings: FcosSettings

    def __init__(
        self, backbone: Backbone, classes: ClassSpace, network: NetworkSettings, settings: FcosSettings
    ) -> None:
        super().__init__(backbone, classes, network, settings)
        self.pyramid = FeaturePyramid(backbone, settings.strides, network.width)
        self.head = FcosHead(network.width, 1 if settings.class_probe else classes.size, settings)
        self.probe = ClassProbe(backbone.last_channels, classes.size) if settings.class_probe else None
        self.roi_head = (
            RoiHead(network.width, settings.strides, settings.regions, classes) if settings.regions else None
        )
        self.level_scales = nn.Parameter(torch.ones(len(settings.strides)))
        self.ranges = list(
            pairwise([0, *(settings.reach * stride for stride in settings.strides[:-1]), math.inf])
        )

    @classmethod
    def defaults(cls, image_size: int, box_sizes: Tensor, crowd: int) -> dict[str, Any]:
        """Levels are added until the bins of the last one span the image."""
        strides = [8, 16, 32] + [stride for stride in (64, 128, 256) if stride // 2 * (BINS - 1) < image_size]
        return {"network": {"vote_iou": 0.7}, "fcos": {"strides": strides, "towers": 1, "bin_weight": 0.125}}

    def forward(self, images: Images) -> FcosOutputs:
        features = self.backbone(images.pixels)
        levels = self.pyramid(features)
        class_maps, box_maps = zip(*map(self.head, levels), strict=True)
        if self.probe:
            probed = self.probe(features[-1]).float()
            class_maps = tuple(
                own + F.interpolate(probed, own.shape[2:], mode="bilinear") for own in class_maps
            )
        bins, centerness_logits, uncertainty = flatten_levels(box_maps).float().split([4 * BINS, 1, 4], -1)
        grid = torch.cat([self.locations(index, level) for index, level in enumerate(levels)])
        grid = grid.expand(bins.shape[0], -1, -1)
        scales = torch.cat(
            [self.level_scales[i].expand(x.shape[2] * x.shape[3]) for i, x in enumerate(levels)]
        )
        bin_logits = (bins * scales[:, None]).unflatten(-1, (4, BINS))
        return FcosOutputs(
            flatten_levels(class_maps).float(),
            bin_logits,
            expected_distance(bin_logits.softmax(-1)),
            centerness_logits[..., 0],
            edge_uncertainty(uncertainty),
            points=grid[..., :2],
            strides=grid[..., 2],
            ranges=grid[..., 3:],
            sizes=images.sizes,
            levels=levels,
        )

    def locations(self, index: int, level: Tensor) -> Tensor:
        """(locations, 5) x, y, stride and range of one level."""
        stride = self.settings.strides[index]
        points = cell_centers(level, stride)
        constants = (torch.full_like(points[:, :1], value) for value in (stride, *self.ranges[index]))
        return torch.cat([points, *constants], 1)

    @torch.no_grad()
    def match(self, outputs: FcosOutputs, targets: Targets) -> FcosMatches:
        truth, points, strides = targets.boxes, outputs.points, outputs.strides
        inside, quality = points_in_boxes(truth.boxes, points), None
        if self.settings.assignment == "quality":
            probabilities = self.classes.presence_logits(outputs.class_logits).sigmoid()
            index, quality = assign_by_quality(points, strides, outputs.boxes, probabilities, truth, inside)
        else:
            centered = self.settings.assignment == "center"
            allowed = inside & near_center(points, strides, truth.boxes) if centered else inside
            index = assign_by_range(points, outputs.ranges, truth, allowed)
        boxes = truth.take(index).where(index >= 0)
        distances = (edge_distances(points, boxes.boxes) / strides[..., None]).where(
            boxes.present[..., None], 1
        )
        quality = (centerness(distances) if quality is None else quality) * targets.trust(boxes)
        return FcosMatches(outputs, targets, boxes, distances, quality, inside)

    def losses(self, matches: FcosMatches) -> Losses:
        outputs, targets = matches.outputs, matches.targets
        losses = self.class_losses(matches) | self.box_losses(matches)
        if self.roi_head:
            regions = self.roi_head.sample(self.dense(outputs), outputs.sizes, targets.boxes)
            losses |= self.roi_head.losses(outputs.levels, regions, targets)
        return losses

    def box_losses(self, matches: FcosMatches) -> Losses:
        outputs, positive = matches.outputs, matches.boxes.present
        parts = outputs.bin_logits, outputs.uncertainty, matches.distances, matches.quality, positive
        rows = [part.flatten(0, 1) for part in parts]
        most = BEST_LOCATIONS * matches.targets.boxes.labels.numel()
        if self.settings.assignment == "quality" and most < positive.numel():  # it has no more positives
            index = positive.flatten().byte().topk(most, sorted=False).indices
            rows = [part.index_select(0, index) for part in rows]
        bin_logits, uncertainty, true_distances, quality, positive = rows

        log_bins = bin_logits.log_softmax(-1)
        distances, origin = expected_distance(log_bins.exp()), torch.zeros_like(true_distances[:, :2])
        predicted, target = boxes_around(origin, distances), boxes_around(origin, true_distances)
        overlap = 1 - generalized_iou(predicted, target)
        if bin_weight := self.settings.bin_weight:
            overlap = overlap + bin_weight * bin_loss(log_bins, true_distances).mean(-1)
        likelihood = npll(distances, true_distances, uncertainty, iou(predicted, target))
        weight = 2 if self.settings.assignment == "quality" else 1  # as each was published
        return {
            "box": weight * Loss((quality * overlap).sum(), quality.sum()),
            "box/npll": self.settings.npll_weight * Loss((likelihood * positive).sum(), positive.sum()),
        }

    def class_losses(self, matches: FcosMatches) -> Losses:
        outputs, quality, positive = matches.outputs, matches.quality, matches.boxes.present
        logits = self.classes.presence_logits(outputs.class_logits)
        present, known = self.class_targets(matches)
        soft = present * quality[..., None]
        if self.settings.assignment == "quality":  # the class score itself says how good the box is
            return {"class": Loss((quality_focal_loss(logits, soft) * known).sum(), quality.sum())}
        focal = focal_loss(logits, soft if matches.targets.soft else present.float())
        centering = binary_cross_entropy(outputs.centerness_logits, quality)
        return {
            "class": Loss((focal * known).sum(), positive.sum()),
            "class/centerness": Loss((centering * positive).sum(), positive.sum()),
        }

    def class_targets(self, matches: FcosMatches) -> tuple[Tensor, Tensor]:
        """Two (B, P, K) masks: where a class is present, and where its presence or absence is known."""
        truth = matches.targets.boxes
        present, possible = self.classes.implications(matches.boxes.labels)
        # Inside an ignored box its class is unknown; inside any box, so are the kinds of its class.
        certain, maybe = self.classes.implications(truth.labels)
        doubtful = maybe & (truth.ignored[..., None] | ~certain)  # (B, M, K)
        in_doubt = (matches.inside.float().mT @ doubtful.float()) > 0
        # An object has one class, so the others are absent from it whether or not anyone looked for them.
        looked_for = matches.targets.negatives[:, None] | matches.boxes.present[..., None]
        return present, present | (looked_for & ~possible & ~in_doubt)

    def edges(self, matches: FcosMatches) -> Edges:
        outputs, boxes = matches.outputs, matches.boxes
        return Edges(
            outputs.distances, matches.distances, outputs.uncertainty, boxes.uncertainty, boxes.present
        )

    def candidates(self, outputs: FcosOutputs) -> Candidates:
        if self.roi_head:
            dense = self.dense(outputs).clipped(outputs.sizes)
            return self.roi_head.refine(outputs.levels, dense, self.network.max_detections)
        return self.dense(outputs)

    def dense(self, outputs: FcosOutputs) -> Candidates:
        scores = class_scores = self.classes.presence_logits(outputs.class_logits).sigmoid()
        if self.settings.assignment != "quality":
            scores = (class_scores * outputs.centerness_logits.sigmoid()[..., None]).sqrt()
        return Candidates(outputs.boxes, class_scores, scores, outputs.uncertainty)

    def reference_boxes(self, outputs: FcosOutputs) -> Tensor:
        return boxes_around(outputs.points, outputs.strides[..., None].expand(-1, -1, 4) / 2)

    def predict_regions(self, outputs: FcosOutputs, references: Tensor) -> RegionPredictions:
        """Of the cell of that size which holds each reference box's centre."""

        def order(cells: Tensor) -> Tensor:  # rises as the locations do: by level, row and column
            strides = sides(cells)[..., 0]
            column, row = (centers(cells).clamp(min=0) / strides[..., None]).long().unbind(-1)
            return (strides.long() << 32) + (row << 16) + column

        index = torch.searchsorted(order(self.reference_boxes(outputs)), order(references))
        logits = take(outputs.class_logits, index)
        return RegionPredictions(self.classes.object_logit(logits), logits, take(outputs.boxes, index))

    def classify(self, outputs: FcosOutputs) -> tuple[Tensor, Tensor]:
        return self.classes.object_logit(outputs.class_logits).sigmoid(), outputs.class_logits

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        names = ["probe.weight"] if self.probe else ["head.class_output.weight", "head.class_output.bias"]
        of_roi_head = [
            name for name, _ in self.named_parameters() if name.startswith("roi_head.class_output")
        ]
        return dict.fromkeys(names, self.classes.logit_names) | dict.fromkeys(of_roi_head, self.classes.names)
