"""Ctrl-C and SIGTERM ask the loop to stop after its step. A second one ends the process at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fewbox.core import ranks


class Stopped(Exception):
    """A run ends before its recipe does. The message is the cause."""


class StopRequest:
    cause = "it was interrupted"

    def __init__(self) -> None:
        self.made = False

    def agreed(self) -> bool:
        """Whether any rank was asked to stop."""
        return bool(ranks.largest(self.made))


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def on_signal(number: int, _: FrameType | None) -> None:
        request.made = True
        if ranks.count() == 1:  # torchrun repeats a signal that its workers already have
            signal.signal(number, signal.SIG_DFL)

    on_main_thread = threading.current_thread() is threading.main_thread()  # only it may handle signals
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
