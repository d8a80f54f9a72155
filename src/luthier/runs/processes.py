"""Carrying a run out in other processes: detached, or as several ranks on this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import cast

import psutil

from luthier.display import program, quoted_path, short_path
from luthier.errors import InputError, Interrupted, RunError
from luthier.hardware.heap import tuned_environment
from luthier.runs.ending import end_run
from luthier.runs.event_log import EventReader
from luthier.runs.events import EndEvent, Event
from luthier.runs.lock import HANDED_OVER
from luthier.runs.run import ENDINGS, Run
from luthier.runs.stopping import catching_signals

SECONDS_TO_FINISH_ALONE = 3
"""After a rank fails, the others get this long to write down the cause."""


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
    defaults = {
        "OMP_NUM_THREADS": max(1, cores // ranks),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    fixed = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "LUTHIER_RENDEZVOUS": rendezvous.as_uri(),
    }
    return {name: str(value) for name, value in {**defaults, **tuned_environment(), **fixed}.items()}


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
    message = (
        f"Rank {first_failure or 0} {how}; see {short_path(run.path / 'ranks.log')}. "
        f"Go on with: {program()} resume {quoted_path(run.path)}"
    )
    end_run(run, "failed", error=message, bad_input=False)
    raise RunError(message)
