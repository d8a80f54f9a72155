"""The fields of OpenAI's requests. One that is not listed is refused, since ignoring it could change the answer."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from starlette.responses import Response

from luthier.errors import did_you_mean

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return json_response(self.body, self.status, headers.get(self.status))


MOST_CHOICES = 128
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class Request(Fields):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1, le=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    stop: list[StopString] = Field([], max_length=16)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @property
    def has_grammar(self) -> bool:
        return False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    rules: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema_if_it_needs_one(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class Function(Fields):
    name: str = Field(pattern=r'^[^\s"<>\\]{1,128}$')
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ChatRequest(Request):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat | None = None
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    constrain: bool = True
    """Luthier's own: whether to hold the answer to the trained labels or JSON, and calls to the tools."""

    # These are for OpenAI's bookkeeping, or ask for what is done anyway.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    prediction: dict[str, Any] | None = None
    reasoning_effort: Literal["none"] = "none"
    verbosity: Literal["medium"] = "medium"
    store: bool = False
    modalities: list[Literal["text"]] = []

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools or self.response_format)


class CompletionRequest(Request):
    prompt: str | list[str] | list[int] | list[list[int]] = Field(min_length=1)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1


AnyRequest = TypeVar("AnyRequest", bound=Fields)


def parse(kind: type[AnyRequest], body: bytes) -> AnyRequest:
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        raise refusal_of(invalid, kind) from None


def refusal_of(invalid: ValidationError, kind: type[Fields]) -> ApiError:
    error = invalid.errors()[0]
    place = error["loc"][:1] if error["loc"][:1] in (("prompt",), ("input",), ("tool_choice",)) else error["loc"]
    param = ".".join(map(str, place))[:200]  # The rest of a union's place names pydantic's types.
    if error["type"] == "extra_forbidden":
        message = f"{param}: this server does not support it.{did_you_mean(param, kind.model_fields)}"
        return ApiError(400, message, param, "unsupported_parameter")
    return ApiError(400, f"{param or 'The body'}: {error['msg'].removeprefix('Value error, ')}.", param or None)
