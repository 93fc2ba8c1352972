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

from fewbox.batches import Batched, BoxBatch, Images, Targets
from fewbox.classes.space import ClassSpace
from fewbox.detectors.assignment import (
    assign_by_quality,
    assign_by_range,
    holds,
    near_center,
)
from fewbox.detectors.backbones import create_backbone
from fewbox.detectors.base import Detector, Edges, Loss, Losses
from fewbox.detectors.fcos_head import BINS, ClassProbe, FcosHead, bin_loss, expected_distance
from fewbox.detectors.losses import edge_uncertainty, focal_loss, npll, quality_focal_loss
from fewbox.detectors.protocols import Opinions
from fewbox.detectors.pyramid import FeaturePyramid
from fewbox.detectors.regions.pooling import Cells
from fewbox.detectors.second_look import RegionMatches, SecondLook
from fewbox.detectors.suppression import Candidates
from fewbox.geometry import boxes_around, centers, edge_distances, generalized_iou, iou, sides, take
from fewbox.settings import Settings


@dataclass(frozen=True)
class FcosOutputs(Batched):
    class_logits: Tensor  # (B, P, C)
    log_bins: Tensor  # (B, P, 4, BINS) log-probabilities
    distances: Tensor  # (B, P, 4) to the edges, in strides
    centerness_logits: Tensor  # (B, P)
    uncertainty: Tensor  # (B, P, 4) δ, in strides
    points: Tensor  # (B, P, 2) pixels
    strides: Tensor  # (B, P)
    ranges: Tensor  # (B, P, 2) pixels; where a box's farthest edge must lie for this level to learn it
    sizes: Tensor  # (B, 2) of the images
    cells: Cells | None  # the pyramid, for the second look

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
    regions: RegionMatches | None


def centerness(distances: Tensor) -> Tensor:
    """1 at the centre of a box and 0 at its edges, from the (..., 4) distances to them."""
    near = torch.minimum(distances[..., :2], distances[..., 2:])
    far = torch.maximum(distances[..., :2], distances[..., 2:])
    return (near / far).prod(-1).sqrt()


