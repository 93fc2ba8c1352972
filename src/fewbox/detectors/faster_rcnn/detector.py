"""The two stages together.

B is the number of images, A of anchors, R of proposals or sampled regions per image, and K of classes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.batches import Batched, BoxBatch, Images, Targets
from fewbox.classes.space import ClassSpace
from fewbox.detectors.backbones import create_backbone
from fewbox.detectors.base import Detector, Edges, Loss, Losses
from fewbox.detectors.faster_rcnn.heads import (
    Cbam,
    HeadOutputs,
    RegionHead,
    background_cross_entropy,
    softmax_focal_loss,
)
from fewbox.detectors.faster_rcnn.proposals import AnchorMatches, ProposalNetwork
from fewbox.detectors.losses import npll
from fewbox.detectors.protocols import Opinions, Tiers
from fewbox.detectors.pyramid import FeaturePyramid
from fewbox.detectors.regions.coding import apply_edge_deltas, edge_deltas
from fewbox.detectors.regions.pooling import Cells, level_for, roi_align
from fewbox.detectors.regions.sampling import assign, draw, regions_for
from fewbox.detectors.suppression import Candidates
from fewbox.geometry import area, iou, take
from fewbox.settings import Settings
from fewbox.settings.two_stage import FasterRcnnSettings

FOREGROUND_IOU = 0.5
COARSEST_POOLED = 32  # stride; coarser levels are subsampled from it, and only propose
RATIO_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # of the boxes, which the anchors copy


@dataclass(frozen=True)
class RcnnOutputs(Batched):
    """The first stage. The heads run later, once it is known on which regions."""

    cells: Cells
    anchors: Tensor  # (B, A, 4)
    proposals: Tensor  # (B, R, 4) padded with zeros


@dataclass(frozen=True)
class HeadMatches:
    outputs: HeadOutputs
    boxes: BoxBatch  # (B, R) each region's box; padding where it has none
    class_weights: Tensor  # (B, R) 0 for a region that is neither foreground nor background
    learns_box: Tensor  # (B, R)


@dataclass(frozen=True)
class RcnnMatches:
    targets: Targets
    anchors: AnchorMatches
    regions: Tensor  # (B, R, 4)
    heads: list[HeadMatches]  # the strong one first


def only(targets: Targets, learnt: Tensor) -> Targets:
    """Ignore the boxes outside a (B, M) mask."""
    return replace(targets, boxes=replace(targets.boxes, ignored=targets.boxes.ignored | ~learnt))


class FasterRcnn(Detector[RcnnOutputs, RcnnMatches]):
    settings_group = "faster_rcnn"

    def __init__(self, settings: Settings, classes: ClassSpace) -> None:
        super().__init__(settings, classes)
        self.settings = own = settings.faster_rcnn
        width, self.strides = settings.network.width, [own.finest_stride << i for i in range(own.levels)]
        self.backbone = backbone = create_backbone(settings.backbone, settings.network)
        self.pooled_strides = [stride for stride in self.strides if stride <= COARSEST_POOLED]
        self.pyramid = FeaturePyramid(backbone, self.pooled_strides, width)
        self.rpn = ProposalNetwork(width, self.strides, own)
        self.attention = Cbam(width) if own.cbam else nn.Identity()
        self.heads = nn.ModuleList(RegionHead(width, own.hidden, classes.size) for _ in range(own.heads))
        self.reporting = 0 if own.predict_with == "strong" else own.heads - 1

    @classmethod
    def defaults(cls, image_size: int, box_sizes: Tensor, crowd: int) -> dict[str, Any]:
        """The anchors span the sizes and shapes of the boxes."""
        width, height = box_sizes.double().clamp(min=1).T.log2()
        small, large = (2 ** (width + height).div(2).quantile(share).item() for share in (0.1, 0.95))
        finest = 4 if small < 12 else 8
        size = round(min(max(small / finest, 2), 8), 1)
        levels = 1 + max(round(math.log2(large / (size * finest))), int(math.log2(COARSEST_POOLED / finest)))
        ratios = {round(2 * (height - width).quantile(share).item()) / 2 for share in RATIO_QUANTILES}
        anchors = {"anchor_size": size, "anchor_ratios": [round(2**ratio, 4) for ratio in sorted(ratios)]}
        own = {"finest_stride": finest, "levels": min(levels, 8)} | anchors
        if (proposals := regions_for(crowd)) > FasterRcnnSettings.proposals:
            own |= {"candidates": 2 * proposals, "proposals": proposals, "regions": proposals // 2}
        return {"faster_rcnn": own, "network": {"nms_iou": 0.5, "vote_iou": 0.6}}

    def forward(self, images: Images) -> RcnnOutputs:
        levels = self.pyramid(self.backbone(images.pixels))
        while len(levels) < len(self.strides):
            levels.append(F.max_pool2d(levels[-1], 1, 2))
        return RcnnOutputs(Cells.of(levels, self.strides), *self.rpn(levels, images.sizes))

    def pool(self, outputs: RcnnOutputs, regions: Tensor) -> Tensor:
        level = level_for(regions, self.pooled_strides, self.settings.region_cells)
        return self.attention(roi_align(outputs.cells, regions, level))

    def match(self, outputs: RcnnOutputs, targets: Targets) -> RcnnMatches:
        taught = targets.boxes.taught
        return self.match_tiers(outputs, targets, Tiers(taught, taught, taught))

    def match_tiers(self, outputs: RcnnOutputs, targets: Targets, tiers: Tiers) -> RcnnMatches:
        """One sample of regions, which each head labels by its own boxes. The RPN follows the strong head."""
        truth = targets.boxes
        regions = torch.cat([outputs.proposals, truth.boxes.where(truth.taught[..., None], 0)], 1)
        roles = assign(regions, targets, FOREGROUND_IOU, FOREGROUND_IOU)
        regions = take(regions, draw(roles, self.settings.regions))
        pooled, heads = self.pool(outputs, regions), []
        lessons = (tiers.strong, tiers.strong), (tiers.weak_class, tiers.weak_box)
        for head, (classes, places) in zip(self.heads, lessons, strict=False):
            roles = assign(regions, only(targets, classes | places), FOREGROUND_IOU, FOREGROUND_IOU)
            weights = (roles.positive & take(classes, roles.nearest) | roles.negative).float()
            boxes = truth.take(roles.nearest).where(roles.positive)
            learns_box = roles.positive & take(places, roles.nearest)
            heads.append(HeadMatches(head(pooled, self.classes), boxes, weights, learns_box))
        anchors = self.rpn.match(outputs.cells, outputs.anchors, only(targets, tiers.strong))
        return RcnnMatches(targets, anchors, regions, heads)

    def weigh_background(self, matches: RcnnMatches, weight_of: Callable[[Tensor], Tensor]) -> RcnnMatches:
        trust = weight_of(matches.regions)
        heads = [
            replace(head, class_weights=head.class_weights * trust.where(~head.boxes.present, 1))
            for head in matches.heads
        ]
        return replace(matches, heads=heads)

    def losses(self, matches: RcnnMatches) -> Losses:
        losses = matches.anchors.losses()
        for suffix, head in zip(("", "/weak"), matches.heads, strict=False):
            edges = self.head_edges(matches.regions, head)
            assert edges.count is not None
            quality = iou(apply_edge_deltas(matches.regions, edges.predicted), head.boxes.boxes).clamp(0, 1)
            distance = (edges.predicted - edges.target).abs().sum(-1)
            likelihood = npll(edges.predicted, edges.target, edges.uncertainty, quality)
            losses |= {
                f"class{suffix}": self.class_loss(matches, head),
                f"box{suffix}": Loss((distance * edges.matched).sum(), edges.count),
                f"box/npll{suffix}": self.settings.npll_weight
                * Loss((likelihood * edges.matched).sum(), edges.count),
            }
        return losses

    def class_loss(self, matches: RcnnMatches, head: HeadMatches) -> Loss:
        outputs, boxes, gamma = head.outputs, head.boxes, self.settings.focal_gamma
        as_class = self.classes.cross_entropy(outputs.class_logits, boxes.labels.clamp(min=0))
        as_object = softmax_focal_loss(as_class - F.logsigmoid(outputs.object_logits), gamma)
        log_classes = self.classes.log_probabilities(outputs.class_logits)
        as_nothing = background_cross_entropy(outputs.object_logits, log_classes, matches.targets.negatives)
        share = matches.targets.trust(boxes) * (
            iou(matches.regions, boxes.boxes) if matches.targets.soft else 1.0
        )
        each = share * as_object + (1 - share) * softmax_focal_loss(as_nothing, gamma)
        return Loss((each * head.class_weights).sum(), head.class_weights.sum())

    def head_edges(self, regions: Tensor, head: HeadMatches) -> Edges:
        outputs, boxes = head.outputs, head.boxes
        target = edge_deltas(regions, boxes.boxes).where(head.learns_box[..., None], 0)
        count = (area(regions) > 0).sum()
        return Edges(outputs.deltas, target, outputs.uncertainty, boxes.uncertainty, head.learns_box, count)

    def edges(self, matches: RcnnMatches) -> Edges:
        return self.head_edges(matches.regions, matches.heads[0])

    def ask(self, outputs: RcnnOutputs, regions: Tensor) -> HeadOutputs:
        return self.heads[self.reporting](self.pool(outputs, regions), self.classes)

    def decode(self, regions: Tensor, predicted: HeadOutputs) -> Candidates:
        is_object = predicted.object_logits.sigmoid() * (area(regions) > 0)
        scores = is_object[..., None] * self.classes.log_probabilities(predicted.class_logits).exp()
        return Candidates(apply_edge_deltas(regions, predicted.deltas), scores, scores, predicted.uncertainty)

    def candidates(self, outputs: RcnnOutputs) -> Candidates:
        return self.decode(outputs.proposals, self.ask(outputs, outputs.proposals))

    def both_heads(self, outputs: RcnnOutputs) -> tuple[Candidates, Candidates]:
        """A single head is both."""
        pooled = self.pool(outputs, outputs.proposals)
        found = [self.decode(outputs.proposals, head(pooled, self.classes)) for head in self.heads]
        return found[0], found[-1]

    def places(self, outputs: RcnnOutputs) -> Tensor:
        return outputs.proposals

    def opinions(self, outputs: RcnnOutputs, places: Tensor) -> Opinions:
        predicted = self.ask(outputs, places)
        boxes = apply_edge_deltas(places, predicted.deltas)
        return Opinions(predicted.object_logits, predicted.class_logits, boxes)

    def classify(self, outputs: RcnnOutputs) -> tuple[Tensor, Tensor]:
        predicted = self.ask(outputs, outputs.proposals)
        return predicted.object_logits.sigmoid() * (area(outputs.proposals) > 0), predicted.class_logits

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        names = [name for name, _ in self.named_parameters() if ".class_output." in name]
        return dict.fromkeys(names, (*self.classes.logit_names, None))  # None is the background
