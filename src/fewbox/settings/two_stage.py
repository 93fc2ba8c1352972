from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FasterRcnnSettings:
    """The detector `faster-rcnn`."""


@dataclass(frozen=True, kw_only=True)
class StrongWeakSettings:
    """The method `strong-weak`."""
