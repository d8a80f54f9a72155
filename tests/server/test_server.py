"""`luthier serve`, through OpenAI's own client."""

import json
import math
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from cli.test_chat import TOKENIZER, greedy, plain_reply
from generation.test_engine import plain_log_probs, responder
from helpers import chat, free_port, plain_model, wait_for
from pydantic import BaseModel

import luthier
from luthier.generation.running import RunningBatch
from luthier.server import app as worker_module
from luthier.server.app import answering_requests, load_models

SKY = chat("the sky")["messages"]
PAINT = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": PAINT | {"required": ["colour"]}}},
    {"type": "function", "function": {"name": "rest", "parameters": PAINT | {"properties": {}}}},
]


@contextmanager
def serving(key=None, **folders):
    responders = {name: responder(folder) for name, folder in folders.items()}
    worker = load_models(responders)
    with socket.create_server(("127.0.0.1", 0)) as listener, answering_requests(responders, worker, listener, key):
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=worker.run)
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{address}/v1", api_key=key or "none", max_retries=0) as client:
                client.address, client.responders, client.worker = address, responders, worker
                yield client
        finally:
            worker.stop()
            thread.join()


@pytest.fixture
def client(tiny):
    with serving(tiny=tiny()) as client:
        yield client


def ask(client, messages=SKY, **fields):
    return client.chat.completions.create(**{"model": "tiny", "messages": messages, "max_tokens": 8} | fields)


@contextmanager
def held_up(monkeypatch):
    """While this lasts, the engine takes no step."""
    gate, step = threading.Event(), RunningBatch.step
    monkeypatch.setattr(RunningBatch, "step", lambda *arguments: gate.wait() and step(*arguments))
    try:
        yield
    finally:
        gate.set()


def test_a_reply_with_its_usage_and_log_probs_is_plain_transformers(client, tiny):
    network, prompt = plain_model(tiny()), TOKENIZER.apply_chat_template(SKY, add_generation_prompt=True)["input_ids"]
    reply = ask(client, logprobs=True, top_logprobs=3)
    (choice,), tokens = reply.choices, greedy(network, prompt)
    assert (choice.message.content, choice.finish_reason) == (plain_reply(network, "the sky"), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model) == (len(prompt), 8, "tiny")
    found = choice.logprobs.content
    assert [each.logprob for each in found] == pytest.approx(
        plain_log_probs(network, prompt, tokens).tolist(), abs=1e-4
    )
    assert bytes(byte for each in found for byte in each.bytes).decode(errors="replace") == choice.message.content
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in found)


