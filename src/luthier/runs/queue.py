"""Runs in one folder that take turns."""

import time

from luthier.runs.event_log import last_events
from luthier.runs.lock import is_locked
from luthier.runs.run import Run, find_runs

SECONDS_BETWEEN_LOOKS = 0.5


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
