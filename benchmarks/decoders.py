"""Answering the same rows with Luthier, Transformers and llama.cpp. Loading is not timed, and tokenizing is."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.measuring import Figures, peak_resident

Turns = list[dict[str, str]]
WARM_UP: Turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def _timed(answer: Callable[[list[Turns]], list[str]], prompts: str) -> Figures:
    conversations = json.loads(Path(prompts).read_text())
    answer([WARM_UP])
    began = time.perf_counter()
    answers = answer(conversations)
    return {"seconds": time.perf_counter() - began, "answers": [each.strip() for each in answers]}


def luthier_answers(run: str, prompts: str, precision: str, new_tokens: int) -> Figures:
    import luthier

    model = luthier.load(run, precision=precision)
    return _timed(lambda rows: [row["prediction"] for row in model.predict(rows, max_new_tokens=new_tokens)], prompts)


def _plain(merged: str, precision: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from luthier.hardware.devices import DTYPES, find_device

    network = AutoModelForCausalLM.from_pretrained(merged, dtype=DTYPES[precision]).to(find_device("auto"))
    return network, AutoTokenizer.from_pretrained(merged, padding_side="left")


def generate_answers(merged: str, prompts: str, precision: str, new_tokens: int, batch_size: int) -> Figures:
    network, tokenizer = _plain(merged, precision)

    def answer(conversations: list[Turns]) -> list[str]:
        rows = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
        order, answers = sorted(range(len(rows)), key=lambda at: len(rows[at])), {}
        for start in range(0, len(order), batch_size):
            places = order[start : start + batch_size]
            batch = tokenizer.pad({"input_ids": [rows[at] for at in places]}, return_tensors="pt").to(network.device)
            tokens = network.generate(**batch, max_new_tokens=new_tokens, do_sample=False)
            texts = tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
            answers |= dict(zip(places, texts, strict=True))
        return [answers[at] for at in range(len(rows))]

    return _timed(answer, prompts)


def generate_batch_answers(merged: str, prompts: str, precision: str, new_tokens: int, batch_size: int) -> Figures:
    """Its attention mask spans a pass's tokens and all their keys, so small passes suit a CPU."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    network, tokenizer = _plain(merged, precision)
    settings = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id)

    def answer(conversations: list[Turns]) -> list[str]:
        rows = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
        sizes = {"page_size": 16, "num_blocks": 2048, "max_batch_tokens": 256, "max_requests_per_batch": batch_size}
        outputs = network.generate_batch(rows, settings, ContinuousBatchingConfig(**sizes))
        by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in outputs.values()}
        return [tokenizer.decode(by_prompt[tuple(row)], skip_special_tokens=True) for row in rows]

    return _timed(answer, prompts)


@contextmanager
def _server(command: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Its address and process id, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()


def _through_server(command: Sequence[str], prompts: str, new_tokens: int, clients: int) -> Figures:
    with _server(command) as (address, pid), ThreadPoolExecutor(clients) as pool:

        def ask(turns: Turns) -> str:
            body = json.dumps({"messages": turns, "max_tokens": new_tokens, "temperature": 0}).encode()
            request = urllib.request.Request(
                f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(request) as response:
                return str(json.load(response)["choices"][0]["message"]["content"])

        return _timed(lambda rows: list(pool.map(ask, rows)), prompts) | {"peak_bytes": peak_resident(pid)}


def served_answers(run: str, prompts: str, precision: str, new_tokens: int, clients: int) -> Figures:
    command = [sys.executable, "-m", "luthier", "serve", run, "--precision", precision]
    return _through_server(command, prompts, new_tokens, clients)


def llama_cpp_answers(gguf: str, prompts: str, new_tokens: int, batch_size: int, threads: int) -> Figures:
    options = f"--parallel {batch_size} --ctx-size {1024 * batch_size} --threads {threads} --no-webui --log-disable"
    return _through_server(["llama-server", "--model", gguf, *options.split()], prompts, new_tokens, batch_size)
