"""OpenAI's Responses API without stored state: a request becomes a chat, and its reply is told as items and events."""

import json
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field, ValidationError

from luthier.data.shapes.pictures import is_part
from luthier.generation.target import Responder
from luthier.server.orders import Body, Order, ReplyWriter
from luthier.server.requests import ApiError, ChatRequest, Fields, Function, JsonSchema, parse, refusal_of


class FunctionTool(Function):
    type: Literal["function"]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Fields):
    format: TextFormat = TextFormat.model_validate({})
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    effort: Literal["none"] = "none"


def _text_in(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ApiError(400, f"{place}: should be text. This server takes no files or audio.", place)
    return "".join(part["text"] for part in parts)


def _messages(items: Iterable[Body], instructions: str) -> list[Body]:
    messages: list[Body] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate(items):
        place, kind = f"input.{number}", item.get("type", "message")
        last_role = messages[-1]["role"] if messages else None
        if kind == "message":
            role = "system" if item.get("role") == "developer" else item.get("role")
            if role == "user" and isinstance(content := item.get("content"), list) and any(map(is_part, content)):
                messages.append({"role": role, "content": content})
                continue
            text = _text_in(item.get("content"), f"{place}.content")
            if role == last_role == "system":  # A template has room for one.
                text = f"{messages.pop()['content']}\n\n{text}"
            messages.append({"role": role, "content": text})
        elif kind == "function_call":
            if last_role != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            text = _text_in(item.get("output"), f"{place}.output")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
        elif kind != "reasoning":  # That is another model's, from earlier in the conversation.
            fix = "Send messages, function calls and their outputs in full."
            raise ApiError(400, f"{place}: this server takes no {kind!r:.40}. {fix}", place, "unsupported_parameter")
    return messages


def _as_chat_tool(tool: FunctionTool) -> Body:
    return {"type": "function", "function": tool.model_dump(exclude_unset=True, exclude={"type"})}


class ResponsesRequest(Fields):
    model: str | None = None
    input: str | list[Body] = Field(min_length=1)
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float = 1.0
    stream: bool = False
    text: Text = Text()
    tools: list[FunctionTool] = Field([])
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    constrain: bool = True

    previous_response_id: str | None = None
    conversation: Any = None
    """These two are refused with their own message."""

    # These are for OpenAI's bookkeeping, or ask for what is done anyway.
    metadata: dict[str, str] = Field({})
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    service_tier: str | None = None
    stream_options: dict[Literal["include_obfuscation"], bool] = Field({})
    include: list[Literal["reasoning.encrypted_content"]] = Field([])
    reasoning: Reasoning = Reasoning()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    store: bool = False

    def as_chat(self) -> ChatRequest:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                message = f"{name}: this server stores no responses. Send the whole conversation in input."
                raise ApiError(400, message, name, "unsupported_parameter")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        wanted, choice = self.text.format, self.tool_choice
        schema = wanted.model_dump(by_alias=True, exclude={"type"}) if wanted.type == "json_schema" else None
        fields = self.model_dump(
            include={"model", "temperature", "top_p", "stream", "parallel_tool_calls", "constrain"}
        )
        fields |= {
            "messages": _messages(items, self.instructions),
            "max_tokens": self.max_output_tokens,
            "tools": list(map(_as_chat_tool, self.tools)),
            "tool_choice": choice if isinstance(choice, str) else _as_chat_tool(choice),
            "response_format": None if wanted.type == "text" else {"type": wanted.type, "json_schema": schema},
        }
        try:
            return ChatRequest.model_validate(fields)
        except ValidationError as invalid:
            raise refusal_of(invalid, ChatRequest) from None


def parse_as_chat(body: bytes) -> ChatRequest:
    return parse(ResponsesRequest, body).as_chat()


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"


def _text_part(text: str) -> Body:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponseWriter(ReplyWriter):
    """Tells the one choice of a chat as a response."""

    request: ChatRequest
    last_event = ""

    def __init__(self, request: ChatRequest, order: Order, responder: Responder, name: str) -> None:
        super().__init__(request, order, responder, name)
        choice = request.tool_choice
        self._events, self._text = 0, ""
        self._message_item = {"id": _new_id("msg"), "type": "message", "role": "assistant"}
        self.response: Body = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": self.head["created"],
            "model": name,
            "status": "in_progress",
            "output": [],
            "tools": [{"type": "function", **tool.function.model_dump()} for tool in request.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.function.name},
            "parallel_tool_calls": request.parallel_tool_calls,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def as_event(self, chunk: Body) -> str:
        if "error" in chunk:  # Some clients read its fields here, and others below that key.
            chunk = chunk["error"] | chunk | {"type": "error"}
        self._events += 1
        return f"event: {chunk['type']}\ndata: {json.dumps(chunk | {'sequence_number': self._events - 1})}\n\n"

    def _event(self, kind: str, **fields: Any) -> Body:
        """It is about the item that is being written."""
        return {"type": f"response.{kind}", "output_index": len(self.response["output"]), **fields}

    def _text_event(self, kind: str, **fields: Any) -> Body:
        return self._event(kind, item_id=self._message_item["id"], content_index=0, **fields)

    def _item_done(self, item: Body) -> Body:
        event = self._event("output_item.done", item=item)
        self.response["output"].append(item)
        return event

    def _more_text(self, text: str) -> Iterator[Body]:
        if not self._text:
            yield self._event("output_item.added", item=self._message_item | {"status": "in_progress", "content": []})
            yield self._text_event("content_part.added", part=_text_part(""))
        self._text += text
        yield self._text_event("output_text.delta", delta=text, logprobs=[])

    def _whole_text(self, status: str) -> Iterator[Body]:
        yield self._text_event("output_text.done", text=self._text, logprobs=[])
        yield self._text_event("content_part.done", part=_text_part(self._text))
        yield self._item_done(self._message_item | {"status": status, "content": [_text_part(self._text)]})

    def _call(self, call: Body) -> Iterator[Body]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "name": name}
        yield self._event("output_item.added", item=item | {"status": "in_progress", "arguments": ""})
        yield self._event("function_call_arguments.delta", item_id=item["id"], delta=arguments)
        yield self._event("function_call_arguments.done", item_id=item["id"], name=name, arguments=arguments)
        yield self._item_done(item | {"status": "completed", "arguments": arguments})

    def _ending(self, status: str) -> Body:
        read, written = self.order.prompt_tokens, len(self.order.jobs[0].drawn)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        details = {
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        why = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response |= {"status": status, "incomplete_details": why, "usage": usage | details}
        return {"type": f"response.{status}", "response": self.response}

    def first_chunks(self) -> Iterator[Body]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self.response}

    def new_chunks(self) -> Iterator[Body]:
        if not (choice := self._news(0, self.order.jobs[0])):
            return
        said, finish = choice.get("delta") or choice["message"], choice["finish_reason"]
        calls, status = said.get("tool_calls", []), "incomplete" if finish == "length" else "completed"
        is_empty = finish and not (calls or self._text)
        if said["content"] or is_empty:
            yield from self._more_text(said["content"] or "")
        if finish:
            yield from self._whole_text(status) if self._text or is_empty else ()
            for call in calls:
                yield from self._call(call)
            yield self._ending(status)

    def whole(self) -> Body:
        *_, ending = self.new_chunks()
        return dict(ending["response"])
