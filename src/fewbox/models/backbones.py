"""Any timm model as a source of feature maps."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.config.common import NetworkSettings
from fewbox.config.yolo import YoloV2Settings
from fewbox.core.errors import InputError
from fewbox.models.convnext import replace_convnext_blocks
from fewbox.models.darknet import DARKNET19, Darknet, darknet19
from fewbox.models.frozen_norm import freeze_batch_norm

PLAIN_STRIDE = 16  # a plain ViT's input is rescaled so that each of its patches covers this many pixels
PLAIN_LAYERS = 4

# timm warns of the classifier's weights, which a backbone is meant to leave out.
logging.getLogger("timm.models._builder").addFilter(lambda line: "Unexpected keys" not in line.getMessage())


class Backbone(nn.Module):
    """Maps (B, 3, H, W) pixels from 0 to 1 to one feature map for each of `strides`, finest first."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, settings: NetworkSettings) -> None:
        super().__init__()
        self.body = create_body(name, settings.weights)
        for statistic in ("mean", "std"):
            self.register_buffer(
                statistic, torch.tensor(self.body.pretrained_cfg[statistic]).view(1, 3, 1, 1)
            )
        self.plain = isinstance(self.body, LastLayers)
        if self.plain:
            self.last_channels = self.body.vit.embed_dim  # of the last layer, with which the last map ends
            self.strides, self.used = [PLAIN_STRIDE], [0]
            self.channels = [self.body.layers * self.last_channels]
        else:
            last_at = {stride: index for index, stride in enumerate(self.body.feature_info.reduction())}
            self.strides, self.used = list(last_at), list(last_at.values())
            self.channels = [self.body.feature_info.channels()[index] for index in self.used]
            self.last_channels = self.channels[-1]
        self.channels_last_maps = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        self.dropout = nn.Dropout2d(settings.dropout)
        replace_convnext_blocks(self.body)
        freeze_batch_norm(self.body, self.probe)
        self.freeze(settings.frozen_stride)
        for layer in self.body.modules() if settings.frozen_depthwise else ():
            if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels:
                layer.requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Features that `extract` made earlier may stand in for the pixels."""
        return [self.dropout(maps) for maps in (self.extract(pixels) if pixels.shape[1] == 3 else [pixels])]

    def extract(self, pixels: Tensor) -> list[Tensor]:
        maps = self.body((pixels - self.mean) / self.std)
        return [maps[i].permute(0, 3, 1, 2) if self.channels_last_maps else maps[i] for i in self.used]

    def probe(self) -> list[Tensor]:
        return self.extract(torch.zeros(1, 3, 64, 64))

    def freeze(self, stride: int) -> None:
        """Stop training every parameter on which the feature map of that stride depends."""
        early = [map_ for map_, own in zip(self.probe(), self.strides, strict=True) if own <= stride]
        if early:
            parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(early[-1].sum(), parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.requires_grad_(gradient is None and len(early) < len(self.strides))


class LastLayers(nn.Module):
    """A plain ViT with the face of timm's feature models. Its one map is its last few layers side by side,
    which place edges far better than the last alone."""

    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.vit, self.pretrained_cfg = vit, vit.pretrained_cfg
        self.layers, self.patch = min(PLAIN_LAYERS, len(vit.blocks)), vit.feature_info[-1]["reduction"]
        vit.prune_intermediate_layers(self.layers)
        vit.attn_pool = None

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self.patch != PLAIN_STRIDE:
            pixels = F.interpolate(
                pixels, [side // PLAIN_STRIDE * self.patch for side in pixels.shape[2:]], mode="bilinear"
            )
        pixels = pixels.to(self.vit.norm.weight.dtype)
        tokens = self.vit.forward_intermediates(
            pixels, self.layers, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return [torch.cat(tokens, -1).unflatten(1, (pixels.shape[2] // self.patch, -1)).permute(0, 3, 1, 2)]


def create_backbone(name: str, settings: NetworkSettings, yolo: YoloV2Settings | None = None) -> nn.Module:
    """YOLOv2's settings may bring the layers of an imported network, or take darknet19's norm out."""
    if yolo and yolo.layers:
        if settings.weights != "random" or name != DARKNET19:
            raise InputError(
                "An imported darknet network is its own backbone. Start from it with --init alone."
            )
        return Darknet(yolo.layers)
    if name == DARKNET19:
        return darknet19(settings.weights, "none" if yolo and yolo.norm == "none" else "batch")
    return Backbone(name, settings)


def family(name: str) -> str:
    if not timm.is_model(name):
        raise InputError(
            f"timm has no backbone named {name!r}. `timm.list_models()` lists those that it has."
        )
    return timm.model_entrypoint(name.partition(".")[0]).__module__.rpartition(".")[2]


def is_plain_vit(name: str) -> bool:
    return name != DARKNET19 and family(name) in (
        "vision_transformer",
        "vision_transformer_hybrid",
        "deit",
        "eva",
    )


@cache
def plain_channels(name: str) -> int:
    """Of a plain ViT's one feature map."""
    body = create_body(name, "random")
    return body.layers * body.vit.embed_dim


def create_body(name: str, weights: str) -> Any:
    options: dict[str, Any] = {"pretrained": weights != "random"}
    if weights not in ("random", "pretrained"):
        if not Path(weights).is_file() or Path(weights).suffix != ".safetensors":
            raise InputError(f"--network.weights: {weights} is not a .safetensors file.")
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    # Transformers are built for one input size unless told otherwise, each family in its own words.
    if family(name).startswith("swin_transformer"):
        options |= {"strict_img_size": False, "always_partition": True}
    try:
        if not is_plain_vit(name):
            return timm.create_model(name, features_only=True, **options).eval()
        return LastLayers(timm.create_model(name, dynamic_img_size=True, **options)).eval()
    except Exception as error:  # the hub's clients and timm have no common base class
        raise InputError(
            f"Cannot get the backbone {name} with its weights: {str(error).splitlines()[0]}\n"
            f"Without a network, copy its model.safetensors from huggingface.co/timm and pass "
            f"--backbone {name} --network.weights FILE."
        ) from error
