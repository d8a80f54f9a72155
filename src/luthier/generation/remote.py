"""A model behind an OpenAI-compatible address. The official client retries, and waits as `Retry-After` says."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from luthier.errors import InputError, first_line
from luthier.recipe.addresses import RemoteModel

ABOUT_ONE_REQUEST = (400, 413, 422)
AT_ONCE, RETRIES, SECONDS = 8, 6, 300


class Written(NamedTuple):
    text: str
    ended: bool
    problem: str = ""
    """Why this one prompt got no answer."""


class Server:
    def __init__(self, model: RemoteModel, key_name: str, place: str) -> None:
        self.model, self.key_name, self.place = model, key_name, place
        # OpenAI's key is often in the environment, and must go to nobody else.
        self._is_openai = urlsplit(model.address)[:2] == ("https", "api.openai.com")
        self._key = os.environ.get(key_name) or (os.environ.get("OPENAI_API_KEY") if self._is_openai else None)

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

    def ask(self, request: Mapping[str, Any], limit: int | None = None) -> Written:
        """`request` has the messages. A refusal of just this request is its `problem`, and any other is raised."""
        import openai

        if limit:  # OpenAI's newer models refuse the old name, which is the only one that some servers know.
            request = {**request, "max_completion_tokens" if self._is_openai else "max_tokens": limit}
        if not self._is_openai or not self.model.name.startswith(("o", "gpt-5")):
            request = {"temperature": 0, **request}
        try:
            raw = self._client.chat.completions.with_raw_response.create(model=self.model.name, **request)
            choice = raw.http_response.json()["choices"][0]
            text, finish = choice["message"].get("content") or "", choice.get("finish_reason")
            calls_tools = bool(choice["message"].get("tool_calls"))
            if not isinstance(text, str):
                raise TypeError("its content is no text")
        except (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError) as error:
            if getattr(error, "status_code", 0) in ABOUT_ONE_REQUEST:
                return Written("", False, self._without_key(error))
            fix = f"Check the model's name, the address (it mostly ends in /v1), and the key in {self.key_name}."
            if getattr(error, "status_code", 0) == 429 or getattr(error, "status_code", 0) >= 500:
                fix = f"It was tried {RETRIES + 1} times. Check your quota, or try again later."
            raise InputError(self.place, f"did not answer ({self._without_key(error)}).", fix) from None
        if calls_tools:
            return Written("", False, "it is a tool call, and only a server's text is taken")
        if finish == "content_filter":
            return Written("", False, "the server's content filter withheld it")
        return Written(text.rpartition("</think>")[2].strip(), finish != "length")
