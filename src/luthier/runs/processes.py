"""A run's processes: detaching, supervising ranks, waiting for a turn, and stopping between steps."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import cast

import psutil

from luthier.display import short_path
from luthier.errors import InputError, Interrupted, RunError
from luthier.hardware.heap import tuned_environment
from luthier.runs.events import EndEvent, Event, EventReader, last_events
from luthier.runs.report import end_run
from luthier.runs.run import ENDINGS, HANDED_OVER, Run, find_runs, is_locked

SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_TO_FINISH_ALONE = 3
"""After a rank fails, the others get this long to write down the cause."""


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


def join_queue(run: Run) -> None:
    run.log({"event": "queued"})


def _place(run: Run) -> tuple[float, str]:
    """A run's place in the queue. Runs that are not waiting come before all that are."""
    events = last_events(run.events_path)
    return events[-1]["time"] if events and events[-1]["event"] == "queued" else 0.0, run.path.name


def wait_for_turn(run: Run) -> bool:
    """Wait until the runs before this one have ended. False if it was stopped meanwhile."""
    if not _place(run)[0]:
        join_queue(run)
    folder = run.path.parent.parent if run.path.parent.name == "runs" else run.path.parent  # All that `runs` lists.
    while any(is_locked(other.path) and _place(other) < _place(run) for other in find_runs(folder)):
        if run.stop_requested:
            run.log({"event": "stopped", "signal": None})
            return False
        time.sleep(SECONDS_BETWEEN_LOOKS)
    run.begin_phase("Starting")
    return True


def detach(run: Run, lock: int, *, queue: bool) -> None:
    """Go on in a process of its own. That inherits the lock, so the run counts as running from now."""
    command = [sys.executable, "-P", "-m", "luthier", "resume", str(run.path), *(["--queue"] if queue else [])]
    with (run.path / "log.txt").open("ab") as log:
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {HANDED_OVER: str(lock), "PYTHONUNBUFFERED": "1"},
            pass_fds=[lock],
            start_new_session=True,
        )


def _rank_environment(rank: int, ranks: int, rendezvous: Path) -> dict[str, str]:
    cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1024)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    threads = {"OMP_NUM_THREADS": max(1, cores // ranks)}
    sockets = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    environment = {**threads, **sockets, **tuned_environment(), **place, "LUTHIER_RENDEZVOUS": rendezvous.as_uri()}
    return {name: str(value) for name, value in environment.items()}


def supervise(run: Run, lock: int, ranks: int) -> None:
    """Start the ranks, pass on their events and any signal, and leave none of them behind."""
    reader = EventReader(run.events_path, run.events_path.stat().st_size)
    events: list[Event] = []

    def relay() -> None:
        for event in reader.read():
            events[:] = [event]
            if run.listener:
                run.listener(event)

    with ExitStack() as stack:
        signals = stack.enter_context(catching_signals())
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
        log = stack.enter_context((run.path / "ranks.log").open("ab"))
        workers = []
        for rank in range(ranks):
            # A worker exits when its stdin closes, which happens however this process ends.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "luthier.training.worker", str(run.path)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=_rank_environment(rank, ranks, rendezvous),
                pass_fds=[lock],
                start_new_session=True,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        deadline, first_failure = float("inf"), None
        while None in [worker.poll() for worker in workers] and time.monotonic() < deadline:
            if signals.received:
                (run.path / "stop").touch()
            if first_failure is None and (failed := [rank for rank, worker in enumerate(workers) if worker.returncode]):
                deadline, first_failure = time.monotonic() + SECONDS_TO_FINISH_ALONE, failed[0]
            relay()
            time.sleep(0.05)
    relay()
    code = workers[first_failure or 0].returncode
    if events and events[0]["event"] in ENDINGS:
        ending = cast(EndEvent, events[0])
        if ending["event"] == "stopped" and (number := signals.received or ending["signal"]):
            raise Interrupted(number, run.path)
        if ending.get("export_errors"):
            raise RunError("\n".join(ending["export_errors"]))
        if ending["event"] != "failed":
            return
        if code >= 0:
            raise (InputError if ending["bad_input"] else RunError)(ending["error"])
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
    message = f"Rank {first_failure or 0} {how}; see {short_path(log.name)}. Go on with: {run.resume_command}"
    end_run(run, "failed", error=message, bad_input=False)
    raise RunError(message)
