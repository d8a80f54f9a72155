"""Luthier's functions in processes of their own, which give their memory back when they end."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any, TextIO

import luthier
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.runs.events import Event


def call_apart(function: str, progress: Progress | None = None, **arguments: Any) -> dict[str, Any]:
    command, answer = [sys.executable, "-P", "-m", __name__, function], dict[str, Any]()
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed) as process:
            assert process.stdin and process.stdout
            with process.stdin:
                process.stdin.write(json.dumps({"arguments": arguments, "reports": bool(progress)}).encode())
            for answer in map(json.loads, process.stdout):
                if progress and "phase" in answer:
                    progress(answer["phase"])
        printed.seek(0)
        last_line = printed.read().decode(errors="replace").strip().rpartition("\n")[2]
    if process.returncode < 0:
        raise RunError("It was killed, perhaps for its memory.")
    if process.returncode:
        raise RunError(f"Something unforeseen went wrong ({last_line}).")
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


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as own_output:
        os.dup2(2, 1)  # What libraries print must not pass for a reply.
        print(json.dumps(_answer(sys.argv[1], own_output)), file=own_output)
