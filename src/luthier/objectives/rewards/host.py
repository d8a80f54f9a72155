"""The process that runs a user's reward function. It imports nothing of Luthier, and speaks JSON Lines.

Here the function has a main thread for its own alarms, and can be killed when it hangs.
"""

import asyncio
import importlib.util
import inspect
import json
import os
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _described(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}"[:300] + (f", in line {lines[-1]}" if lines else "")


def _loaded(file: str, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(Path(file).parent))
    spec = importlib.util.spec_from_file_location("luthier_reward", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise LookupError(f"it has no function {name}, only {', '.join(defined) or 'imports'}")
    return function


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _call(function: Callable[..., Any], request: dict[str, Any], loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    logged: dict[str, Any] = {}
    state = SimpleNamespace(**request["state"])
    random.seed(json.dumps(request))  # A function that draws must draw the same in a resumed run.
    given = {"trainer_state": state, "log_extra": logged.__setitem__, "log_metric": logged.__setitem__}
    found = function(**_taken_by(function, request["arguments"] | given))
    found = loop.run_until_complete(found) if inspect.isawaitable(found) else found
    if isinstance(found, str | dict) or not hasattr(found, "__iter__"):
        raise TypeError(f"it returned {found!r:.40}, and not a list with a number for each completion")
    return {"rewards": [None if each is None else float(each) for each in found], "logged": logged}


def main(file: str, name: str) -> None:
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the function prints must not pass for a reply.
    try:
        function, loop = _loaded(file, name), asyncio.new_event_loop()
    except BaseException as error:
        print(json.dumps({"error": _described(error, file)}), file=replies)
        return
    print("{}", file=replies)
    for line in requests:
        try:
            reply = json.dumps(_call(function, json.loads(line), loop), default=str)
        except BaseException as error:
            reply = json.dumps({"error": _described(error, file)})
        sys.stdout.flush()
        print(reply, file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
