"""Networks of darknet's layers, Darknet-19 among them, and darknet's .weights files.

A layer is a few words: `conv FILTERS SIZE STRIDE batch|none leaky|relu|linear`, `maxpool SIZE STRIDE`,
`reorg STRIDE`, or `route LAYER...`, which joins the outputs of earlier layers.
"""

import struct
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewbox.core.errors import InputError

DARKNET19 = "darknet19"
DARKNET19_STAGES = (
    (32,),
    (64,),
    (128, 64, 128),
    (256, 128, 256),
    (512, 256) * 2 + (512,),
    (1024, 512) * 2 + (1024,),
)
IMAGENET_OUTPUT_BYTES = 4 * 1000 * (1024 + 1)  # what a classifier's file has after Darknet-19's features
SLOPES = {"leaky": 0.1, "relu": 0.0, "linear": 1.0}
NORM_GROUP = 8  # channels


def conv_block(
    inputs: int, filters: int, size: int, stride: int = 1, norm: str = "batch", activation: str = "leaky"
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, filters, size, stride, size // 2, bias=norm == "none")
    nn.init.kaiming_normal_(conv.weight)
    parts: dict[str, nn.Module] = {"conv": conv}
    if norm == "batch":
        parts["norm"] = nn.BatchNorm2d(filters)
    elif norm == "group":
        parts["norm"] = nn.GroupNorm(1 if filters % NORM_GROUP else filters // NORM_GROUP, filters)
    return nn.Sequential(OrderedDict(parts, activation=nn.LeakyReLU(SLOPES[activation], inplace=True)))


def reorg(maps: Tensor, stride: int) -> Tensor:
    """Darknet's space-to-depth, which misreads the shape of its input, and so moves features about."""
    _, channels, height, width = maps.shape
    misread = maps.reshape(-1, channels // stride**2, height, stride, width, stride)
    return misread.permute(0, 3, 5, 1, 2, 4).reshape(
        -1, channels * stride**2, height // stride, width // stride
    )


def max_pool(maps: Tensor, size: int, stride: int) -> Tensor:
    """Darknet pads by size - 1 in all, so that a stride of 1 keeps the shape."""
    if not size == stride == 2:  # where no window reaches the padding
        maps = F.pad(maps, ((size - 1) // 2, size // 2) * 2, value=-torch.inf)
    return F.max_pool2d(maps, size, stride)


class Darknet(nn.Module):
    """Like `Backbone`, maps (B, 3, H, W) pixels from 0 to 1 to a feature map for each of `strides`."""

    def __init__(self, layers: Sequence[str]) -> None:
        super().__init__()
        self.layers = [[int(word) if word.isdigit() else word for word in layer.split()] for layer in layers]
        self.blocks = nn.ModuleDict()
        shapes: list[tuple[int, int]] = []  # the channels and the stride of each layer's output
        for index, layer in enumerate(self.layers):
            channels, stride = shapes[-1] if shapes else (3, 1)
            match layer:
                case ["conv", int(filters), int(size), int(step), "batch" | "none" as norm, str(act)] if (
                    act in SLOPES and size % 2 and filters and step
                ):
                    self.blocks[str(index)] = conv_block(channels, filters, size, step, norm, act)
                    shapes.append((filters, stride * step))
                case ["maxpool", int(size), int(step)] if size and step:
                    shapes.append((channels, stride * step))
                case ["reorg", int(step)] if step and channels % step**2 == 0:
                    shapes.append((channels * step**2, stride * step))
                case ["route", *sources] if (
                    set(sources) <= set(range(index)) and len({shapes[int(at)][1] for at in sources}) == 1
                ):
                    shapes.append((sum(shapes[int(at)][0] for at in sources), shapes[int(sources[0])][1]))
                case _:
                    raise InputError(f"Layer {index}, `{layers[index]}`, does not fit the layers before it.")
        last_at = {stride: index for index, (_, stride) in enumerate(shapes) if stride <= shapes[-1][1]}
        self.strides = sorted(last_at)
        self.used = [last_at[stride] for stride in self.strides]
        self.channels = [shapes[index][0] for index in self.used]
        self.last_channels = self.channels[-1]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        outputs, maps = list[Tensor](), pixels
        for index, layer in enumerate(self.layers):
            match layer:
                case ["maxpool", int(size), int(step)]:
                    maps = max_pool(maps, size, step)
                case ["reorg", int(step)]:
                    maps = reorg(maps, step)
                case ["route", *sources]:
                    maps = torch.cat([outputs[int(source)] for source in sources], 1)
                case _:
                    maps = self.blocks[str(index)](maps)
            outputs.append(maps)
        return [outputs[index] for index in self.used]


def darknet19_layers(norm: str = "batch") -> list[str]:
    """Stages of 3×3 convolutions with 1×1 ones between them. A pool comes before each but the first."""
    stages = [
        [
            "maxpool 2 2",
            *(f"conv {filters} {1 if at % 2 else 3} 1 {norm} leaky" for at, filters in enumerate(stage)),
        ]
        for stage in DARKNET19_STAGES
    ]
    return [layer for stage in stages for layer in stage][1:]


def darknet19(weights: str, norm: str = "batch") -> Darknet:
    """`weights` is `random`, or darknet's file of the classifier or of its first 23 layers."""
    if weights == "pretrained":
        raise InputError(
            "No pretrained weights come with darknet19. Make some with `fewbox pretrain` and pass --init, or "
            "pass --network.weights with a darknet file such as darknet19_448.conv.23, or with `random`."
        )
    network = Darknet(darknet19_layers(norm))
    if weights != "random":
        load_weights(network, Path(weights), spare=IMAGENET_OUTPUT_BYTES)
    return network


def stored_tensors(network: nn.Module) -> list[Tensor]:
    """In the order of a .weights file: for each convolution its bias or its batch norm, then its kernel."""
    tensors: list[Tensor | None] = []
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            tensors += [module.bias, module.weight]
        elif isinstance(module, nn.BatchNorm2d):
            tensors[-1:-1] = [module.bias, module.weight, module.running_mean, module.running_var]
    return [tensor for tensor in tensors if tensor is not None]


def weights_start(network: nn.Module, path: Path, spare: int = 0) -> int:
    """The length of the file's header. The rest must fill the network, with no bytes or `spare` left over."""
    if not path.is_file():
        raise InputError(f"There are no weights at {path}. Check the path.")
    with path.open("rb") as file:
        major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
    header = 20 if 10 * major + minor >= 2 and max(major, minor) < 1000 else 16
    size, needed = path.stat().st_size, header + 4 * sum(map(torch.numel, stored_tensors(network)))
    if size - needed not in (0, spare):
        raise InputError(
            f"{path} has {size:,} bytes, but the network needs {needed:,}. "
            "Give the whole file that was trained with this network."
        )
    return header


@torch.no_grad()
def load_weights(network: nn.Module, path: Path, spare: int = 0) -> None:
    tensors = stored_tensors(network)
    counts = [tensor.numel() for tensor in tensors]
    try:
        numbers = np.fromfile(path, "<f4", sum(counts), offset=weights_start(network, path, spare))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if not np.isfinite(numbers).all():
        raise InputError(f"{path} holds NaN or infinite weights. Use a backup from before training diverged.")
    for tensor, values in zip(tensors, torch.from_numpy(numbers).split(counts), strict=True):
        tensor.copy_(values.view(tensor.shape))
