"""Luthier's functions in processes of their own, which give their memory back when they end."""

import json
import subprocess
import sys
from contextlib import redirect_stdout
from typing import Any

import luthier
from luthier.errors import InputError, RunError


def call_apart(function: str, **arguments: Any) -> dict[str, Any]:
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__, function],
        input=json.dumps(arguments),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode < 0:
        raise RunError("It was killed, perhaps for its memory.")
    last_line = (process.stderr if process.returncode else process.stdout).strip().rpartition("\n")[2]
    if process.returncode:
        raise RunError(f"Something unforeseen went wrong ({last_line}).")
    answer = json.loads(last_line)
    if "refusal" in answer:
        first, *others = (InputError(**fields) for fields in answer["refusal"])
        raise first.with_others(others)
    if "error" in answer:
        raise RunError(answer["error"])
    return dict(answer["result"])


def _answer(function: str) -> dict[str, Any]:
    """Call the function. An error is passed on as data, since among printed progress it could not be found."""
    try:
        with redirect_stdout(sys.stderr):
            return {"result": getattr(luthier, function)(**json.load(sys.stdin))}
    except InputError as error:
        names = ("key", "place", "cause", "fix")
        return {"refusal": [{name: getattr(each, name) for name in names} for each in (error, *error.others)]}
    except RunError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    print("\n" + json.dumps(_answer(sys.argv[1])))
