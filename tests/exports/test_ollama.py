"""Modelfiles, run by real Ollama (`make ollama`) and compared with what was trained."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from data.test_nothing_is_lost import REAL_TEMPLATES
from exports.test_gguf import gemma_tokenizer
from helpers import ROOT, free_port, wait_for
from tiny import CHATML, make_model
from tiny_vision import as_url, coloured_folder, picture

import luthier

CITY = {"city": {"type": "string", "description": "Where", "enum": ["sky", "sea"]}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": CITY, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": 'The "best"', "parameters": PARAMETERS}}
    for name in ("weather", "tide")
]
CALLS = [{"function": {"name": "weather", "arguments": {"city": city, "days": 2}}} for city in ("sky", "sea")]
TURNS = [
    {"role": "user", "content": "what is the sky"},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "content": "blue"},
    {"role": "tool", "content": "green"},
    {"role": "assistant", "content": "And again.", "tool_calls": CALLS[:1]},
    {"role": "tool", "content": "red"},
    {"role": "assistant", "content": "red"},
    {"role": "user", "content": "and the sea"},
]
OWN_TOOLS = "{% if tools %}[{% for t in tools %}{{ t.function | tojson }};{% endfor %}]{% endif %}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A function that creates a model from a Modelfile, and returns a function that chats with it."""
    program = shutil.which("ollama", path=f"{ROOT / '.tools/ollama/bin'}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        pytest.skip("needs Ollama: make ollama")
    address, home = f"127.0.0.1:{free_port()}", str(tmp_path_factory.mktemp("ollama"))
    environment = os.environ | {"OLLAMA_HOST": address, "HOME": home, "OLLAMA_MODELS": home, "OLLAMA_NO_CLOUD": "1"}
    client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=120)

    def is_up():
        try:
            return client.get("/").is_success
        except httpx.TransportError:
            return False

    def create(modelfile):
        subprocess.run([program, "create", "tuned", "-f", modelfile], env=environment, check=True, capture_output=True)
        options = {"num_thread": 1, "num_predict": 200}
        return lambda **body: client.post(
            "/api/chat", json={"model": "tuned", "stream": False, "options": options, **body}
        ).json()

    with subprocess.Popen(
        [program, "serve"], env=environment, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(is_up)
            yield create
        finally:
            server.terminate()


@pytest.mark.parametrize(("template", "system"), [(CHATML, None), (CHATML, 'Say "red".'), (OWN_TOOLS, "Be brief.")])
def test_ollama_prompts_as_training_did(ollama, train, inspect, tiny, template, system):
    Path("chat.jinja").write_text(template)
    options = {"template": "chat.jinja", "system": system, "model": tiny(max_position_embeddings=4096)}
    chat = ollama(luthier.export(train(steps=1, **options), "gguf", "tuned.gguf", quant="F32")["modelfile"])
    for turns, tools in [(TURNS[:end], TOOLS) for end in (1, 4, 6, 8)] + [(TURNS[:1] + TURNS[6:], [])]:
        row = {"messages": [*turns, {"role": "assistant", "content": "yes"}], "tools": tools}
        (item,) = inspect([row], train_on="last", **options)["preview"]
        prompt = chat(messages=turns, tools=tools, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert prompt == item["spans"][0]["text"]


def test_a_model_trained_on_tools_calls_them_in_ollama(ollama, train, tiny):
    row = {"messages": [TURNS[0], {"role": "assistant", "tool_calls": CALLS[:1]}], "tools": TOOLS[:1]}
    run = train(
        [row], model=tiny(hidden_size=64, initializer_range=0.05), method="full", lr=0.01, steps=150, batch_size=1
    )
    reply = ollama(luthier.export(run, "gguf", "tuned.gguf", quant="F32")["modelfile"])(
        messages=TURNS[:1], tools=TOOLS[:1]
    )
    (call,) = reply["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("weather", {"city": "sky", "days": 2})


def test_ollama_answers_greedily_unless_it_is_told_otherwise(ollama, train):
    chat = ollama(luthier.export(train(steps=1), "gguf", "tuned.gguf", quant="F32")["modelfile"])
    assert len({chat(messages=TURNS[:1])["message"]["content"] for _ in range(3)}) == 1


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2"])
def test_gemma_4_is_prompted_as_in_training_and_does_not_think(ollama, train, inspect, tmp_path, name):
    tokenizer = gemma_tokenizer()
    tokenizer.chat_template = next(path for path in REAL_TEMPLATES if path.stem == name).read_text()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]})
    base = make_model(
        tmp_path / "base", "gemma4_text", tokenizer=tokenizer, vocab_size=336, vocab_size_per_layer_input=336
    )
    options = {"model": base, "system": 'Say "red"'}
    report = luthier.export(train(steps=1, **options), "gguf", "tuned.gguf", quant="F32")
    (item,) = inspect([{"messages": [TURNS[0], TURNS[6]]}], **options)["preview"]
    prompt = ollama(report["modelfile"])(messages=TURNS[:1], _debug_render_only=True)["_debug_info"][
        "rendered_template"
    ]
    assert prompt.removeprefix("<bos>") == item["spans"][0]["text"].removeprefix(tokenizer.bos_token)
    assert not [each for each in report["warnings"] if "Ollama" in each]


def test_ollama_sees_pictures(ollama, train, seeing):
    settings = {"method": "full", "lr": 3e-3, "steps": 90, "set": {"model.picture_size": 32}}
    run = train(coloured_folder("data", 12), model=seeing(), **settings)
    chat = ollama(luthier.export(run, "gguf", "tuned.gguf", quant="F32")["modelfile"])
    for colour in ("red", "blue"):
        shown = as_url(picture(99, colour=colour)).partition(",")[2]
        reply = chat(messages=[{"role": "user", "content": "", "images": [shown]}])
        assert reply.get("message", {}).get("content") == colour, reply
