"""Timing several sides in turns of a second, so that a machine whose speed drifts treats them all alike."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.measuring import Figures, figures_of, launch

TURN_SECONDS = 1.0
Side = partial[Figures]
"""A function whose figures hold `times`, with its keyword arguments."""


def own_seconds(turns: Sequence[tuple[float, float]], moment: float) -> float:
    """How long a process that ran only in these turns had run at that moment."""
    return sum(min(moment, end) - start for start, end in turns if start < moment)


class _Runner:
    """Runs one side, again and again, for as long as it is given turns."""

    def __init__(self, side: Side, folder: Path) -> None:
        self.side, self.folder = side, folder
        self.process: subprocess.Popen[bytes] | None = None
        self.turns: list[tuple[float, float]] = []
        self.results: list[Figures] = []

    def _signal(self, action: Callable[[psutil.Process], None]) -> None:
        """Ranks are sessions of their own, which a signal to the group would miss."""
        if self.process and self.process.poll() is None:
            parent = psutil.Process(self.process.pid)
            for each in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    action(each)

    def take_turn(self, seconds: float | None) -> None:
        self._signal(psutil.Process.resume)
        start = time.time()
        self.process = self.process or launch(self.side.func, self.side.keywords, self.folder)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self._signal(psutil.Process.suspend)
        self.turns.append((start, time.time()))
        if self.process.returncode is not None:
            figures = figures_of(self.process, self.side.func, self.folder)
            self.results.append(figures | {"times": [own_seconds(self.turns, each) for each in figures["times"]]})
            self.process, self.turns = None, []

    def end(self) -> None:
        self._signal(psutil.Process.kill)
        if self.process:
            self.process.wait()

    def mean(self) -> Figures:
        times = [fmean(column) for column in zip(*(each["times"] for each in self.results), strict=True)]
        return self.results[0] | {"times": times, "peak_bytes": max(each["peak_bytes"] for each in self.results)}


def measure_in_turns(
    sides: Mapping[str, Side], *, on_cpu: bool = True, between_rounds: Callable[[], None] = lambda: None
) -> dict[str, Figures]:
    """Each side's figures, with `times` in its own seconds since its start. All sides are in memory at once.

    One that ends early starts again, and its whole runs are averaged. A GPU works on while its process is paused, so
    there each side runs alone, once.
    """
    with ExitStack() as stack:
        runners = {}
        for name, side in sides.items():
            runners[name] = _Runner(side, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.callback(runners[name].end)
        while not all(runner.results for runner in runners.values()):
            for runner in runners.values():
                runner.take_turn(TURN_SECONDS if on_cpu else None)
            between_rounds()
    return {name: runner.mean() for name, runner in runners.items()}
