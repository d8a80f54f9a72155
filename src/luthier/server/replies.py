"""From jobs to OpenAI's response bodies, whole or in chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from luthier.generation.constraints import Call
from luthier.generation.jobs import Job, SampledToken
from luthier.generation.target import Responder
from luthier.server.orders import Order, unfit_schema
from luthier.server.requests import ApiError, ChatRequest, CompletionRequest

Body = dict[str, Any]
LOWEST_LOG_PROB = -9999.0
"""OpenAI's stand-in, since JSON has no infinity."""


class ReplyWriter:
    """Remembers how much of each choice it has given out. A whole reply is all of it at once."""

    def __init__(self, request: ChatRequest | CompletionRequest, order: Order, responder: Responder, name: str) -> None:
        self.request, self.order, self.responder = request, order, responder
        self.is_chat = isinstance(request, ChatRequest)
        kind = ("chat.completion.chunk" if request.stream else "chat.completion") if self.is_chat else "text_completion"
        identity = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.head = {"id": identity, "object": kind, "created": int(time.time()), "model": name}
        self.unfinished = dict(enumerate(order.jobs))
        self._characters, self._tokens, self._offsets = ([0] * len(order.jobs) for _ in range(3))

    def _token(self, token: int, log_prob: float) -> Body:
        spelt = self.responder.grammars.bytes_of(token)
        log_prob = max(log_prob, LOWEST_LOG_PROB)
        return {"token": spelt.decode(errors="replace"), "logprob": log_prob, "bytes": list(spelt)}

    def _log_probs(self, index: int, drawn: Sequence[SampledToken]) -> Body | None:
        if self.request.logprobs is None or self.request.logprobs is False:
            return None
        tokens = [
            self._token(each.token, each.log_prob)
            | {"top_logprobs": [self._token(*pair) for pair in each.alternatives]}
            for each in drawn
        ]
        if self.is_chat:
            return {"content": tokens, "refusal": None}
        texts = [each["token"] for each in tokens]
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets[index])
        log_probs = [each["logprob"] for each in tokens]
        tops = [{top["token"]: top["logprob"] for top in (*each["top_logprobs"], each)} for each in tokens]
        return {"tokens": texts, "token_logprobs": log_probs, "top_logprobs": tops, "text_offset": offsets}

    def _message(self, text: str, calls: Sequence[Call]) -> Body:
        listed: list[Body] = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": each._asdict()} for each in calls
        ]
        if self.request.stream:
            listed = [{"index": index, **each} for index, each in enumerate(listed)]
        return {"content": text or None, "tool_calls": listed} if calls else {"content": text}

    def _news(self, index: int, job: Job) -> Body | None:
        """The part of a choice that has not been given out, if there is one."""
        finish = job.finish  # First, since the engine's thread may go on with the job meanwhile.
        if finish == "failed" and job.breaks_constraint:
            raise unfit_schema(job.problem, of_tools=self.order.calls is not None)
        if finish == "failed":
            raise ApiError(500, f"There is no answer: {job.problem}.")
        text, calls, form = self.order.beginnings[index] + job.text, list[Call](), self.order.calls
        if form:
            text, calls = form.read(text) if finish else (form.text_before_calls(text), [])
        new_text = text[self._characters[index] :]
        if not (new_text or finish):
            return None
        drawn = [each for each in job.drawn[self._tokens[index] :] if each.token not in job.sampling.stop_tokens]
        self._characters[index] += len(new_text)
        self._tokens[index] += len(drawn)
        if finish:
            del self.unfinished[index]
        reason = "tool_calls" if calls and finish == "stop" else finish
        choice = {"index": index, "logprobs": self._log_probs(index, drawn), "finish_reason": reason}
        if not self.is_chat:
            return choice | {"text": new_text}
        if self.request.stream:
            return choice | {"delta": self._message(new_text, calls)}
        return choice | {"message": {"role": "assistant", "refusal": None, **self._message(new_text, calls)}}

    @property
    def _usage(self) -> Body:
        read, written = self.order.prompt_tokens, sum(len(job.drawn) for job in self.order.jobs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def whole(self) -> Body:
        choices = [self._news(index, job) for index, job in enumerate(self.order.jobs)]
        return self.head | {"choices": choices, "usage": self._usage}

    def first_chunks(self) -> Iterator[Body]:
        if self.is_chat:
            for index in self.unfinished:
                choice = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
                yield self.head | {"choices": [choice]}

    def new_chunks(self) -> Iterator[Body]:
        for index, job in list(self.unfinished.items()):
            if choice := self._news(index, job):
                yield self.head | {"choices": [choice]}
        if not self.unfinished and self.request.stream_options.include_usage:
            yield self.head | {"choices": [], "usage": self._usage}
