"""The two stages together.

B is the number of images, R of proposals or sampled regions per image, and K of classes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.config.common import NetworkSettings
from fewbox.config.two_stage import FasterRcnnSettings
from fewbox.core.batches import Batched, BoxBatch, Images, Targets
from fewbox.core.geometry import area, iou, planar, take
from fewbox.models.backbones import Backbone
from fewbox.models.base import Detector, Edges, Loss, Losses
from fewbox.models.faster_rcnn.heads import (
    BoxHead,
    Cbam,
    HeadOutputs,
    background_cross_entropy,
    softmax_focal_loss,
)
from fewbox.models.faster_rcnn.proposals import AnchorMatches, Rpn, RpnOutputs, best_proposals
from fewbox.models.losses import npll
from fewbox.models.protocols import HeadMasks, RegionPredictions
from fewbox.models.pyramid import FeaturePyramid
from fewbox.models.regions.coding import EDGE_UNITS, apply_edge_deltas, edge_deltas
from fewbox.models.regions.pooling import FlatPyramid, level_for, roi_align
from fewbox.models.regions.sampling import REGIONS_PER_OBJECT, assign, regions_for, sample_balanced
from fewbox.models.suppression import LIKELY, PREDICTIONS_PER_OBJECT, Candidates, read_size

FOREGROUND_IOU = 0.5
CONFIDENT = 0.3  # the score from which a box counts towards a crowd
COARSEST_POOLED = 32  # stride; coarser levels are subsampled from it, and only propose
RATIO_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # of the boxes, which the anchors copy


@dataclass(frozen=True)
class RcnnOutputs(Batched):
    """The first stage. The heads run later, once it is known on which regions."""

    features: FlatPyramid
    rpn: RpnOutputs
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


def ignore_others(targets: Targets, learnt: Tensor) -> Targets:
    """Ignore the boxes outside a (B, M) mask."""
    return replace(targets, boxes=replace(targets.boxes, ignored=targets.boxes.ignored | ~learnt))


def count_objects(found: Candidates) -> Tensor:
    """(B,) the confident boxes that no better one overlaps."""
    scores = found.scores.amax(-1)
    overlap = iou(found.boxes[:, :, None], planar(found.boxes)[:, None]) > FOREGROUND_IOU
    return ((scores > CONFIDENT) & ~(overlap & (scores[:, None] > scores[..., None])).any(2)).sum(1)


class FasterRcnn(Detector[RcnnOutputs, RcnnMatches]):
    settings_group = "faster_rcnn"
    settings: FasterRcnnSettings

    def __init__(
        self, backbone: Backbone, classes: ClassSpace, network: NetworkSettings, settings: FasterRcnnSettings
    ) -> None:
        super().__init__(backbone, classes, network, settings)
        width, self.strides = network.width, [settings.finest_stride << i for i in range(settings.levels)]
        self.pooled_strides = [stride for stride in self.strides if stride <= COARSEST_POOLED]
        self.pyramid = FeaturePyramid(backbone, self.pooled_strides, width)
        self.rpn = Rpn(width, self.strides, settings)
        self.attention = Cbam(width) if settings.cbam else nn.Identity()
        self.heads = nn.ModuleList(
            BoxHead(width, settings.hidden, classes.size) for _ in range(settings.heads)
        )
        self.reporting = 0 if settings.predict_with == "strong" else settings.heads - 1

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
        chosen = {"finest_stride": finest, "levels": min(levels, 8)} | anchors
        if (proposals := regions_for(crowd)) > FasterRcnnSettings.proposals:
            chosen |= {"candidates": 2 * proposals, "proposals": proposals, "regions": proposals // 2}
        return {"faster_rcnn": chosen, "network": {"nms_iou": 0.5, "vote_iou": 0.6}}

    def forward(self, images: Images) -> RcnnOutputs:
        levels = self.pyramid(self.backbone(images.pixels))
        while len(levels) < len(self.strides):
            levels.append(F.max_pool2d(levels[-1], 1, 2))
        rpn = self.rpn(levels, images.sizes)
        proposals = best_proposals(rpn, self.settings.candidates, self.settings.proposals)
        return RcnnOutputs(FlatPyramid.of(levels, self.strides), rpn, proposals)

    def pool(self, outputs: RcnnOutputs, regions: Tensor) -> Tensor:
        level = level_for(regions, self.pooled_strides, self.settings.region_cells)
        return self.attention(roi_align(outputs.features, regions, level))

    def match(self, outputs: RcnnOutputs, targets: Targets) -> RcnnMatches:
        taught = targets.boxes.is_target
        return self.match_heads(outputs, targets, HeadMasks(taught, taught, taught))

    def match_heads(self, outputs: RcnnOutputs, targets: Targets, head_masks: HeadMasks) -> RcnnMatches:
        """One sample of regions, which each head labels by its own boxes. The RPN follows the strong head."""
        truth = targets.boxes
        regions = torch.cat([outputs.proposals, truth.boxes.where(truth.is_target[..., None], 0)], 1)
        assigned = assign(regions, targets, FOREGROUND_IOU, FOREGROUND_IOU)
        regions = take(regions, sample_balanced(assigned, self.settings.regions))
        pooled, heads = self.pool(outputs, regions), []
        masks = (head_masks.strong, head_masks.strong), (head_masks.weak_class, head_masks.weak_box)
        for head, (for_class, for_box) in zip(self.heads, masks, strict=False):
            own = ignore_others(targets, for_class | for_box)
            assigned = assign(regions, own, FOREGROUND_IOU, FOREGROUND_IOU)
            weights = (assigned.positive & take(for_class, assigned.matched) | assigned.negative).float()
            boxes = truth.take(assigned.matched).where(assigned.positive)
            learns_box = assigned.positive & take(for_box, assigned.matched)
            heads.append(HeadMatches(head(pooled, self.classes), boxes, weights, learns_box))
        anchors = self.rpn.match(outputs.features, outputs.rpn, ignore_others(targets, head_masks.strong))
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
            unit = EDGE_UNITS * self.settings.uncertainty_unit  # of δ, in deltas
            likelihood = npll(edges.predicted / unit, edges.target / unit, edges.uncertainty, quality)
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

    def predict(self, outputs: RcnnOutputs, regions: Tensor) -> HeadOutputs:
        return self.heads[self.reporting](self.pool(outputs, regions), self.classes)

    def decode(self, regions: Tensor, predicted: HeadOutputs) -> Candidates:
        is_object = predicted.object_logits.sigmoid() * (area(regions) > 0)
        scores = is_object[..., None] * self.classes.log_probabilities(predicted.class_logits).exp()
        return Candidates(apply_edge_deltas(regions, predicted.deltas), scores, scores, predicted.uncertainty)

    def predict_all(self, outputs: RcnnOutputs) -> tuple[Tensor, HeadOutputs]:
        """(B, R, 4) proposals and the head's outputs. An image with too many objects for its proposals
        gets those of all of its likely anchors instead."""
        regions, limit = outputs.proposals, self.network.max_detections
        predicted = self.predict(outputs, regions)
        crowded = REGIONS_PER_OBJECT * count_objects(self.decode(regions, predicted)) > regions.shape[1]
        most = REGIONS_PER_OBJECT * limit
        if most <= regions.shape[1] or not (torch.compiler.is_exporting() or crowded.any()):
            return regions, predicted
        # An exported graph cannot skip this. It does it for two regions where no image is crowded.
        floor = torch.where(crowded[:, None], math.log(LIKELY / (1 - LIKELY)), math.inf)
        candidates = read_size(torch.where(crowded.any(), PREDICTIONS_PER_OBJECT * limit, 2))
        more = best_proposals(outputs.rpn, candidates, most, floor)
        count = read_size((area(more) > 0).sum(1).max().clamp(min=2))
        more = more.index_select(1, torch.arange(count, device=more.device))
        joined = predicted.map(lambda *parts: torch.cat(parts, 1), self.predict(outputs, more))
        return torch.cat([regions * ~crowded[:, None, None], more], 1), joined

    def candidates(self, outputs: RcnnOutputs) -> Candidates:
        return self.decode(*self.predict_all(outputs))

    def both_heads(self, outputs: RcnnOutputs) -> tuple[Tensor, Candidates, Candidates]:
        """A single head is both."""
        pooled = self.pool(outputs, outputs.proposals)
        found = [self.decode(outputs.proposals, head(pooled, self.classes)) for head in self.heads]
        return outputs.proposals, found[0], found[-1]

    def reference_boxes(self, outputs: RcnnOutputs) -> Tensor:
        return outputs.proposals

    def predict_regions(self, outputs: RcnnOutputs, references: Tensor) -> RegionPredictions:
        predicted = self.predict(outputs, references)
        boxes = apply_edge_deltas(references, predicted.deltas)
        return RegionPredictions(predicted.object_logits, predicted.class_logits, boxes)

    def classify(self, outputs: RcnnOutputs) -> tuple[Tensor, Tensor]:
        regions, predicted = self.predict_all(outputs)
        return predicted.object_logits.sigmoid() * (area(regions) > 0), predicted.class_logits

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        names = [name for name, _ in self.named_parameters() if ".class_output." in name]
        return dict.fromkeys(names, (*self.classes.logit_names, None))  # None is the background