def by_location(levels: Sequence[Tensor]) -> Tensor:
    """(B, P, channels) in fp32, from a (B, channels, h, w) map for each level."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1).float()


class Fcos(Detector[FcosOutputs, FcosMatches]):
    settings_group = "fcos"

    def __init__(self, settings: Settings, classes: ClassSpace) -> None:
        super().__init__(settings, classes)
        self.settings = fcos = settings.fcos
        self.backbone = backbone = create_backbone(settings.backbone, settings.network)
        self.pyramid = FeaturePyramid(backbone, fcos.strides, settings.network.width)
        self.head = FcosHead(settings.network.width, 1 if fcos.class_probe else classes.size, fcos)
        self.probe = ClassProbe(backbone.last_channels, classes.size) if fcos.class_probe else None
        self.second_look = (
            SecondLook(settings.network.width, fcos.strides, fcos.regions, classes) if fcos.regions else None
        )
        self.level_scales = nn.Parameter(torch.ones(len(fcos.strides)))
        self.ranges = list(pairwise([0, *(fcos.reach * stride for stride in fcos.strides[:-1]), math.inf]))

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
        bins, centerness_logits, uncertainty = by_location(box_maps).split([4 * BINS, 1, 4], -1)
        grid = torch.cat([self.locations(index, level) for index, level in enumerate(levels)])
        grid = grid.expand(bins.shape[0], -1, -1)
        scales = torch.cat(
            [self.level_scales[i].expand(x.shape[2] * x.shape[3]) for i, x in enumerate(levels)]
        )
        log_bins = (bins * scales[:, None]).unflatten(-1, (4, BINS)).log_softmax(-1)
        return FcosOutputs(
            by_location(class_maps),
            log_bins,
            expected_distance(log_bins.exp()),
            centerness_logits[..., 0],
            edge_uncertainty(uncertainty),
            points=grid[..., :2],
            strides=grid[..., 2],
            ranges=grid[..., 3:],
            sizes=images.sizes,
            cells=Cells.of(levels, self.settings.strides) if self.second_look else None,
        )

    def locations(self, index: int, level: Tensor) -> Tensor:
        """(locations, 5) x, y, stride and range of one level."""
        stride = self.settings.strides[index]
        rows, columns = ((torch.arange(side, device=level.device) + 0.5) * stride for side in level.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        constants = (torch.full_like(x, value) for value in (stride, *self.ranges[index]))
        return torch.stack([x, y, *constants], -1).flatten(0, 1)

    @torch.no_grad()
    def match(self, outputs: FcosOutputs, targets: Targets) -> FcosMatches:
        truth, points, strides = targets.boxes, outputs.points, outputs.strides
        quality = None
        if self.settings.assignment == "quality":
            probabilities = self.classes.presence_logits(outputs.class_logits).sigmoid()
            index, quality = assign_by_quality(points, strides, outputs.boxes, probabilities, truth)
        else:
            allowed = (
                near_center(points, strides, truth.boxes) if self.settings.assignment == "center" else True
            )
            index = assign_by_range(points, outputs.ranges, truth, allowed)
        boxes = truth.take(index).where(index >= 0)
        distances = (edge_distances(points, boxes.boxes) / strides[..., None]).where(
            boxes.present[..., None], 1
        )
        quality = (centerness(distances) if quality is None else quality) * targets.trust(boxes)
        again = self.second_look
        regions = again.match(self.dense(outputs), outputs.sizes, targets) if again else None
        return FcosMatches(outputs, targets, boxes, distances, quality, regions)

    def losses(self, matches: FcosMatches) -> Losses:
        losses = self.class_losses(matches) | self.box_losses(matches)
        if self.second_look and matches.outputs.cells and matches.regions:
            losses |= self.second_look.losses(matches.outputs.cells, matches.regions, matches.targets)
        return losses

    def box_losses(self, matches: FcosMatches) -> Losses:
        outputs, quality, positive = matches.outputs, matches.quality, matches.boxes.present
        origin = torch.zeros_like(outputs.points)
        predicted, target = boxes_around(origin, outputs.distances), boxes_around(origin, matches.distances)
        overlap = 1 - generalized_iou(predicted, target)
        if bin_weight := self.settings.bin_weight:
            overlap = overlap + bin_weight * bin_loss(outputs.log_bins, matches.distances).mean(-1)
        likelihood = npll(outputs.distances, matches.distances, outputs.uncertainty, iou(predicted, target))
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
        centering = F.binary_cross_entropy_with_logits(outputs.centerness_logits, quality, reduction="none")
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
        in_doubt = (holds(truth.boxes, matches.outputs.points).float().mT @ doubtful.float()) > 0
        # An object has one class, so the others are absent from it whether or not anyone looked for them.
        looked_for = matches.targets.negatives[:, None] | matches.boxes.present[..., None]
        return present, present | (looked_for & ~possible & ~in_doubt)

    def edges(self, matches: FcosMatches) -> Edges:
        outputs, boxes = matches.outputs, matches.boxes
        return Edges(
            outputs.distances, matches.distances, outputs.uncertainty, boxes.uncertainty, boxes.present
        )

    def candidates(self, outputs: FcosOutputs) -> Candidates:
        if self.second_look and outputs.cells:
            return self.second_look.revise(outputs.cells, self.dense(outputs).clipped(outputs.sizes))
        return self.dense(outputs)

    def dense(self, outputs: FcosOutputs) -> Candidates:
        scores = class_scores = self.classes.presence_logits(outputs.class_logits).sigmoid()
        if self.settings.assignment != "quality":
            scores = (class_scores * outputs.centerness_logits.sigmoid()[..., None]).sqrt()
        return Candidates(outputs.boxes, class_scores, scores, outputs.uncertainty)

    def places(self, outputs: FcosOutputs) -> Tensor:
        return boxes_around(outputs.points, outputs.strides[..., None].expand(-1, -1, 4) / 2)

    def opinions(self, outputs: FcosOutputs, places: Tensor) -> Opinions:
        """Of the cell of that size which holds each place's centre."""

        def order(cells: Tensor) -> Tensor:  # rises as the locations do: by level, row and column
            strides = sides(cells)[..., 0]
            column, row = (centers(cells).clamp(min=0) / strides[..., None]).long().unbind(-1)
            return (strides.long() << 32) + (row << 16) + column

        index = torch.searchsorted(order(self.places(outputs)), order(places))
        logits = take(outputs.class_logits, index)
        return Opinions(self.classes.object_logit(logits), logits, take(outputs.boxes, index))

    def classify(self, outputs: FcosOutputs) -> tuple[Tensor, Tensor]:
        return self.classes.object_logit(outputs.class_logits).sigmoid(), outputs.class_logits

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        names = ["probe.weight"] if self.probe else ["head.class_output.weight", "head.class_output.bias"]
        again = (
            ["second_look.class_output.weight", "second_look.class_output.bias"] if self.second_look else []
        )
        return dict.fromkeys(names, self.classes.logit_names) | dict.fromkeys(again, self.classes.names)
