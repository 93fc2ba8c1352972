"""Reading and writing videos. Each frame is named like an image: `clip.mp4#frame=120`."""

import math
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from fewbox.core.errors import InputError, needs_extra

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
FRAME_MARK = "#frame="
H264 = {"preset": "ultrafast", "crf": "23"}  # a slower preset would take a large share of `predict`'s time
BT601 = 6  # FFmpeg's number for the colours that it converts RGB to. Without it, players guess by the size


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def split_frame(path: str) -> tuple[str, int] | None:
    """The video and the frame's number, or None if `path` is not a frame."""
    video, _, number = path.rpartition(FRAME_MARK)
    return (video, int(number)) if is_video(video) and number.isdecimal() else None


def list_frames(video: str, stride: int) -> list[str]:
    return [f"{video}{FRAME_MARK}{number}" for number in range(0, len(_timeline(video)[0]), stride)]


def seconds(video: str, number: int) -> float:
    """The time of a frame since the first one. NaN if the video cannot be read."""
    try:
        stamps, _, tick = _timeline(video)
        return float((stamps[number] - stamps[0]) * tick)
    except (OSError, IndexError, InputError):
        return math.nan


def usual_seconds(video: str) -> float:
    """The mean time from one frame to the next; 0 if there is only one."""
    last = len(_timeline(video)[0]) - 1
    return seconds(video, last) / max(last, 1)


def read_frame(video: str, number: int, again: bool = False) -> Image.Image:
    """The upright frame. Raises OSError if it cannot be decoded.

    Frames that are read `again` have their own decoder, so as not to send back one that reads ahead.
    """
    return _decoder(video, os.getpid(), again).frame(number)


@contextmanager
def writing_video(path: Path, source: str) -> Iterator[Callable[[Image.Image, int], None]]:
    """Gives a function that adds an image at the time that a frame, given by its number, has in `source`."""
    av, (stamps, _, tick) = _av(), _timeline(source)
    rate = Fraction(1 / (usual_seconds(source) or 1)).limit_denominator(1001)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", rate, options=H264, time_base=tick)
        codec, last = stream.codec_context, -1
        codec.time_base, codec.colorspace = tick, BT601

        def add(image: Image.Image, number: int) -> None:
            nonlocal last
            if last < 0:  # H.264 has its colours in blocks of 2×2 pixels
                codec.width, codec.height = (side + side % 2 for side in image.size)
            frame = av.VideoFrame.from_image(image).reformat(codec.width, codec.height, "yuv420p")
            last = max(last + 1, stamps[number] - stamps[0])  # some cameras repeat a stamp
            frame.pts, frame.time_base = last, tick
            container.mux(stream.encode(frame))

        yield add
        if last >= 0:
            container.mux(stream.encode())


def _av() -> Any:
    with needs_extra("video"):
        import av
    return av


def _open(video: str) -> Any:
    # A playlist named .mp4 must not make FFmpeg fetch what it lists.
    return _av().open(video, options={"protocol_whitelist": "file"})


@lru_cache(maxsize=1024)
def _timeline(video: str) -> tuple[list[int], list[int], Fraction]:
    """The frames' time stamps, the key frames' numbers and a stamp's unit in seconds. Nothing is decoded."""
    try:
        with _open(video) as container:
            packets = (each for each in container.demux(video=0) if each.size and not each.is_discard)
            stamps = [(each.dts if each.pts is None else each.pts, each.is_keyframe) for each in packets]
            stamps.sort()
            tick = Fraction(container.streams.video[0].time_base)
    except (_av().FFmpegError, IndexError, TypeError) as error:
        raise OSError(f"it is not a video that can be read ({error})") from error
    return [stamp for stamp, _ in stamps], [number for number, (_, key) in enumerate(stamps) if key], tick


class _Decoder:
    """Decodes onward from where it stands, and seeks only where that saves work."""

    KEPT = 16  # threads ask for neighbouring frames slightly out of order

    def __init__(self, video: str) -> None:
        self.video = video
        self.lock = threading.Lock()
        self.frames: Iterator[Any] = iter(())
        self.next = -1
        self.recent: dict[int, Any] = {}

    def frame(self, number: int) -> Image.Image:
        with self.lock:
            try:
                frame = self.recent[number] if number in self.recent else self._decode(number)
                return frame.to_image().rotate(frame.rotation, expand=True)
            except (_av().FFmpegError, StopIteration) as error:
                self.next = -1
                raise OSError(f"the video has no such frame that can be decoded ({error})") from error

    def _decode(self, number: int) -> Any:
        stamps, keys, _ = _timeline(self.video)
        if number >= len(stamps):
            raise OSError(f"the video has only {len(stamps)} frames")
        key = keys[at - 1] if (at := bisect_right(keys, number)) else 0
        if not max(0, key - self.KEPT) <= self.next <= number:
            self.frames, self.next = self._from(key), key
        while self.next <= number:
            self.recent.pop(self.next, None)
            self.recent[self.next] = next(self.frames)
            self.next += 1
            if len(self.recent) > self.KEPT:
                del self.recent[next(iter(self.recent))]
        return self.recent[number]

    def _from(self, key: int) -> Iterator[Any]:
        """The frames from key frame `key` on. A container that cannot seek exactly is counted through."""
        if key:
            stamp = _timeline(self.video)[0][key]
            with _open(self.video) as container:
                container.seek(stamp, stream=container.streams.video[0])
                frames = (each for each in container.decode(video=0) if (each.pts or 0) >= stamp)
                first = next(frames, None)
                if first is not None and first.pts == stamp and first.key_frame:
                    yield first
                    yield from frames
                    return
        with _open(self.video) as container:
            yield from (each for at, each in enumerate(container.decode(video=0)) if at >= key)


@lru_cache(maxsize=4)
def _decoder(video: str, process: int, again: bool) -> _Decoder:
    """One per process, as a forked worker must not share its parent's open file."""
    return _Decoder(video)
