"""Stopping between steps, on a signal or on request."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


class Stopped(Exception):
    def __init__(self, signal_number: int | None) -> None:
        """Without a signal, `luthier stop` asked for it."""
        self.signal_number = signal_number


@dataclass
class Signals:
    received: int = 0


@contextmanager
def catching_signals() -> Iterator[Signals]:
    signals = Signals()

    def handle(number: int, frame: FrameType | None) -> None:
        if "ipykernel" in sys.modules:  # Exiting would take the notebook's variables along.
            if signals.received and number == signal.SIGINT:
                raise KeyboardInterrupt
        elif signals.received and number == signal.SIGINT:
            os.write(2, b"\x1b[?25h\n" if sys.stderr.isatty() else b"")  # The progress bar hid the cursor.
            os._exit(128 + number)
        elif number == signal.SIGINT:
            os.write(2, b"\nSaving at the next step. Press Ctrl-C again to exit at once.\n")
        signals.received = signals.received or number

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
