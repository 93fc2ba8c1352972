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
    near_center,
    nearest_and_farthest_edge,
)
from fewbox.detectors.backbones import Backbone
from fewbox.detectors.base import Detector, Edges, Loss, Losses
from fewbox.detectors.losses import edge_uncertainty, focal_loss, npll, quality_focal_loss
from fewbox.detectors.pyramid import FeaturePyramid
from fewbox.detectors.suppression import Candidates
from fewbox.geometry import boxes_around, edge_distances, generalized_iou, iou
from fewbox.settings import Settings

BINS = 17  # an edge is 0 to 16 strides away
CLASS_PRIOR = 0.01


@dataclass(frozen=True)
class FcosOutputs(Batched):
    class_logits: Tensor  # (B, P, C)
    distances: Tensor  # (B, P, 4) to the edges, in strides
    centerness_logits: Tensor  # (B, P)
    uncertainty: Tensor  # (B, P, 4) δ, in strides
    points: Tensor  # (B, P, 2) pixels
    strides: Tensor  # (B, P)
    ranges: Tensor  # (B, P, 2) pixels; where a box's farthest edge must lie for this level to learn it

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


def centerness(distances: Tensor) -> Tensor:
    """1 at the centre of a box and 0 at its edges, from the (..., 4) distances to them."""
    near = torch.minimum(distances[..., :2], distances[..., 2:])
    far = torch.maximum(distances[..., :2], distances[..., 2:])
    return (near / far).prod(-1).sqrt()


def expected_distance(logits: Tensor) -> Tensor:
    """The mean of the distribution over (..., BINS) whole numbers of strides."""
    return (logits.softmax(-1) * torch.arange(BINS, device=logits.device)).sum(-1)


