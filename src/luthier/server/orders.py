"""From a request to jobs, and from those to OpenAI's response bodies, whole or in chunks."""

import json
import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from luthier.errors import InputError
from luthier.generation.constraints import Call, CallFormat, CallRules, ConstraintError, ValidCalls, json_grammar
from luthier.generation.encoder_engine import EncoderEngine, EncoderJob
from luthier.generation.jobs import Job, SampledJob, SampledToken, Sampling
from luthier.generation.prompting import PromptTooLong, decoder_after
from luthier.generation.target import Responder, ShownPictures, prompt_for, turns_of
from luthier.server.requests import (
    MOST_CHOICES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    Function,
    JsonSchema,
    Request,
    Tool,
)

CHAT_TOKENS, COMPLETION_TOKENS = 1024, 16
MakeJob = Callable[[list[int], Sampling], Job]


class Order(NamedTuple):
    jobs: list[Job]
    """One for each choice, in order."""
    prompt_tokens: int
    beginnings: list[str]
    """What stands before each job's text: an echoed prompt, or the opening of a call that was required."""
    calls: CallFormat | None = None


def _samplings(request: Request, room: int, asked: int | None, default: int) -> list[Sampling]:
    """One for each of the `n` choices. Answers are greedy, unless the request shows that it wants samples."""
    if room < (asked or 1):
        left = f"The prompt leaves room for {max(room, 0):,} tokens in the model's context"
        message = f"{left}, and {asked or 1:,} are asked for. Shorten it, or lower max_tokens."
        raise ApiError(400, message, "max_tokens", "context_length_exceeded")
    temperature = float(request.n > 1 or request.top_p < 1) if request.temperature is None else request.temperature
    sampling = Sampling(
        asked or min(default, room),
        temperature,
        request.top_p,
        stop_strings=request.stop,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        top_k=max(0, request.top_k),
        min_p=request.min_p,
    )
    seeds = [None if request.seed is None else [request.seed % 2**64, index] for index in range(request.n)]
    return [replace(sampling, seed=seed) for seed in seeds]


def _require_tokens(tokens: Iterable[int], responder: Responder, param: str) -> None:
    if unknown := [token for token in tokens if not 0 <= token < responder.vocabulary.size]:
        raise ApiError(400, f"{param}: the model has no token {unknown[0]}.", param)


def _chat_prompt(request: ChatRequest, responder: Responder, pictures: ShownPictures) -> list[int]:
    tools = [{"type": "function", **tool.model_dump(exclude_unset=True)} for tool in request.tools]
    try:
        turns, system = turns_of(request.messages, "messages", pictures), None
        if responder.prompting.style != "chat":
            if turns[0].role == "system" and responder.prompting.answers_prompts:
                system = turns.pop(0).content
            if len(turns) > 1:
                raise InputError("messages", "this model was not trained on conversations.", "Send one user message.")
        return prompt_for(responder.target, turns, system, tools if request.tool_choice != "none" else [])
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), "messages", code) from None


def unfit_schema(problem: object, *, of_tools: bool) -> ApiError:
    param = "tools" if of_tools else "response_format"
    return ApiError(400, f"{param}: answers cannot be held to this schema ({problem}). Make it simpler.", param)


def _arguments_schema(function: Function, *, is_required: bool) -> dict[str, Any]:
    given = function.parameters
    if not given.get("properties") and given.keys() <= {"type", "properties", "required", "title", "description"}:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    # A schema also fixes the order of the arguments, which a model that calls of its own accord may not know.
    if not (function.strict or is_required):
        return {"type": "object"}
    # JSON Schema allows other arguments unless it is told not to, but no function takes them.
    return {"type": "object"} | ({"additionalProperties": False} if given.get("properties") else {}) | given


def _call_rules(request: ChatRequest) -> CallRules:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise ApiError(400, "tool_choice: asks for a call of a tool that is not in tools.", "tool_choice")
    is_required = choice != "auto"
    schemas = {each.name: _arguments_schema(each, is_required=is_required) for each in functions}
    loose = frozenset(each.name for each in functions if not each.strict)
    return CallRules(schemas, is_required, request.parallel_tool_calls and not isinstance(choice, Tool), loose)


