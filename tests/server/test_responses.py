"""`/v1/responses`, through OpenAI's own client and beside the chat route."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from server.test_server import TOOLS, ask, serving

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]


@pytest.fixture
def client(tiny):
    with serving(tiny=tiny()) as client:
        yield client


def respond(client, **fields):
    return client.responses.create(**{"model": "tiny", "input": "the sky", "max_output_tokens": 8} | fields)


def test_a_response_is_the_chat_s_reply(client):
    messages = [{"role": "system", "content": "Be brief.\n\nBe kind."}, {"role": "user", "content": "the sky"}]
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "the sky"}]},
    ]
    reply, response = ask(client, messages), respond(client, instructions="Be brief.", input=items)
    Response.model_validate(response.to_dict())
    assert response.output_text == reply.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (reply.usage.prompt_tokens, 8)


@pytest.mark.parametrize("fields", [{}, {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "paint"}}])
def test_events_have_openai_s_form_and_add_up_to_the_whole(client, fields):
    fields = fields | {"max_output_tokens": 120}
    (whole,), events = respond(client, **fields).output, list(respond(client, stream=True, **fields))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    streamed = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert streamed == (whole.arguments if fields.get("tools") else whole.content[0].text)
    assert (events[0].type, events[0].response.output) == ("response.created", [])
    assert events[-1].response.output == [events[-2].item]


def test_a_call_and_its_output_come_back_as_a_chat_s_would(client):
    choice = {"type": "function", "name": "paint"}
    (call,) = respond(client, tools=FLAT_TOOLS, tool_choice=choice, max_output_tokens=120).output
    assert (call.name, json.loads(call.arguments)["colour"] in ("red", "blue")) == ("paint", True)
    question, function = {"role": "user", "content": "the sky"}, {"name": call.name, "arguments": call.arguments}
    items = [question, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "done"}]
    messages = [
        question,
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "done"},
    ]
    response, reply = respond(client, input=items, tools=FLAT_TOOLS), ask(client, messages, tools=TOOLS)
    assert response.usage.input_tokens == reply.usage.prompt_tokens
    assert response.output_text == reply.choices[0].message.content


def test_the_client_s_stream_helper_parses_json(client):
    class Answer(BaseModel):
        is_blue: bool

    with client.responses.stream(model="tiny", input="the sky", text_format=Answer) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Answer)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "reads only text"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "in full"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"temperature": 3}, "temperature"),
    ],
)
def test_what_it_cannot_do_is_refused(client, fields, said):
    with pytest.raises(openai.BadRequestError, match=said):
        respond(client, **fields)
