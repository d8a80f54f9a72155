"""Requests as real clients send them, and those that could stall the server."""

import json
import socket
import threading
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from generation.test_forms import tokenized  # noqa: F401 (a fixture)
from helpers import INPUTS, wait_for
from server.test_server import SKY, ask, client  # noqa: F401 (a fixture)

REQUESTS = [
    json.loads(line) | {"model": "tiny"} for line in (INPUTS / "server-requests.jsonl").read_text().splitlines()
]


def as_format(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}}


def properties(count, **more):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}, **more}


@pytest.fixture
def roomy(tiny):
    from server.test_server import serving

    with serving(tiny=tiny(max_position_embeddings=2048)) as served:
        yield served


def post(served, body):
    return httpx.post(f"{served.address}/v1/chat/completions", json=body, trust_env=False, timeout=60)


def test_a_tool_without_parameters_is_called_without(roomy):
    for parameters in ({}, {"parameters": {"type": "object", "properties": {}}}):
        tool = {"type": "function", "function": {"name": "now", **parameters}}
        body = REQUESTS[0] | {"tools": [tool], "max_tokens": 200, "n": 4, "seed": 0}
        for choice in post(roomy, body).json()["choices"]:
            assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {}


@pytest.mark.parametrize("body", REQUESTS[1:])
def test_loose_schemas_and_null_arguments_are_accepted(roomy, body):
    assert post(roomy, body).status_code == 200


def test_a_strict_schema_that_cannot_be_followed_is_still_refused(client):  # noqa: F811
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    assert ask(client, **as_format(schema)).choices[0].message.content.lstrip().startswith("[")
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(client, **as_format(schema, strict=True))


HARD = [*map(json.loads, (INPUTS / "hard-schemas.jsonl").read_text().splitlines()), properties(500), properties(20_000)]


@pytest.mark.parametrize("schema", HARD, ids=range(len(HARD)))
def test_a_hard_schema_gets_an_answer_or_a_400(client, schema):  # noqa: F811
    reply = post(client, {"messages": SKY, "max_tokens": 60, **as_format(schema)})
    assert reply.status_code == 200 or (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")
    assert ask(client).choices[0].finish_reason == "length"


def test_fields_that_change_nothing_are_accepted(client):  # noqa: F811
    plain = ask(client).choices[0].message.content
    fields = {"prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "a"}}
    assert (
        ask(client, extra_body=fields | {"reasoning_effort": "none", "top_k": -1}).choices[0].message.content == plain
    )
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        ask(client, reasoning_effort="high")


@pytest.mark.parametrize(("narrowing", "most"), [({"top_k": 1}, 1), ({"top_k": 3}, 3), ({"min_p": 1.0}, 1)])
def test_top_k_and_min_p_leave_only_the_likeliest(client, narrowing, most):  # noqa: F811
    reply = ask(
        client, temperature=2, n=16, seed=0, max_tokens=2, logprobs=True, top_logprobs=most, extra_body=narrowing
    )
    drawn = [each for choice in reply.choices for each in choice.logprobs.content]
    assert all(each.bytes in [top.bytes for top in each.top_logprobs] for each in drawn)
    assert len({bytes(choice.logprobs.content[0].bytes) for choice in reply.choices}) == most


def test_a_huge_prompt_is_refused_by_its_length(client, tokenized):  # noqa: F811
    text = "the sky " * 230_000
    with pytest.raises(openai.BadRequestError) as in_chat:
        ask(client, [{"role": "user", "content": text}])
    with pytest.raises(openai.BadRequestError) as in_completion:
        client.completions.create(model="tiny", prompt=text)
    assert in_chat.value.code == in_completion.value.code == "context_length_exceeded"
    assert sum(tokenized) < 100_000


def test_grammars_are_compiled_once_counted_and_not_for_clients_that_left(client, monkeypatch):  # noqa: F811
    import llguidance

    compiled, gate, compile_grammar = [], threading.Event(), llguidance.LLMatcher

    def held_up(tokenizer, grammar, **options):
        compiled.append(grammar)
        gate.wait()
        return compile_grammar(tokenizer, grammar, **options)

    def health():
        return httpx.get(f"{client.address}/health", trust_env=False).json()["unfinished"]

    monkeypatch.setattr(llguidance, "LLMatcher", held_up)
    address, connections = urlsplit(client.address), []
    for number in range(40):
        body = json.dumps({"messages": SKY, "n": 128, **as_format(properties(1000, title=str(number)))}).encode()
        connections.append(socket.create_connection((address.hostname, address.port)))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connections[-1].sendall(head.encode() + body)
        wait_for(lambda: health() == 128 * min(2, len(connections)))
    assert [each.recv(12)[-3:] for each in connections[2:]] == [b"429"] * 38
    for connection in connections:
        connection.close()
    health()
    gate.set()
    wait_for(lambda: health() == 0)
    assert len(compiled) == 1
    assert len(ask(client, n=16, max_tokens=2, **as_format(properties(2))).choices) == 16
    assert len(compiled) == 2
