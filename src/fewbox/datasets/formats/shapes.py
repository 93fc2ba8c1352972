"""The box around a polygon, an ellipse or a rotated rectangle."""

import math
from collections.abc import Sequence

Corners = tuple[float, float, float, float]
NOT_A_BOX: Corners = (math.nan,) * 4  # in place of the corners of a point, a line or a text


def enclose(points: Sequence[Sequence[float]]) -> Corners:
    """The box around (x, y) points."""
    xs, ys = [point[0] for point in points], [point[1] for point in points]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Corners:
    cos, sin = math.cos(math.radians(degrees % 360)), math.sin(math.radians(degrees % 360))
    across, down = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - across, y - down, x + across, y + down


def enclose_rotated(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """The box around a rectangle that is turned clockwise about `pivot`, by default its centre."""
    if not degrees % 360:
        return corners
    left, top, right, bottom = corners
    x0, y0 = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees % 360)), math.sin(math.radians(degrees % 360))
    offsets = [(x - x0, y - y0) for x in (left, right) for y in (top, bottom)]
    return enclose([(x0 + x * cos - y * sin, y0 + x * sin + y * cos) for x, y in offsets])
