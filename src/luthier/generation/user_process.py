"""The process that runs a user's rewards, tools and environment. It imports nothing of Luthier, and speaks JSON Lines.

As in TRL, plain functions run one after another on the main thread, so they need not be thread-safe and can set
alarms. Async tools run side by side on a second thread. The process can be killed when one of them hangs.
"""

import asyncio
import importlib.util
import inspect
import json
import os
import queue
import random
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TextIO

import numpy

LONGEST_RESULT = 4_000_000
"""In characters. No model reads as many."""


def _seed(text: str) -> None:
    """Code that draws must draw the same for all of a prompt's episodes, and in a resumed run."""
    random.seed(text)
    numpy.random.seed(zlib.crc32(text.encode()))


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _as_text(value: Any) -> str:
    """What the model is shown of a result or an observation."""
    if isinstance(value, list) and value and all(isinstance(x, dict) and x.get("type") == "text" for x in value):
        value = "".join(str(each["text"]) for each in value)
    return str(value)[:LONGEST_RESULT].encode(errors="replace").decode()


def _methods(environment: Any) -> dict[str, Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {
        name: getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")
    }


def _shown_error(error: Exception) -> dict[str, Any]:
    return {"text": _as_text({"error": str(error)}), "failed": True}


async def _awaited_result(result: Awaitable[Any]) -> dict[str, Any]:
    try:
        return {"text": _as_text(await result), "failed": False}
    except Exception as error:
        return _shown_error(error)


class Requests:
    """A method for each kind of request. One that returns a coroutine is answered when that ends."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.modules: dict[str, ModuleType] = {}
        self._loop, self._on_main_thread = loop, asyncio.Runner()
        self._tools: dict[str, Callable[..., Any]] = {}
        self._factory: Callable[[], Any] | None = None
        self._described: list[Callable[..., Any]] = []
        self._environments: dict[int, Any] = {}

    def _function(self, given: str) -> Callable[..., Any]:
        file, _, name = given.rpartition(":")
        if file not in self.modules:
            sys.path.insert(0, str(Path(file).parent))
            spec = importlib.util.spec_from_file_location(f"luthier_user_{len(self.modules)}", file)
            assert spec and spec.loader
            self.modules[file] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self.modules[file])
        module = self.modules[file]
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            defined = [key for key, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__]
            raise LookupError(f"it has no function {name}, only {', '.join(defined) or 'imports'}")
        return function

    def _finished(self, value: Any) -> Any:
        async def awaited() -> Any:
            return await value

        if not inspect.isawaitable(value):
            return value
        if self._tools or self._factory:  # It may share a client with them, which belongs to their loop.
            return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()
        return self._on_main_thread.run(awaited())

    def load_reward(self, given: str) -> None:
        self._function(given)

    def load_tool(self, given: str) -> None:
        tool = self._function(given)
        self._tools[tool.__name__], self._described = tool, [tool]

    def load_environment(self, given: str) -> bool:
        """Whether it has a reward of its own."""
        self._factory = self._function(given)
        if not hasattr(environment := self._factory(), "reset"):
            raise TypeError("it needs a method reset(self, **row)")
        self._described = list(_methods(environment).values())
        return hasattr(environment, "get_reward")

    def define(self) -> list[dict[str, Any]]:
        """The tools that were loaded last, as a chat template takes them."""
        from transformers.utils import chat_template_utils

        if "torch" not in sys.modules:  # Then no hint is a tensor, and importing it to look would take seconds.
            chat_template_utils.is_torch_available = lambda: False
        return list(map(chat_template_utils.get_json_schema, self._described))

    def reset(self, episode: int, row: dict[str, Any], seed: int) -> str:
        assert self._factory is not None
        _seed(str(seed))
        environment = self._environments[episode] = self._factory()
        given = {"seed": seed} if "seed" in inspect.signature(environment.reset).parameters else {}
        observation = self._finished(environment.reset(**_taken_by(environment.reset, given | row)))
        return "" if observation is None else _as_text(observation)

    def call(self, episode: int, name: str, arguments: str, seed: str) -> Any:
        tools = self._tools | (_methods(self._environments[episode]) if self._factory else {})
        _seed(seed)
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            result = tools[name](**json.loads(arguments))
            return (
                _awaited_result(result) if inspect.isawaitable(result) else {"text": _as_text(result), "failed": False}
            )
        except Exception as error:
            return _shown_error(error)

    def own_rewards(self, episodes: list[int]) -> dict[str, Any]:
        found = (self._finished(self._environments[each].get_reward()) for each in episodes)
        return {"rewards": [None if each is None else float(each) for each in found]}

    def reward(self, given: str, arguments: dict[str, Any], state: dict[str, Any], episodes: list[int]) -> Any:
        function, logged = self._function(given), dict[str, Any]()
        _seed(json.dumps({"arguments": arguments, "state": state}))
        extras = {
            "trainer_state": SimpleNamespace(**state),
            **dict.fromkeys(("log_extra", "log_metric"), logged.__setitem__),
        }
        if self._factory:
            extras["environments"] = [self._environments[each] for each in episodes]
        found = self._finished(function(**_taken_by(function, arguments | extras)))
        if isinstance(found, str | dict) or not hasattr(found, "__iter__"):
            raise TypeError(f"it returned {found!r:.40}, and not a list with a number for each completion")
        return {"rewards": [None if each is None else float(each) for each in found], "logged": logged}

    def forget(self, episodes: list[int]) -> None:
        for each in episodes:
            self._environments.pop(each, None)


def _described(error: BaseException, files: Iterable[str]) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    return f"{type(error).__name__}: {error}"[:300] + (f", in line {lines[-1]}" if lines else "")


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _read(lines: TextIO, waiting: "queue.SimpleQueue[str]") -> None:
    """Also while a function runs, so that the sender never waits for a full pipe."""
    for line in lines:
        waiting.put(line)
    os._exit(0)


def main() -> None:
    lines, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a function prints must not pass for a reply.
    loop, lock = asyncio.new_event_loop(), threading.Lock()
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
    for work, arguments in ((_exit_with, [os.getppid()]), (_read, [lines, waiting]), (loop.run_forever, [])):
        threading.Thread(target=work, args=arguments, daemon=True).start()
    requests = Requests(loop)

    def reply(number: int, **fields: Any) -> None:
        line = json.dumps({"number": number, **fields}, default=str)
        sys.stdout.flush()
        with lock:
            replies.write(f"{line}\n")

    async def reply_later(number: int, result: Awaitable[Any]) -> None:
        try:
            reply(number, result=await result)
        except BaseException as error:
            reply(number, error=_described(error, requests.modules))

    while True:
        number, kind, fields = json.loads(waiting.get())
        reply(number)  # Its time limit counts from here.
        try:
            if inspect.isawaitable(result := getattr(requests, kind)(**fields)):
                asyncio.run_coroutine_threadsafe(reply_later(number, result), loop)
                # Wait until it first yields. One that blocks would otherwise use up the next requests' time limits.
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
            else:
                reply(number, result=result)
        except BaseException as error:
            reply(number, error=_described(error, requests.modules))


if __name__ == "__main__":
    main()