def tower(width: int, depth: int) -> nn.Sequential:
    groups = math.gcd(32, width // 4)
    layers = [
        (nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(groups, width), nn.ReLU(inplace=True))
        for _ in range(depth)
    ]
    return nn.Sequential(*(layer for block in layers for layer in block))


class FcosHead(nn.Module):
    """Shared by all levels."""

    def __init__(self, width: int, depth: int, logits: int, reach: float) -> None:
        super().__init__()
        self.class_tower, self.box_tower = tower(width, depth), tower(width, depth)
        self.class_output = nn.Conv2d(width, logits, 3, padding=1)
        self.box_output = nn.Conv2d(width, 4 * BINS + 1 + 4, 3, padding=1)  # edges, centerness, uncertainty
        with torch.no_grad():
            for module in self.modules():
                if isinstance(module, nn.Conv2d) and module.bias is not None:
                    module.weight.normal_(std=0.01)
                    module.bias.zero_()
            assert self.class_output.bias is not None and self.box_output.bias is not None
            self.class_output.bias.fill_(math.log(CLASS_PRIOR / (1 - CLASS_PRIOR)))
            self.box_output.weight[-4:].normal_(std=1e-4)
            # Level bins start at 8 strides, which is too far for a level with a shorter reach.
            self.box_output.bias[: 4 * BINS] = torch.arange(BINS).repeat(4) * min(0, reach - 8) / 12

    def forward(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Class and box outputs, each (B, locations, channels)."""
        classes, boxes = self.class_output(self.class_tower(level)), self.box_output(self.box_tower(level))
        return classes.permute(0, 2, 3, 1).flatten(1, 2), boxes.permute(0, 2, 3, 1).flatten(1, 2)


class Fcos(Detector[FcosOutputs, FcosMatches]):
    settings_group = "fcos"

    def __init__(self, settings: Settings, classes: ClassSpace) -> None:
        super().__init__(settings, classes)
        self.settings = fcos = settings.fcos
        self.backbone = backbone = Backbone(settings.backbone, settings.network)
        self.pyramid = FeaturePyramid(backbone, fcos.strides, settings.network.width)
        self.head = FcosHead(settings.network.width, fcos.depth, classes.size, fcos.reach)
        self.level_scales = nn.Parameter(torch.ones(len(fcos.strides)))
        self.ranges = list(pairwise([0, *(fcos.reach * stride for stride in fcos.strides[:-1]), math.inf]))

    @classmethod
    def defaults(cls, image_size: int, box_sizes: Tensor) -> dict[str, Any]:
        """Levels are added until the bins of the last one span the image."""
        strides = [8, 16, 32] + [stride for stride in (64, 128, 256) if stride // 2 * (BINS - 1) < image_size]
        return {"fcos": {"strides": strides}}

    def forward(self, images: Images) -> FcosOutputs:
        levels = self.pyramid(self.backbone(images.pixels))
        class_logits, box_outputs = (
            torch.cat(part, 1).float() for part in zip(*map(self.head, levels), strict=True)
        )
        grid = torch.cat([self.locations(index, level) for index, level in enumerate(levels)])
        grid = grid.expand(class_logits.shape[0], -1, -1)
        bins, centerness_logits, uncertainty = box_outputs.split([4 * BINS, 1, 4], -1)
        scales = torch.cat(
            [self.level_scales[i].expand(x.shape[2] * x.shape[3]) for i, x in enumerate(levels)]
        )
        distances = expected_distance((bins * scales[:, None]).unflatten(-1, (4, BINS)))
        return FcosOutputs(
            class_logits,
            distances,
            centerness_logits[..., 0],
            edge_uncertainty(uncertainty),
            points=grid[..., :2],
            strides=grid[..., 2],
            ranges=grid[..., 3:],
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
        quality = centerness(distances) if quality is None else quality
        return FcosMatches(outputs, targets, boxes, distances, quality * boxes.present)

    def losses(self, matches: FcosMatches) -> Losses:
        outputs, quality, positive = matches.outputs, matches.quality, matches.boxes.present
        predicted, target = (
            torch.cat([-d[..., :2], d[..., 2:]], -1) for d in (outputs.distances, matches.distances)
        )
        likelihood = npll(outputs.distances, matches.distances, outputs.uncertainty, iou(predicted, target))
        losses = {
            "box": Loss((quality * (1 - generalized_iou(predicted, target))).sum(), quality.sum()),
            "box/npll": self.settings.npll_weight * Loss((likelihood * positive).sum(), positive.sum()),
        }
        logits = self.classes.presence_logits(outputs.class_logits)
        present, known = self.class_targets(matches)
        if self.settings.assignment == "quality":  # the class score itself says how good the box is
            total = (quality_focal_loss(logits, present * quality[..., None]) * known).sum()
            return {
                "class": Loss(total, quality.sum()),
                "box": 2 * losses["box"],
                "box/npll": losses["box/npll"],
            }
        wanted = present * quality[..., None] if matches.targets.soft else present.float()
        centering = F.binary_cross_entropy_with_logits(outputs.centerness_logits, quality, reduction="none")
        return losses | {
            "class": Loss((focal_loss(logits, wanted) * known).sum(), positive.sum()),
            "class/centerness": Loss((centering * positive).sum(), positive.sum()),
        }

    def class_targets(self, matches: FcosMatches) -> tuple[Tensor, Tensor]:
        """Two (B, P, K) masks: where a class is present, and where its presence or absence is known."""
        truth = matches.targets.boxes
        present, possible = self.classes.implications(matches.boxes.labels)
        # Inside an ignored box its class is unknown; inside any box, so are the kinds of its class.
        certain, maybe = self.classes.implications(truth.labels)
        doubtful = maybe & (truth.ignored[..., None] | ~certain)  # (B, M, K)
        inside = nearest_and_farthest_edge(matches.outputs.points, truth.boxes)[0] > 0
        in_doubt = (inside.float() @ doubtful.float()) > 0
        return present, present | (matches.targets.negatives[:, None] & ~possible & ~in_doubt)

    def edges(self, matches: FcosMatches) -> Edges:
        outputs, boxes = matches.outputs, matches.boxes
        return Edges(
            outputs.distances, matches.distances, outputs.uncertainty, boxes.uncertainty, boxes.present
        )

    def candidates(self, outputs: FcosOutputs) -> Candidates:
        scores = class_scores = self.classes.presence_logits(outputs.class_logits).sigmoid()
        if self.settings.assignment != "quality":
            scores = (class_scores * outputs.centerness_logits.sigmoid()[..., None]).sqrt()
        return Candidates(outputs.boxes, class_scores, scores, outputs.uncertainty)

    def classify(self, outputs: FcosOutputs) -> tuple[Tensor, Tensor]:
        return self.classes.object_logit(outputs.class_logits).sigmoid(), outputs.class_logits

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        return dict.fromkeys(["head.class_output.weight", "head.class_output.bias"], self.classes.logit_names)
