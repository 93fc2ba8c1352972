from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class YoloV2Settings:
    """The detector `yolov2`."""
