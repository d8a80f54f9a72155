"""Calling one of Luthier's verbs in a process of its own, which can be stopped and gives its memory back.

That process starts from this module, which therefore does not import Gradio.
"""

import json
import os
import subprocess
import sys
import tempfile
from typing import IO, Any, TextIO

import luthier
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.hardware.heap import run_and_exit
from luthier.runs.events import Event


def last_line(printed: IO[bytes]) -> str:
    printed.seek(0)
    return printed.read().decode(errors="replace").strip().rpartition("\n")[2]


class JobProgress:
    """A job's `Progress`, which also knows the process that `call_apart` has started for it."""

    def __init__(self, show: Progress) -> None:
        self._show, self.was_stopped = show, False
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self, text: str) -> None:
        self._show(text)

    @property
    def is_at_work(self) -> bool:
        return self.process is not None and self.process.returncode is None

    def stop(self) -> None:
        if self.process and self.is_at_work:
            self.was_stopped = True
            self.process.terminate()


def call_apart(function: str, progress: Progress | None = None, **arguments: Any) -> dict[str, Any]:
    command, answer = [sys.executable, "-P", "-m", __name__, function], dict[str, Any]()
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed) as process:
            assert process.stdin and process.stdout
            if isinstance(progress, JobProgress):
                progress.process = process
            with process.stdin:
                process.stdin.write(json.dumps({"arguments": arguments, "reports": bool(progress)}).encode())
            for answer in map(json.loads, process.stdout):
                if progress and "phase" in answer:
                    progress(answer["phase"])
        if process.returncode < 0:
            raise RunError("It was killed, perhaps for its memory.")
        if process.returncode:
            raise RunError(f"Something unforeseen went wrong ({last_line(printed)}).")
    if "refusal" in answer:
        first, *others = (InputError(**fields) for fields in answer["refusal"])
        raise first.with_others(others)
    if "error" in answer:
        raise RunError(answer["error"])
    return dict(answer["result"])


def _answer(function: str, replies: TextIO) -> dict[str, Any]:
    """Call the function. An error is passed on as data, since among printed progress it could not be found."""

    def report(event: Event) -> None:
        if event["event"] == "phase":
            print(json.dumps({"phase": event["name"]}), file=replies, flush=True)

    request = json.load(sys.stdin)
    arguments = request["arguments"] | ({"on_event": report} if request["reports"] else {})
    try:
        return {"result": getattr(luthier, function)(*arguments.pop("runs", ()), **arguments)}
    except InputError as error:
        names = ("key", "place", "cause", "fix")
        return {"refusal": [{name: getattr(each, name) for name in names} for each in (error, *error.others)]}
    except RunError as error:
        return {"error": str(error)}


def _reply() -> None:
    with os.fdopen(os.dup(1), "w") as own_output:
        os.dup2(2, 1)  # What libraries print must not pass for a reply.
        print(json.dumps(_answer(sys.argv[1], own_output)), file=own_output)


if __name__ == "__main__":
    run_and_exit(_reply)