def _calling(request: ChatRequest, responder: Responder) -> tuple[MakeJob, CallFormat, str]:
    form, rules = responder.call_format, _call_rules(request)
    if form is None:
        raise ApiError(400, "tools: this model's template has no calls in JSON that could be read back.", "tools")
    if request.response_format and request.response_format.type != "text":
        message = "response_format: cannot be combined with tools, unless tool_choice is none."
        raise ApiError(400, message, "response_format")

    def make(prompt: list[int], sampling: Sampling) -> Job:
        is_held = request.constrain or rules.is_begun or not rules.allows_several
        return responder.free_job(prompt, sampling, ValidCalls(form, rules, responder.grammars) if is_held else None)

    return make, form, form.frame.before_name if rules.is_begun else ""


def _answering(request: ChatRequest, responder: Responder) -> MakeJob:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        return responder.job if request.constrain else responder.free_job
    schema = wanted.json_schema or JsonSchema.model_validate({})
    grammar = json_grammar(schema.rules, loosely=not schema.strict)
    return lambda prompt, sampling: responder.free_job(prompt, sampling, responder.grammars.constraint(grammar))


def _encoder_order(request: Request, responder: Responder, prompts: Sequence[list[int]]) -> Order:
    """An encoder has one answer to a text, so the settings of sampling change nothing."""
    jobs = [responder.job(prompt, Sampling()) for prompt in prompts for _ in range(request.n)]
    engine, texts = responder.engine, [responder.vocabulary.decode(prompt) for prompt in prompts]
    assert isinstance(engine, EncoderEngine)
    return Order(jobs, sum(len(window) for each in engine.model.windows_of(texts) for window in each), [""] * len(jobs))


def chat_order(request: ChatRequest, responder: Responder) -> Order:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs: needs logprobs to be true.", "top_logprobs")
    pictures = ShownPictures(responder.target)
    if responder.target.model_spec.is_encoder:
        if request.tools or (request.response_format and request.response_format.type != "text"):
            param = "tools" if request.tools else "response_format"
            raise ApiError(400, f"{param}: this model is an encoder, which writes no text.", param)
        return _encoder_order(request, responder, [_chat_prompt(request, responder, pictures)])
    _require_tokens(request.logit_bias, responder, "logit_bias")
    calls, beginning = None, ""
    if request.tool_choice != "none" and (request.tools or request.tool_choice != "auto"):
        make, calls, beginning = _calling(request, responder)
    else:
        make = _answering(request, responder)
    prompt = _chat_prompt(request, responder, pictures) + responder.vocabulary.encode(beginning)
    asked = request.max_completion_tokens or request.max_tokens
    samplings = _samplings(request, responder.target.context - len(prompt), asked, CHAT_TOKENS)
    try:
        jobs = [make(prompt, replace(each, alternatives=request.top_logprobs)) for each in samplings]
    except ConstraintError as error:
        raise unfit_schema(error, of_tools=calls is not None) from None
    return Order(jobs, len(prompt), [beginning] * len(jobs), calls)


