"""Any timm model as a source of feature maps."""

from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.detectors.frozen_norm import freeze_batch_norm
from fewbox.errors import InputError
from fewbox.settings.common import NetworkSettings

PLAIN_STRIDE = 16  # a plain ViT's input is rescaled so that each of its patches covers this many pixels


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
        info = self.body.feature_info
        reductions, channels = info.reduction(), info.channels()
        self.patch = reductions[-1] if len(set(reductions)) == 1 else None  # of a plain ViT
        last_at = {PLAIN_STRIDE if self.patch else stride: index for index, stride in enumerate(reductions)}
        self.strides, self.used = list(last_at), list(last_at.values())
        self.channels = [channels[index] for index in self.used]
        self.channels_last_maps = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        freeze_batch_norm(self.body, lambda: self.probe())
        self.freeze(settings.frozen_stride)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self.patch and self.patch != PLAIN_STRIDE:
            size = [side // PLAIN_STRIDE * self.patch for side in pixels.shape[2:]]
            pixels = F.interpolate(pixels, size, mode="bilinear")
        maps = self.body((pixels - self.mean) / self.std)
        return [maps[i].permute(0, 3, 1, 2) if self.channels_last_maps else maps[i] for i in self.used]

    def probe(self) -> list[Tensor]:
        return self(torch.zeros(1, 3, 64, 64))

    def freeze(self, stride: int) -> None:
        """Stop training every parameter on which the feature map of that stride depends."""
        early = [map_ for map_, own in zip(self.probe(), self.strides, strict=True) if own <= stride]
        if early:
            parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(early[-1].sum(), parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.requires_grad_(gradient is None and len(early) < len(self.strides))


def check_backbone(name: str) -> None:
    if not timm.is_model(name):
        raise InputError(
            f"timm has no backbone named {name!r}. `timm.list_models()` lists those that it has."
        )


def create_body(name: str, weights: str) -> Any:
    check_backbone(name)
    options: dict[str, Any] = {"features_only": True, "pretrained": weights != "random"}
    if weights not in ("random", "pretrained"):
        if not Path(weights).is_file() or Path(weights).suffix != ".safetensors":
            raise InputError(f"--network.weights: {weights} is not a .safetensors file.")
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    # Transformers are built for one input size unless told otherwise, each family in its own words.
    family = timm.model_entrypoint(name).__module__.rpartition(".")[2]
    if family in ("vision_transformer", "vision_transformer_hybrid", "deit", "eva"):
        options |= {"dynamic_img_size": True, "feature_cfg": {"norm": True}}
    elif family in ("swin_transformer", "swin_transformer_v2"):
        options |= {"strict_img_size": False, "always_partition": True}
    try:
        return timm.create_model(name, **options).eval()
    except Exception as error:  # the hub's clients and timm have no common base class
        raise InputError(
            f"Cannot get the backbone {name} with its weights: {str(error).splitlines()[0]}\n"
            f"Without a network, copy its model.safetensors from huggingface.co/timm and pass "
            f"--backbone {name} --network.weights FILE."
        ) from error
