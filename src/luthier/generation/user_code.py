"""Asking a user's rewards, tools and environment, which run in a process of their own, within a time limit."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from luthier.errors import InputError, RunError
from luthier.recipe.options import FLAGS
from luthier.recipe.schema import Episodes


class Caller(NamedTuple):
    """On whose behalf a request is made, for the message if it fails."""

    place: str
    what: str
    seconds: float
    setting: str
    """The key that sets those seconds."""


class UserCodeFailed(RunError):
    """The weights are as sound as they were, so the run saves them and can be resumed."""

    how = ""


def failure_of(caller: Caller, how: str) -> UserCodeFailed:
    error = UserCodeFailed(f"{caller.place}: {caller.what} failed ({how.rstrip('.')}).")
    error.how = how
    return error


Replies = queue.SimpleQueue[tuple[float, bytes]]
"""Each line with the time at which it came. An empty one is the last."""


def _read(lines: IO[bytes], replies: Replies) -> None:
    with lines:
        for line in lines:
            replies.put((time.monotonic(), line))
    replies.put((time.monotonic(), b""))


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(OSError):
        assert process.stdin is not None
        process.stdin.close()
    process.wait()


class UserCode:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("user_process.py"))]
        # A session of its own keeps Ctrl-C from it, so that the step can end and be saved.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self.close = weakref.finalize(self, _end, self._process)
        self._replies, self._numbers = Replies(), count()
        self._callers: dict[int, Caller] = {}
        self._deadlines: dict[int, float] = {}
        """Of the requests that have begun, in that order."""
        self.results: dict[int, Any] = {}
        threading.Thread(target=_read, args=(self._process.stdout, self._replies), daemon=True).start()

    def send(self, caller: Caller, kind: str, **fields: Any) -> int:
        """Returns the number under which its result will be among `results`."""
        self._callers[number := next(self._numbers)] = caller
        assert self._process.stdin is not None
        with suppress(BrokenPipeError, ValueError):  # The replies tell that it has ended.
            self._process.stdin.write(json.dumps([number, kind, fields]).encode() + b"\n")
            self._process.stdin.flush()
        return number

    def _take(self, arrival: float, line: bytes) -> None:
        if not line.endswith(b"\n"):
            self._replies.put((arrival, b""))  # For whoever asks next.
            latest = next(reversed(self._deadlines), None)
            caller = self._callers[min(self._callers) if latest is None else latest]
            raise failure_of(caller, f"its process ended with status {self._process.wait()}")
        number = (reply := json.loads(line))["number"]
        if len(reply) == 1:
            self._deadlines[number] = arrival + self._callers[number].seconds
            return
        caller, _ = self._callers.pop(number), self._deadlines.pop(number)
        if "error" in reply:
            raise failure_of(caller, reply["error"])
        self.results[number] = reply["result"]

    def collect(self, seconds: float | None) -> None:
        """Take the results that come within this time. With `None`, wait for one more."""
        known, end = len(self.results), time.monotonic() + (seconds or 0)
        while self._callers:
            is_needed = seconds is None and len(self.results) == known
            first = min(self._deadlines, key=self._deadlines.__getitem__, default=None)
            caller = self._callers[min(self._callers) if first is None else first]
            deadline = time.monotonic() + caller.seconds if first is None else self._deadlines[first]
            try:
                arrived = self._replies.get(
                    timeout=max(0, min(deadline, deadline if is_needed else end) - time.monotonic())
                )
            except queue.Empty:
                if time.monotonic() >= deadline:
                    self.close()
                    how = f"it had not ended after {caller.seconds:g} s; if it is only slow, raise {caller.setting}"
                    raise failure_of(caller, how) from None
                if not is_needed:
                    return
            else:
                self._take(*arrived)

    def ask(self, caller: Caller, kind: str, **fields: Any) -> Any:
        number = self.send(caller, kind, **fields)
        while number not in self.results:
            self.collect(None)
        return self.results.pop(number)

    def load(self, key: str, given: str, seconds: float, kind: str, advice: str = "") -> Any:
        """`key` is the setting that has named it."""
        caller = Caller("", "", seconds, f"{key.partition('.')[0]}.seconds")
        try:
            return self.ask(caller, kind, **({} if kind == "define" else {"given": given}))
        except UserCodeFailed as error:
            self.close()
            raise InputError(f"{FLAGS[key]} {given}", f"cannot be loaded ({error.how}).", advice, key=key) from None


def named_in(settings: Episodes) -> Iterator[tuple[str, str, str]]:
    """Each tool and the environment: its setting, its name, and the request that loads it."""
    yield from (("episodes.tools", given, "load_tool") for given in settings.tools)
    if settings.environment:
        yield "episodes.environment", settings.environment, "load_environment"


def definitions_of(settings: Episodes) -> list[dict[str, Any]]:
    """The tools as the model is shown them. Transformers writes these, in a process that then gives its memory back."""
    code, found = UserCode(), dict[str, dict[str, Any]]()
    advice = "A tool needs a type hint for each argument, and a docstring that describes each under `Args:`."
    for key, given, kind in named_in(settings):
        code.load(key, given, settings.seconds, kind)
        for each in code.load(key, given, max(settings.seconds, Episodes().seconds), "define", advice):
            if (name := each["function"]["name"]) in found:
                code.close()
                raise InputError(f"{FLAGS[key]} {given}", f"is a second tool called {name}.", "Rename one.", key=key)
            found[name] = each
    code.close()
    return list(found.values())
