"""A reward function from a user's file, called as TRL calls it."""

import json
import math
import os
import select
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from luthier.errors import InputError
from luthier.generation.rollouts import Answer
from luthier.sequences.rows import Asked

NOT_COLUMNS = ("prompt", "completion")


class FunctionFailed(Exception):
    """The argument says how."""


class RewardValues(NamedTuple):
    rewards: list[float | None]
    logged: Mapping[str, Any] = {}
    """What the function gave to `log_metric` and `log_extra`."""


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with suppress(OSError), process:
        pass


class Function:
    def __init__(self, given: str, seconds: float) -> None:
        file, _, name = given.rpartition(":")
        self.seconds = seconds
        command = [sys.executable, "-P", str(Path(__file__).with_name("host.py")), file, name]
        # A session of its own keeps Ctrl-C from it, so that the step can end and be saved.
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self.close = weakref.finalize(self, _end, self._process)
        try:
            self._reply()
        except FunctionFailed as error:
            self.close()
            raise InputError(f"--reward {given}", f"cannot be loaded ({error}).", key="rewards.use") from None

    def _reply(self) -> Any:
        replies = self._process.stdout
        assert replies is not None
        if not select.select([replies], [], [], self.seconds)[0]:
            self.close()
            raise FunctionFailed(
                f"it had not ended after {self.seconds:g} s; if it is only slow, raise rewards.seconds"
            )
        if not (line := replies.readline()):
            raise FunctionFailed(f"its process ended with status {self._process.wait()}")
        if "error" in (reply := json.loads(line)):
            raise FunctionFailed(reply["error"])
        return reply

    def __call__(self, row: Asked, answers: Sequence[Answer], state: Mapping[str, Any]) -> RewardValues:
        count, has_turns = len(answers), not isinstance(row.prompt, str)
        arguments = {name: [value] * count for name, value in row.columns.items() if name not in NOT_COLUMNS} | {
            "prompts": [row.prompt] * count,
            "completions": [[{"role": "assistant", "content": x.text}] if has_turns else x.text for x in answers],
            "completion_ids": [answer.tokens for answer in answers],
        }
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # The reply tells that it has ended.
            self._process.stdin.write(json.dumps({"arguments": arguments, "state": state}).encode() + b"\n")
            self._process.stdin.flush()
        found = RewardValues(**self._reply())
        if len(found.rewards) != count:
            raise FunctionFailed(f"it returned {len(found.rewards)} rewards for {count} completions")
        for reward, answer in zip(found.rewards, answers, strict=True):
            if reward is not None and not math.isfinite(reward):
                raise FunctionFailed(f"it returned {reward} for {answer.text!r:.60}; to leave one out, return None")
        return found
