"""An id for each object of a video, by ByteTrack (Zhang et al., 2022) from the library `trackers`."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from fewbox.core.boxes import NO_TRACK, Detections
from fewbox.core.errors import needs_extra
from fewbox.datasets.video import usual_seconds

TRACKER_RATE = 30  # frames a second on the tracker's clock. It forgets an object after one such second
LEAST_STEPS = 0.01  # on that clock between two frames: it must advance, and some cameras repeat a time
SURE, UNSURE = 1.0, 0.3  # what the tracker is told in place of scores, whose scale differs between models
BOX_MARGIN = 0.5  # sides. Boxes are matched this much wider, as a small object may move by its own width


class Tracker:
    """Takes frames in order. No id is used twice, also in another video."""

    def __init__(self) -> None:
        with needs_extra("track"):
            import trackers
        self.tracker: Any = trackers.ByteTrackTracker(iou=trackers.BIoU(BOX_MARGIN))
        self.clock = 0.0
        self.ids: dict[int, int] = defaultdict(count(1).__next__)  # by the tracker's, within one video
        self.votes: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.previous: Detections | None = None

    def update(self, found: Detections, sure: np.ndarray) -> Detections:
        """The boxes of the (N,) mask `sure`, with their ids. The others only keep a fading track alive."""
        self.advance(found)
        given = replace(found, scores=np.where(sure, SURE, UNSURE)).to_supervision()
        given["row"] = np.arange(len(found))  # they come back in another order
        matched, tracks = self.tracker.update(given, timestamp=self.clock), np.full(len(found), NO_TRACK)
        for row, id in zip(matched.data.get("row", ()), matched.tracker_id.tolist(), strict=True):
            if id != NO_TRACK and sure[row]:
                tracks[row] = self.ids[id]
                self.votes[self.ids[id]][found.classes[found.labels[row]]] += found.scores[row]
        return replace(found, tracks=tracks)[sure]

    def advance(self, found: Detections) -> None:
        """A usual step between frames is one frame on the tracker's clock, whatever the rate and stride."""
        previous, self.previous, steps = self.previous, found, 1.0
        if previous is not None and found.path and found.seconds is not None:  # a video's frame
            if previous.path != found.path:
                self.tracker.reset()
                self.ids.clear()
            elif usual := ((found.frame or 0) - (previous.frame or 0)) * usual_seconds(found.path):
                steps = max(LEAST_STEPS, (found.seconds - (previous.seconds or 0)) / usual)
        self.clock += steps / TRACKER_RATE

    def counts(self) -> Counter[str]:
        """The distinct objects so far, each under the class that its boxes scored most for."""
        return Counter(max(votes, key=votes.__getitem__) for votes in self.votes.values())
