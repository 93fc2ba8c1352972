"""Reading features at regions and locations of a pyramid.

B is the number of images, L of cells over all levels, D of channels, and R of regions per image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.core.batches import Batched
from fewbox.core.geometry import area, take

BINS, SAMPLES = 7, 2  # along each side of a region, and of a bin


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """(B, L, D) from a (B, D, h, w) map for each level."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)


@dataclass(frozen=True)
class FlatPyramid(Batched):
    """All levels in one table, so that the regions of all levels and images are read at once."""

    features: Tensor  # (B, L, D)
    layout: Tensor  # (B, levels, 4) each level's stride, width, height and first cell

    @classmethod
    def of(cls, levels: Sequence[Tensor], strides: Sequence[int]) -> Self:
        features = flatten_levels(levels)
        shapes = [(stride, x.shape[3], x.shape[2]) for stride, x in zip(strides, levels, strict=True)]
        layout = torch.tensor(shapes).to(features.device, non_blocking=features.is_cuda)
        counts = layout[:, 1:2] * layout[:, 2:]
        layout = torch.cat([layout, counts.cumsum(0) - counts], 1)
        return cls(features, layout.expand(features.shape[0], -1, -1))

    def read(self, level: Tensor, x: Tensor, y: Tensor, x_weights: Tensor, y_weights: Tensor) -> Tensor:
        """(B, R, n, n, D) weighted sums of t × t cells, from (B, R) levels and (B, R, n, t) of the rest."""
        images, cells, channels = self.features.shape
        _, width, _, first = take(self.layout, level)[..., None, None].unbind(2)
        first = first + cells * torch.arange(images, device=level.device).view(-1, 1, 1, 1)
        taps, dtype = x.shape[-1], self.features.dtype

        def across(values: Tensor) -> Tensor:
            return values.repeat(1, 1, 1, taps)[:, :, None]

        def down(values: Tensor) -> Tensor:
            return values[..., None].expand(-1, -1, -1, -1, taps).flatten(-2)[:, :, :, None]

        index = down((first + y * width).int()) + across(x.int())  # (B, R, n, n, t · t)
        weights = down(y_weights.to(dtype)) * across(x_weights.to(dtype))
        table = self.features.flatten(0, 1)
        if torch.compiler.is_exporting():  # ONNX would loop over the bags
            terms = (F.embedding(index[..., tap], table) * weights[..., tap, None] for tap in range(taps**2))
            return reduce(torch.add, terms)
        sums = WeightedRows.apply(table, index.view(-1, taps**2), weights.view(-1, taps**2))
        return sums.view(*index.shape[:-1], channels)


class WeightedRows(torch.autograd.Function):
    """A sparse matrix times a table. Its backward pass is the same product with the matrix transposed,
    which is several times as fast as that of `embedding_bag`, and needs no atomic sums."""

    @staticmethod
    def forward(context: Any, table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(index, weights)
        context.rows = len(table)
        return F.embedding_bag(index, table.detach(), mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        index, weights = context.saved_tensors
        keys = index.short() if context.rows < 2**15 else index  # which sort in 0.6 of the time
        rows, order = keys.flatten().sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(context.rows, dtype=rows.dtype, device=rows.device))
        bags, weights = order // index.shape[1], weights.flatten().index_select(0, order)
        sums = F.embedding_bag(bags, gradient.contiguous(), starts, mode="sum", per_sample_weights=weights)
        return sums, None, None


def level_for(regions: Tensor, strides: Sequence[int], cells: float) -> Tensor:
    """(B, R) the FPN paper's rule, which is `cells` = 14: a side of 224 px goes to the stride 16."""
    level = (area(regions).nan_to_num().clamp(min=1).sqrt() / (cells * strides[0])).log2() + 1e-6
    return level.floor().clamp(0, len(strides) - 1).long()


def bilinear_taps(start: Tensor, end: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """(B, R, BINS, 2 · SAMPLES) the cells and weights along one axis. The arguments are (B, R), in cells."""
    shares = (torch.arange(BINS * SAMPLES, device=start.device).view(BINS, SAMPLES) + 0.5) / (BINS * SAMPLES)
    start, end, last = start[..., None, None], end[..., None, None], size[..., None, None] - 1
    # A region that is not finite must still give an index, so that training gets to drop the step.
    at = (start + (end - start) * shares - 0.5).nan_to_num().clamp(min=0).minimum(last)
    before = at.floor()
    cells = torch.cat([before, (before + 1).minimum(last)], -1).long()
    return cells, torch.cat([1 - (at - before), at - before], -1) / SAMPLES


def roi_align(pyramid: FlatPyramid, regions: Tensor, level: Tensor) -> Tensor:
    """(B, R, BINS, BINS, D) the mean of each bin's bilinear samples, with aligned pixel centres."""
    stride, width, height, _ = take(pyramid.layout, level).float().unbind(-1)
    left, top, right, bottom = (regions / stride[..., None]).unbind(-1)
    (x, x_weights), (y, y_weights) = bilinear_taps(left, right, width), bilinear_taps(top, bottom, height)
    return pyramid.read(level, x, y, x_weights, y_weights)


def conv_patches(pyramid: FlatPyramid, index: Tensor) -> Tensor:
    """(B, R, 3, 3, D) what a convolution with zero padding sees at the (B, R) cells."""
    level = (index[..., None] >= pyramid.layout[:, None, 1:, 3]).sum(-1)
    _, width, height, first = take(pyramid.layout, level)[..., None, None].unbind(2)
    cell, steps = index[..., None, None] - first, torch.arange(-1, 2, device=index.device)[:, None]
    x, y = cell % width + steps, cell // width + steps
    return pyramid.read(level, x % width, y % height, x == x % width, y == y % height)
