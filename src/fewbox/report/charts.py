"""The geometry of line charts. The page turns it into SVG, so the browser sets the text, in any script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEFT, TOP, RIGHT, BOTTOM = 46, 10, 326, 160  # the plot, within a drawing of 340 by 200


@dataclass(frozen=True)
class Axis:
    """Round values that span the data, laid between two positions."""

    values: np.ndarray
    start: float
    end: float

    @classmethod
    def covering(cls, data: np.ndarray, start: float, end: float) -> "Axis":
        low, high = data.min(), data.max()
        high = high if high > low else low + 1
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(size for size in power * np.array([1, 2, 5, 10, 20]) if 5 * size >= high - low)
        return cls(np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step, start, end)

    def place(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.values[[0, -1]], [self.start, self.end]).round(1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        texts = [f"{value / 1000:g}k" if value >= 10_000 else f"{value:g}" for value in self.values]
        return list(zip(self.place(self.values).tolist(), texts, strict=True))


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x: Axis
    y: Axis
    lines: dict[str, list[list[float]]]  # positions, by the line's name
    mark: list[float] | None


def line_chart(
    title: str,
    x_name: str,
    lines: dict[str, np.ndarray],
    *,
    span: Sequence[tuple[float, float]],
    mark: tuple[float, float] | None = None,
) -> Chart:
    """Chart lines of (N, 2) points, without those that are not finite. The axes also take in `span`."""
    lines = {name: points[np.isfinite(points).all(1)] for name, points in lines.items()}
    everything = np.vstack([span, *lines.values()])
    x, y = Axis.covering(everything[:, 0], LEFT, RIGHT), Axis.covering(everything[:, 1], BOTTOM, TOP)

    def place(points: np.ndarray) -> list[list[float]]:
        return np.c_[x.place(points[:, 0]), y.place(points[:, 1])].tolist()

    placed = {name: place(points) for name, points in lines.items()}
    return Chart(title, x_name, x, y, placed, place(np.array([mark]))[0] if mark else None)