def test_streamed_choices_add_up_to_the_whole_ones(client):
    fields = {"n": 3, "seed": -7, "temperature": 1.0, "max_tokens": 20, "logprobs": True}
    whole = ask(client, **fields)
    *chunks, last = ask(client, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [each.bytes for part in own[1:] for each in part.logprobs.content] == [
            each.bytes for each in choice.logprobs.content
        ]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_their_prompts_as_they_are(client, tiny):
    prompts, network = ["the sky is", "what is 1"], plain_model(tiny())
    expected = [TOKENIZER.decode(greedy(network, TOKENIZER.encode(prompt), 16)) for prompt in prompts]
    for given in (prompts, [TOKENIZER.encode(prompt) for prompt in prompts]):
        assert [choice.text for choice in client.completions.create(model="tiny", prompt=given).choices] == expected
    chunks = client.completions.create(model="tiny", prompt=prompts[0], echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompts[0] + expected[0]
    scored = client.completions.create(model="tiny", prompt=prompts[0], logprobs=2, max_tokens=3).choices[0].logprobs
    assert [max(top.values()) for top in scored.top_logprobs] == scored.token_logprobs


def test_biases_and_penalties_change_what_is_drawn(client):
    (letter,) = TOKENIZER.encode("a")
    assert ask(client, logit_bias={letter: 100}).choices[0].message.content == "a" * 8
    penalised = ask(client, logit_bias={letter: 9}, frequency_penalty=2, max_tokens=12).choices[0].message.content
    assert penalised.startswith("a") and penalised.count("a") < 8


def test_response_format_holds_even_a_random_model(client):
    class Verdict(BaseModel):
        is_blue: bool

    parsed = client.chat.completions.parse(model="tiny", messages=SKY, response_format=Verdict, max_tokens=400)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = {TOKENIZER.encode("}")[0]: 50}
    text = ask(client, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=99).choices[0].message
    assert json.loads(text.content) == {}


def test_a_required_call_names_a_tool_and_fits_its_schema(client):
    choice = {"type": "function", "function": {"name": "paint"}}
    (reply,) = ask(client, tools=TOOLS, tool_choice=choice, max_tokens=150).choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content, call.function.name) == ("tool_calls", None, "paint")
    assert json.loads(call.function.arguments)["colour"] in ("red", "blue")


def test_a_model_that_was_trained_to_call_tools_does(train, tiny):
    def calls(*colours):
        return [{"type": "function", "function": {"name": "paint", "arguments": {"colour": c}}} for c in colours]

    called = [*SKY, {"role": "assistant", "content": "yes", "tool_calls": calls("blue", "red")}]
    results = [{"role": "tool", "content": text, "tool_call_id": "1"} for text in ("1", "2")]
    row = {"messages": [*called, *results, {"role": "assistant", "content": "the sea"}], "tools": TOOLS[:1]}
    run = train([row], model=tiny(max_position_embeddings=1024), method="full", steps=120, lr=1e-2, batch_size=1)
    with serving(tiny=run.path) as client:
        (whole,) = ask(client, tools=TOOLS[:1], max_tokens=200).choices
        with client.chat.completions.stream(model="tiny", messages=SKY, tools=TOOLS[:1]) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            found = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
            assert found == [("paint", {"colour": "blue"}), ("paint", {"colour": "red"})]
            assert (choice.message.content, choice.finish_reason) == ("yes", "tool_calls")
        assert ask(client, [*SKY, whole.message, *results], tools=TOOLS[:1]).choices[0].message.content == "the sea"
        single = ask(client, tools=TOOLS[:1], parallel_tool_calls=False, max_tokens=200).choices[0]
        assert len(single.message.tool_calls) == 1


def test_adapters_share_their_base_and_keep_their_own_ways(train, tiny):
    labelled = train([{"prompt": f"what is {n}", "answer": ("red", "blue")[n % 2]} for n in range(8)], lr=1e-2)
    free = train([{"prompt": "what is", "answer": f"the {n}"} for n in range(8)], lr=2e-2, system="Colour:")
    with serving(labels=labelled.path, free=free.path, base=tiny()) as client:
        assert [model.id for model in client.models.list()] == ["labels", "free", "base"]
        tables = [each.engine.model.transformer.model.layers[0].mlp.up_proj for each in client.responders.values()]
        assert len({layer.weight.data_ptr() for layer in tables}) == 1

        def reply(name, **fields):
            return ask(client, model=name, **fields).choices[0].message.content

        assert reply("labels") in ("red", "blue")
        assert reply("labels", extra_body={"constrain": False}) == plain_reply(
            plain_model(tiny(), labelled.output), "the sky"
        )
        assert reply("free") == plain_reply(plain_model(tiny(), free.output), "the sky", system="Colour:")
        assert reply("base") == plain_reply(plain_model(tiny()), "the sky")


def test_requests_that_wait_together_are_answered_in_one_batch(client, tiny, monkeypatch):
    texts, sizes, forward = [f"what is {n}" for n in range(6)], [], RunningBatch._forward
    monkeypatch.setattr(
        RunningBatch, "_forward", lambda batch, *rest: sizes.append(len(rest[0])) or forward(batch, *rest)
    )
    with ThreadPoolExecutor(6) as pool:
        with held_up(monkeypatch):
            replies = [pool.submit(ask, client, chat(text)["messages"]) for text in texts]
            wait_for(lambda: len(client.worker._admitted) == 6)
        found = [reply.result().choices[0].message.content for reply in replies]
    assert (found, max(sizes)) == ([plain_reply(plain_model(tiny()), text) for text in texts], 6)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_hangs_up(client, monkeypatch, stream):
    def unfinished():
        return httpx.get(f"{client.address}/health").json()["unfinished"]

    monkeypatch.setattr(worker_module, "MOST_JOBS", 2)
    body = json.dumps({"messages": SKY, "n": 2, "stream": stream})
    with held_up(monkeypatch):
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            caller.sendall((head + body).encode())
            wait_for(lambda: unfinished() == 2)
            with pytest.raises(openai.RateLimitError):
                ask(client)
        wait_for(lambda: unfinished() == 0)
    assert ask(client).usage.completion_tokens == 8


def test_a_step_that_fails_costs_only_its_requests(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunningBatch, "_forward", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            ask(client)
        with pytest.raises(openai.APIError, match="division by zero"):
            list(ask(client, stream=True))
    assert ask(client).usage.completion_tokens == 8


def test_bad_requests_get_openais_error_bodies(client):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    impossible = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    for fields, status, param in [
        ({"model": "other"}, 404, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": chat("the sky", "blue")["messages"]}, 400, "messages"),
        ({"messages": chat("7" * 600)["messages"]}, 400, "messages"),
        ({"messages": picture}, 400, "messages"),
        ({"messages": chat("7" * 2_100_000)["messages"]}, 413, None),
        ({"max_tokens": 600}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 1000}, 400, "n"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"response_format": impossible}, 400, "response_format"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
    ]:
        with pytest.raises(openai.APIStatusError) as refused:
            ask(client, **fields)
        assert (refused.value.status_code, refused.value.param) == (status, param), fields.keys()
    for path, status in (("/v1/chat/completions", 400), ("/v1/embeddings", 404)):
        response = httpx.post(client.address + path, content=b"{\xff")
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_without_a_key_only_localhost_is_answered_and_with_one_only_its_holder(client, tiny):
    for headers in ({"Host": "site.example"}, {"Origin": "https://site.example"}):
        assert httpx.get(f"{client.address}/v1/models", headers=headers).status_code == 403
    with serving("sesame", tiny=tiny()) as locked:
        assert ask(locked, extra_headers={"Host": "site.example"}).choices
        with pytest.raises(openai.AuthenticationError):
            ask(locked, extra_headers={"Authorization": "Bearer other"})
        assert httpx.get(f"{locked.address}/health").status_code == 200


def test_the_command_refuses_what_it_cannot_serve_safely(cli, tiny, train, monkeypatch):
    monkeypatch.delenv("LUTHIER_API_KEY", raising=False)
    status, _, err = cli("serve", tiny(), "--host", "0.0.0.0")
    assert (status, "LUTHIER_API_KEY" in err) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in cli("serve", tiny(), "--port", taken.getsockname()[1])[2]
    assert "model name" in cli("serve", tiny(), tiny())[2]


def test_the_command_serves_a_run_under_its_name_until_it_is_stopped(train):
    run, port = train(out="colours"), free_port()
    command = [sys.executable, "-m", "luthier", "serve", f"{run.path}{os.sep}", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "colours" in server.stdout.readline()
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            assert ask(client, model="colours").choices[0].message.content
        finally:
            server.terminate()
    assert server.returncode == 0


def test_an_encoder_answers_with_its_label_and_confidence(encoder_run):
    expected = luthier.load(encoder_run()).predict(["Owl Hen Saw", "Fig Lime"], probabilities=True)
    with serving(tiny=encoder_run().output) as client:
        reply = ask(client, chat("Owl Hen Saw", system="Be brief.")["messages"], logprobs=True, top_logprobs=2)
        (choice,), (token,) = reply.choices, reply.choices[0].logprobs.content
        assert (choice.message.content, choice.finish_reason, reply.usage.prompt_tokens) == ("bird", "stop", 5)
        assert choice.confidence == pytest.approx(expected[0]["confidence"], abs=1e-3)
        for top in (token, *token.top_logprobs):
            assert math.exp(top.logprob) == pytest.approx(expected[0][f"p_{top.token}"], abs=1e-3)
        chunks = ask(client, chat("Fig Lime")["messages"], stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected[1]["prediction"]
        both = client.completions.create(model="tiny", prompt=["Owl Hen Saw", "Fig Lime"])
        assert [each.text for each in both.choices] == [each["prediction"] for each in expected]
        for fields in (
            {"tools": TOOLS},
            {"response_format": {"type": "json_object"}},
            {"messages": chat(" ")["messages"]},
        ):
            with pytest.raises(openai.BadRequestError):
                ask(client, **fields)