def completion_order(request: CompletionRequest, responder: Responder) -> Order:
    """The prompt is taken as it is, with no template."""
    given: Any = request.prompt
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    vocabulary, context = responder.vocabulary, responder.target.context
    if len(prompts) * request.n > MOST_CHOICES:
        raise ApiError(400, f"prompt: a request may ask for {MOST_CHOICES} choices in all.", "prompt")
    if request.echo and request.logprobs is not None:
        raise ApiError(400, "echo: this server gives no logprobs for a prompt.", "echo", "unsupported_parameter")
    if responder.target.model_spec.is_encoder:
        if not all(isinstance(each, str) and each.strip() for each in prompts):
            raise ApiError(400, "prompt: this model is an encoder, and takes texts that are not empty.", "prompt")
        return _encoder_order(request, responder, [responder.prompting.encode(x.strip(), vocabulary) for x in prompts])
    _require_tokens(request.logit_bias, responder, "logit_bias")
    jobs, beginnings, prompt_tokens = list[Job](), [], 0
    for prompt in prompts:
        if not prompt:
            raise ApiError(400, "prompt: is empty.", "prompt")
        if isinstance(prompt, str) and vocabulary.is_surely_longer(prompt, context):
            cause = f"has {len(prompt):,} characters, far more than the model's context of {context:,} tokens."
            raise ApiError(400, f"prompt: {cause}", "prompt", "context_length_exceeded")
        tokens = vocabulary.with_start(vocabulary.encode(prompt)).tolist() if isinstance(prompt, str) else prompt
        _require_tokens(tokens, responder, "prompt")
        prompt_tokens += len(tokens)
        echoed = (prompt if isinstance(prompt, str) else vocabulary.decode(prompt)) if request.echo else ""
        for each in _samplings(request, context - len(tokens), request.max_tokens, COMPLETION_TOKENS):
            sampling = replace(each, alternatives=request.logprobs or 0, stop_tokens=responder.prompting.stop_tokens)
            jobs.append(SampledJob(tokens, sampling, decoder_after(tokens, vocabulary)))
            beginnings.append(echoed)
    return Order(jobs, prompt_tokens, beginnings)


Body = dict[str, Any]
LOWEST_LOG_PROB = -9999.0
"""OpenAI's stand-in, since JSON has no infinity."""


class ReplyWriter:
    """Remembers how much of each choice it has given out. A whole reply is all of it at once."""

    last_event = "data: [DONE]\n\n"

    def __init__(self, request: ChatRequest | CompletionRequest, order: Order, responder: Responder, name: str) -> None:
        self.request, self.order, self.responder = request, order, responder
        self.is_chat = isinstance(request, ChatRequest)
        kind = ("chat.completion.chunk" if request.stream else "chat.completion") if self.is_chat else "text_completion"
        identity = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self.head = {"id": identity, "object": kind, "created": int(time.time()), "model": name}
        self.unfinished = dict(enumerate(order.jobs))
        self._characters, self._tokens, self._offsets = ([0] * len(order.jobs) for _ in range(3))

    def as_event(self, chunk: Body) -> str:
        return f"data: {json.dumps(chunk)}\n\n"

    def _token(self, token: int | str, log_prob: float) -> Body:
        spelt = token.encode() if isinstance(token, str) else self.responder.grammars.bytes_of(token)
        log_prob = max(log_prob, LOWEST_LOG_PROB)
        return {"token": spelt.decode(errors="replace"), "logprob": log_prob, "bytes": list(spelt)}

    def _whole_answer(self, job: EncoderJob) -> Body:
        """An encoder's answer as one token, with its confidence. The alternatives are the likeliest labels or tags."""
        assert self.responder.task is not None
        count = self.request.top_logprobs if isinstance(self.request, ChatRequest) else self.request.logprobs
        likeliest = sorted(zip(job.probabilities, self.responder.task.names, strict=True), reverse=True)[: count or 0]
        own, *others = (
            self._token(name, math.log(share) if share else -math.inf)
            for share, name in [(job.decision.probability, job.text), *likeliest]
        )
        return own | {"top_logprobs": others}

    def _log_probs(self, index: int, drawn: Sequence[SampledToken]) -> Body | None:
        if self.request.logprobs is None or self.request.logprobs is False:
            return None
        tokens = [
            self._token(each.token, each.log_prob)
            | {"top_logprobs": [self._token(*pair) for pair in each.alternatives]}
            for each in drawn
        ]
        if isinstance(job := self.order.jobs[index], EncoderJob):
            tokens = [self._whole_answer(job)]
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
        if isinstance(job, EncoderJob) and not finish:
            return None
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
        choice: Body = {"index": index, "logprobs": self._log_probs(index, drawn), "finish_reason": reason}
        if isinstance(job, EncoderJob):
            choice["confidence"] = job.decision.probability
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
