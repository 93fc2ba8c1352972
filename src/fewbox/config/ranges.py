"""The ranges that settings are checked against."""

import re
from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0)]
Factor = Annotated[float, Meta(gt=0)]


def parse_duration(text: str) -> float:
    """Seconds, from such as 90s, 15m or 1h30m."""
    if not re.fullmatch(r"(\d+(\.\d+)?[dhms])+", text) or not re.search("[1-9]", text):
        raise ValueError(f"time is {text}: give a number with its unit, such as 90s, 15m or 1h30m")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(.)", text))


def parse_latency(text: str) -> float:
    """Seconds, from text such as 20ms or 0.5s."""
    if not (match := re.fullmatch(r"(\d*\.?\d+) ?(m?)s", text.strip())) or not float(match[1]):
        raise ValueError(f"latency is {text!r}; write it as 20ms or 0.5s")
    return float(match[1]) / (1000 if match[2] else 1)
