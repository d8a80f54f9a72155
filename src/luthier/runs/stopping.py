"""Stopping between steps, on a signal or on request."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

REQUESTED = 0.5
"""Stands where a signal's number would, for a stop that `luthier stop` asked for."""


class Stopped(Exception):
    def __init__(self, reason: float) -> None:
        self.signal_number = int(reason)


@dataclass
class Signals:
    received: int = 0


@contextmanager
def catching_signals() -> Iterator[Signals]:
    signals = Signals()

    def handle(number: int, frame: FrameType | None) -> None:
        if signals.received and number == signal.SIGINT:
            os.write(2, b"\x1b[?25h\n" if sys.stderr.isatty() else b"")  # The progress bar hid the cursor.
            os._exit(128 + number)
        if not signals.received and number == signal.SIGINT:
            os.write(2, b"\nSaving at the next step. Press Ctrl-C again to exit at once.\n")
        signals.received = signals.received or number

    numbers = (
        [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if threading.current_thread() is threading.main_thread() else []
    )
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.pop()  # Under nohup.
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
