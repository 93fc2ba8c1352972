"""Small parts that several detectors share."""

import torch
from torch import Tensor, nn

from fewbox.models.regions.pooling import BINS


def cell_centers(maps: Tensor, stride: int) -> Tensor:
    """(h · w, 2) x and y in pixels of each cell of (B, D, h, w) maps, row by row."""
    rows, columns = ((torch.arange(side, device=maps.device) + 0.5) * stride for side in maps.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], -1).flatten(0, 1)


def init_by_fan_in(*layers: nn.Module) -> None:
    """Weights that keep the variance of their inputs, and no bias."""
    for layer in layers:
        nn.init.kaiming_uniform_(layer.get_parameter("weight"), a=1)
        nn.init.zeros_(layer.get_parameter("bias"))


class TwoLayerHead(nn.Module):
    """The fully connected layers of an RoI head, before its outputs."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(BINS * BINS * width, hidden), nn.Linear(hidden, hidden)

    def embed(self, pooled: Tensor) -> Tensor:
        """(B, R, hidden) from (B, R, BINS, BINS, width)."""
        return self.second(self.first(pooled.flatten(2)).relu()).relu()
