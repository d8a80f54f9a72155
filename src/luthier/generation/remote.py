"""A model behind an OpenAI-compatible address. The official client retries, and waits as `Retry-After` says."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from luthier.errors import InputError, first_line
from luthier.recipe.addresses import RemoteModel

ABOUT_ONE_REQUEST = (400, 413, 422)
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
"""Some servers know only the first, and OpenAI's newer models only the second."""
TOO_LARGE = re.compile("context|too (large|long)|exceed|at most|less than", re.IGNORECASE)
SPENT_THINKING = "its reasoning used up the token limit"
AT_ONCE, RETRIES, SECONDS = 8, 6, 300


class Written(NamedTuple):
    text: str
    ended: bool
    problem: str = ""
    """Why this one prompt got no answer."""


def _refused_field(error: Any, fields: Iterable[str]) -> str | None:
    """The field that a server's refusal is about, unless it only finds the request too large."""
    said = str(error)
    if error.status_code not in (400, 422) or (TOO_LARGE.search(said) and "support" not in said):
        return None
    named = [field for field in fields if field in said]
    return error.param if error.param in named else min(named, key=said.index, default=None)


def _written(choice: Mapping[str, Any], limit: int | None) -> Written:
    message, finish = choice["message"], choice.get("finish_reason")
    content = message.get("content") or ""
    if not isinstance(content, str):
        raise TypeError("its content is no text")
    is_still_thinking = content.lstrip().startswith("<think>") and "</think>" not in content
    text = "" if is_still_thinking else content.rpartition("</think>")[2].strip()
    if message.get("tool_calls"):
        return Written("", False, "it is a tool call, and only a server's text is taken")
    if finish == "content_filter":
        return Written("", False, "the server's content filter withheld it")
    if message.get("refusal"):
        return Written("", False, f"the model refused: {message['refusal']!r:.100}")
    if not text and finish == "length":
        return Written("", False, f"{SPENT_THINKING}{f' of {limit:,}' if limit else ''} before it began to answer")
    return Written(text, finish != "length", "" if text else "its answer is empty")


class Server:
    def __init__(self, model: RemoteModel, key_name: str, place: str) -> None:
        self.model, self.key_name, self.place = model, key_name, place
        # OpenAI's key is often in the environment, and must go to nobody else.
        self._is_openai = urlsplit(model.address)[:2] == ("https", "api.openai.com")
        self._key = os.environ.get(key_name) or (os.environ.get("OPENAI_API_KEY") if self._is_openai else None)
        self._refused: set[str] = set()

    @cached_property
    def _client(self) -> Any:
        import openai

        client = openai.OpenAI(
            base_url=self.model.address,
            api_key=self._key or "none",
            max_retries=RETRIES,
            timeout=SECONDS,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # A redirect would take the rows elsewhere.
        )
        if not self._is_openai:
            client.organization = client.project = None
        return client

    def _without_key(self, error: Exception) -> str:
        return first_line(Exception(str(error).replace(self._key, "…"))) if self._key else first_line(error)

    def _post(self, request: Mapping[str, Any], limit: int | None) -> Any:
        """The reply's first choice. A field that the server does not take is dropped or renamed, from then on."""
        import openai

        refused = set(self._refused)
        while True:
            fields: dict[str, Any] = {} if "temperature" in refused else {"temperature": 0}
            if limit and (name := next((each for each in LIMIT_NAMES if each not in refused), None)):
                fields[name] = limit
            try:
                raw = self._client.chat.completions.with_raw_response.create(model=self.model.name, **fields, **request)
            except openai.APIStatusError as error:
                if (field := _refused_field(error, fields)) is None:
                    raise
                refused.add(field)
            else:
                self._refused |= refused
                return raw.http_response.json()["choices"][0]

    def ask(self, request: Mapping[str, Any], limit: int | None = None) -> Written:
        """`request` has the messages. A refusal of just this request is its `problem`, and any other is raised."""
        import openai

        try:
            return _written(self._post(request, limit), limit)
        except (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError) as error:
            status = getattr(error, "status_code", 0)
            if status in ABOUT_ONE_REQUEST:
                return Written("", False, self._without_key(error))
            fix = f"Check the model's name, the address (it mostly ends in /v1), and the key in {self.key_name}."
            if status == 429 or status >= 500:
                fix = f"It was tried {RETRIES + 1} times. Check your quota, or try again later."
            raise InputError(self.place, f"did not answer ({self._without_key(error)}).", fix) from None
