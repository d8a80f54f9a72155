"""Answers from a GGUF file, through a llama.cpp server that lives for the purpose."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from luthier.data.pictures import Picture, as_parts, data_url, padded, pictures_of
from luthier.data.samples import with_arguments_as_text
from luthier.display import Progress, short_path
from luthier.errors import InputError, RunError, first_line
from luthier.tasks.scores import Question
from luthier.tasks.task import Outputs

PROGRAM, SLOTS, SECONDS = "llama-server", 4, 600
Route = Callable[..., Any]
"""Takes a route and the fields of its body."""


class Chat(NamedTuple):
    """What a client sends."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


def require_installed(file: str) -> None:
    if not is_installed():
        fix = "Install it, for example with: conda install -c conda-forge llama.cpp"
        raise InputError(short_path(file), f"needs llama.cpp, and {PROGRAM} is not on the PATH.", fix)


@contextmanager
def serving(file: Path, questions: Sequence[Question]) -> Iterator[Route]:
    longest = max(len(each.prompt) + each.limit for each in questions)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()

    def ask(route: str, **body: Any) -> Any:
        data, headers = json.dumps(body).encode() if body else None, {"Authorization": f"Bearer {key}"}
        request = Request(f"http://127.0.0.1:{port}/{route}", data, headers)
        with build_opener(ProxyHandler({})).open(request, timeout=SECONDS) as response:
            return json.load(response)

    options = f"--host 127.0.0.1 --port {port} --parallel {SLOTS} --ctx-size {SLOTS * (longest + 256)} --no-warmup"
    command = [PROGRAM, "--model", str(file.absolute()), "--jinja", *options.split()]
    if (mmproj := file.with_name(f"mmproj-{file.name}")).is_file():
        command += ["--mmproj", str(mmproj.absolute())]
    environment = os.environ | {"LLAMA_API_KEY": key}
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                said = [line for line in log.read().decode(errors="replace").splitlines() if "error" in line.lower()]
                raise RunError(f"{short_path(file)}: llama.cpp cannot load it ({(said or ['it has ended'])[0][:200]}).")
            yield ask
        except OSError as error:
            raise RunError(f"{short_path(file)}: llama.cpp did not answer ({first_line(error)}).") from None
        finally:
            process.kill()


def _about_pictures(ask: Route, question: Question, chat: Chat | None, ratio: int | None) -> tuple[str, bool]:
    """Pictures can be sent only as a client sends them."""
    if chat is None:
        raise RunError("a held-out conversation with pictures is no longer in the run's data.")

    def part_for(picture: Picture) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": data_url(padded(picture.open(), ratio))}}

    messages = [each | {"content": as_parts(each["content"], part_for)} for each in chat.messages]
    (choice,) = ask("v1/chat/completions", messages=messages, max_tokens=question.limit, temperature=0)["choices"]
    return choice["message"]["content"], choice["finish_reason"] == "stop"


def answers(
    ask: Route,
    questions: Sequence[Question],
    text_of: Callable[[list[int]], str],
    stops: Sequence[int],
    progress: Progress = lambda _: None,
    chats: Sequence[Chat | None] = (),
    picture_ratio: int | None = None,
) -> Outputs:
    """Greedy answers, through the file's own tokenizer, and through its template where a question's chat is known."""

    def answer(question: Question, chat: Chat | None) -> tuple[str, bool]:
        """The text, and whether it ended."""
        if pictures_of(question.prompt):
            return _about_pictures(ask, question, chat, picture_ratio)
        if chat is None:
            prompt = ask("tokenize", content=text_of(question.prompt), parse_special=True)["tokens"]
        else:
            tools = {"tools": chat.tools} if chat.tools else {}
            prompt = ask("apply-template", messages=list(map(with_arguments_as_text, chat.messages)), **tools)["prompt"]
        settings = {"n_predict": question.limit, "temperature": 0, "return_tokens": True}
        tokens = ask("completion", prompt=prompt, **settings)["tokens"]
        end = next((at for at, token in enumerate(tokens) if token in stops), None)
        return text_of(tokens[:end]), end is not None

    outputs, pool = Outputs([], []), ThreadPoolExecutor(SLOTS)
    try:
        for text, has_ended in pool.map(answer, questions, chats or [None] * len(questions)):
            outputs.answers.append(text.strip())
            outputs.ended.append(has_ended)
            progress(f"Answering with llama.cpp: {len(outputs.answers):,} of {len(questions):,}")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return outputs
