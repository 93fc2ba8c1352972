"""Stand-ins for what ONNX lacks, or what a runtime does slowly or wrongly.

B is the number of images, and N of candidates per image.
"""

from typing import Any

import torch
import torch.nn.functional as F
from onnxscript import opset20
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fewbox.models.suppression  # noqa: F401  # which defines the operator greedy_nms

GROUPS_PER_ROW = 128  # groups are set apart on a grid, as 32 bits could not hold a line of thousands


class ChannelNorm(nn.Module):
    """`LayerNorm2d` without its two transpositions, which are a quarter of a ConvNeXt's time in OpenVINO."""

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(each.view(-1, 1, 1)) for each in (norm.weight, norm.bias))
        self.mean = nn.Parameter(torch.full_like(self.weight, 1 / len(self.weight))[None])  # as a kernel
        self.eps = norm.eps

    def forward(self, maps: Tensor) -> Tensor:
        centred = maps - F.conv2d(maps, self.mean)
        return centred * (F.conv2d(centred * centred, self.mean) + self.eps).rsqrt() * self.weight + self.bias


class PlainResize(TorchFunctionMode):
    """Within it, the antialiased bicubic resize of a ViT's position embeddings is two matrix products."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.interpolate or not kwargs.get("antialias") or kwargs["mode"] != "bicubic":
            return function(*args, **kwargs)
        down, across = map(cubic_weights, args[0].shape[2:], kwargs["size"])
        return down @ args[0] @ across.T


def cubic_weights(old: int, new: int) -> Tensor:
    """(new, old) Keys' kernel with a = -0.5, widened where the result is the smaller."""
    centres = torch.arange(new)[:, None] + 0.5
    zoom = (centres[-1] + 0.5) / old
    x = ((torch.arange(old) + 0.5) * zoom - centres).abs() / zoom.clamp(min=1)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))
    return weights / weights.sum(1, keepdim=True)


def onnx_nms(boxes: Any, scores: Any, groups: Any, iou: float, limit: int) -> Any:
    """`greedy_nms` in ONNX's operators."""
    op: Any = opset20  # its annotations refuse the plain numbers that it takes
    row, column = (op.Unsqueeze(f(groups, GROUPS_PER_ROW), [2]) for f in (op.Div, op.Mod))
    span = op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), 1.0)
    apart = op.Add(boxes, op.Mul(op.CastLike(op.Concat(column, row, column, row, axis=2), boxes), span))
    chosen = op.NonMaxSuppression(apart, op.Unsqueeze(scores, [1]), [limit], [iou], [0.0])
    places = op.Gather(chosen, [0, 2], axis=1)  # (kept, 2) image and box
    kept = op.ScatterND(op.Mul(scores, 0.0), places, op.GatherND(scores, places))  # (B, N), 0 if dropped
    best, index = op.TopK(op.Pad(kept, [0, 0, 0, limit]), [limit])
    return op.Where(op.Greater(best, 0.0), index, -1)


def onnx_rsqrt(values: Any) -> Any:
    """As one power. In a graph with dynamic shapes, OpenVINO 2026.5 drops a Reciprocal."""
    op: Any = opset20
    return op.Pow(values, -0.5)


def onnx_finite(values: Any) -> Any:
    """Only a diverged training step needs `nan_to_num`, in which OpenVINO 2026.5 turns all values to 0."""
    return opset20.Identity(values)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.fewbox.greedy_nms.default: onnx_nms,
    torch.ops.aten.rsqrt.default: onnx_rsqrt,
    torch.ops.aten.nan_to_num.default: onnx_finite,
}
