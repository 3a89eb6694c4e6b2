"""Finish work that must not stop half-way."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[Callable[..., None]]:
    """Ctrl-C, or a notebook's stop button, takes effect only when the block has ended.

    A long block can call what this yields, wherever it is safe to stop sooner.
    """
    earlier = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(earlier):
        yield lambda *_: None  # Python raises nothing here for the signal
        return
    pressed: list[tuple[int, FrameType | None]] = []

    def stop_if_asked(*_: object) -> None:
        if pressed:
            number, frame = pressed[-1]
            pressed.clear()
            earlier(number, frame)

    signal.signal(signal.SIGINT, lambda number, frame: pressed.append((number, frame)))
    try:
        yield stop_if_asked
    finally:
        signal.signal(signal.SIGINT, earlier)
        stop_if_asked()
