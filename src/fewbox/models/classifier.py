"""A classifier, as a detector whose one box is the whole image. So `pretrain` needs no loop of its own."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewbox.classes.space import ClassSpace
from fewbox.config.common import NetworkSettings
from fewbox.core.batches import Batched, BoxBatch, Images, Targets
from fewbox.models.backbones import Backbone
from fewbox.models.base import Detector, Loss, Losses
from fewbox.models.suppression import Candidates


@dataclass(frozen=True)
class ClassifierOutputs(Batched):
    logits: Tensor  # (B, 1, C)
    boxes: Tensor  # (B, 1, 4)


class Classifier(Detector[ClassifierOutputs, tuple[Tensor, BoxBatch]]):
    settings_group = "network"

    def __init__(
        self, backbone: Backbone, classes: ClassSpace, network: NetworkSettings, settings: NetworkSettings
    ) -> None:
        super().__init__(backbone, classes, network, settings)
        self.norm = nn.LayerNorm(backbone.channels[-1])
        self.output = nn.Linear(backbone.channels[-1], classes.size)

    def forward(self, images: Images) -> ClassifierOutputs:
        logits = self.output(self.norm(self.backbone(images.pixels)[-1].float().mean((2, 3))))
        whole = torch.cat([torch.zeros_like(images.sizes), images.sizes], 1)
        return ClassifierOutputs(logits.float()[:, None], whole[:, None])

    def match(self, outputs: ClassifierOutputs, targets: Targets) -> tuple[Tensor, BoxBatch]:
        return outputs.logits.expand(-1, targets.boxes.labels.shape[1], -1), targets.boxes

    def losses(self, matches: tuple[Tensor, BoxBatch]) -> Losses:
        logits, truth = matches
        cross_entropy = self.classes.cross_entropy(logits, truth.labels.clamp(min=0))
        return {"class": Loss((cross_entropy * truth.present).sum(), truth.present.sum())}

    def candidates(self, outputs: ClassifierOutputs) -> Candidates:
        scores = self.classes.log_probabilities(outputs.logits).exp()
        return Candidates(outputs.boxes, scores, scores, torch.zeros_like(outputs.boxes))

    def classify(self, outputs: ClassifierOutputs) -> tuple[Tensor, Tensor]:
        return torch.ones_like(outputs.logits[..., 0]), outputs.logits

    def class_rows(self) -> dict[str, Sequence[Hashable]]:
        return dict.fromkeys(["output.weight", "output.bias"], self.classes.logit_names)
