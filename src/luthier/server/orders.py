"""From a request to the jobs that answer it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from luthier.errors import InputError
from luthier.generation.constraints import CallFormat, CallRules, ConstraintError, ValidCalls, json_grammar
from luthier.generation.jobs import Job, SampledJob, Sampling
from luthier.generation.prompting import PromptTooLong, decoder_after
from luthier.generation.target import Responder, prompt_for, turns_of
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


def _chat_prompt(request: ChatRequest, responder: Responder) -> list[int]:
    tools = [{"type": "function", **tool.model_dump(exclude_unset=True)} for tool in request.tools]
    try:
        turns, system = turns_of(request.messages, "messages"), None
        if responder.prompting.style != "chat":
            if turns[0].role == "system" and responder.prompting.template:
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


def chat_order(request: ChatRequest, responder: Responder) -> Order:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs: needs logprobs to be true.", "top_logprobs")
    _require_tokens(request.logit_bias, responder, "logit_bias")
    calls, beginning = None, ""
    if request.tool_choice != "none" and (request.tools or request.tool_choice != "auto"):
        make, calls, beginning = _calling(request, responder)
    else:
        make = _answering(request, responder)
    prompt = _chat_prompt(request, responder) + responder.vocabulary.encode(beginning)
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
