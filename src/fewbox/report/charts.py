"""The geometry of line charts. The page turns it into SVG, so the browser sets the text, in any script."""

from collections.abc import Sequence

import numpy as np


class Chart:
    """Lines of (N, 2) points and a mark, without what is not finite. The axes also take in `span`."""

    left, top, right, bottom = 46, 10, 326, 160  # the plot, within a drawing of 340 by 200

    def __init__(self, title: str, x_name: str, lines: dict, span: Sequence, mark: Sequence = ()) -> None:
        self.title, self.x_name = title, x_name
        xs, ys = map(_round_values, _finite(np.vstack([span, *lines.values()])).T)
        x_places = np.linspace(self.left, self.right, len(xs))
        y_places = np.linspace(self.bottom, self.top, len(ys))

        def place(points: np.ndarray) -> list[list[float]]:
            x, y = _finite(points).T
            return np.c_[np.interp(x, xs, x_places), np.interp(y, ys, y_places)].round(1).tolist()

        self.x_ticks = list(zip(x_places.round(1), map(_label, xs), strict=True))
        self.y_ticks = list(zip(y_places.round(1), map(_label, ys), strict=True))
        self.lines = {name: place(points) for name, points in lines.items()}
        self.marks = place(np.reshape(mark, (-1, 2)))


def _finite(points: np.ndarray) -> np.ndarray:
    return points[np.isfinite(points).all(1)]


def _round_values(data: np.ndarray) -> np.ndarray:
    """About five, which span the data."""
    low, extent = data.min(), np.ptp(data) or 1
    steps = 10 ** np.floor(np.log10(extent / 5)) * np.array([1, 2, 5, 10, 20])
    step = steps[5 * steps >= extent][0]
    return np.arange(np.floor(low / step), np.ceil((low + extent) / step) + 1) * step


def _label(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 10_000 else f"{value:g}"
