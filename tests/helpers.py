"""What the tests share: data, references computed with plain Transformers, and comparisons."""

import json
import os
import random
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import TOPICS
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
INPUTS = ROOT / "tests" / "inputs"
END = "<|im_end|>"
COLOURS = ("red", "blue", "green")


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not beside this checkout")
    return SHARED / name


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def pairs(count):
    return [{"prompt": f"what is {n}{' and' * (n % 5)}", "answer": COLOURS[n % 3] * (1 + n % 2)} for n in range(count)]


def topic_rows(count, task="labels", seed=0):
    """Texts of a few words, and which topic most of them have, or all their topics, or their share of fruit."""
    draw, rows = random.Random(seed), {}
    while len(rows) < count:
        main, other = draw.choice(list(TOPICS)), draw.choice(list(TOPICS))
        topics = [main] * draw.randint(3, 6) + [other] * draw.randint(0, 2)
        text = " ".join(draw.choice(TOPICS[topic].split()) for topic in draw.sample(topics, len(topics))).title()
        answers = {
            "labels": {"label": main},
            "tags": {"tags": sorted(set(topics))},
            "regression": {"sweetness": round(100 + 50 * topics.count("fruit") / len(topics) + draw.random(), 2)},
        }
        rows[text] = {"text": text, **answers[task]}
    return list(rows.values())


def plain_outputs(folder, texts):
    """An encoder's outputs, from sentence-transformers alone."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * (system is not None) + turns}


def offered_flags(question):
    """The first --prompt and --answer that a question offers, as options."""
    words = shlex.split(re.search(r"--prompt \S.* --answer .*", str(question))[0])
    return {"prompt": words[1], "answer": words[3]}


def plain_model(name, adapter=None, **options):
    network = AutoModelForCausalLM.from_pretrained(
        name, **{"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False} | options
    )
    return (PeftModel.from_pretrained(network, adapter) if adapter else network).eval()


def plain_logits(network, item):
    return (
        network(input_ids=torch.tensor(item.tokens[None], dtype=torch.long, device=network.device))
        .logits[0, :-1]
        .float()
    )


def plain_loss(network, examples):
    """One example at a time, through full logits: the mean loss per trained token."""
    total = 0
    for item in examples:
        targets = torch.tensor(item.tokens[1:], dtype=torch.long, device=network.device)
        losses = torch.nn.functional.cross_entropy(plain_logits(network, item), targets, reduction="none")
        total = total + losses @ torch.tensor(item.weights[1:], device=network.device)
    return total / sum(float(item.weights.sum()) for item in examples)


def losses(run):
    return list({(event["stage"], event["step"]): event["loss"] for event in run.events("step")}.values())


def notices(run):
    return " ".join(event["text"] for event in run.events("notice"))


def weights(folder):
    return {
        name: value for file in sorted(Path(folder).glob("*.safetensors")) for name, value in load_file(file).items()
    }


def assert_same_weights(first, second, tolerance=0.0):
    ours, theirs = weights(first), weights(second)
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def served(workspace, port, **environment):
    command = [sys.executable, "-m", "luthier", "ui", f"--workspace={workspace}", f"--port={port}", "--upload-mb=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as server:
        try:
            assert f"http://127.0.0.1:{port}" in server.stdout.readline()
            yield
        finally:
            server.terminate()
    assert server.returncode == 0


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def workers_of(run):
    return [each for each in psutil.process_iter(["cmdline"]) if str(run.path) in (each.info["cmdline"] or ())]
