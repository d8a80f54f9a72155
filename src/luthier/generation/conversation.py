"""Talking to a model with the template, system prompt and stop tokens of its training."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Turn
from luthier.data.shapes.turns import parse_turns
from luthier.errors import InputError
from luthier.generation.decoding import generate, reply_text
from luthier.generation.target import Target


class Reply(NamedTuple):
    text: str
    finished: bool


class _Streamer:
    """Shows a reply as it grows. Transformers calls `put` with the prompt, and then with each new token."""

    def __init__(self, show: Callable[[list[int]], None]) -> None:
        self.show = show
        self.tokens: list[int] | None = None

    def put(self, tokens: Tensor) -> None:
        self.tokens = [] if self.tokens is None else [*self.tokens, *tokens.flatten().tolist()]
        self.show(self.tokens)

    def end(self) -> None:
        pass


def turns_of(message: object) -> list[Turn]:
    """A user's text, or a list of turns in any form that data may have, which ends where a reply is due."""
    if isinstance(message, str):
        return [Turn("user", message)]
    advice = "Give a text, or turns such as [{'role': 'user', 'content': 'Hi'}]."
    try:
        turns = parse_turns(list(message) if isinstance(message, tuple) else message, "message", Tally())
    except BadRow as error:
        raise InputError(cause=f"{error}.", fix=advice) from None
    if not turns or turns[-1].role not in ("user", "tool"):
        raise InputError("message", "should end with a turn to reply to.", advice)
    return turns


def reply(
    target: Target,
    turns: Sequence[Turn],
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    base: bool = False,
    on_text: Callable[[str], None] | None = None,
) -> Reply:
    """The model's reply to the turns. `on_text` receives the whole reply so far, each time that it grows."""
    prompting, vocabulary, context = (
        target.prompting.with_system(system),
        target.blueprint.vocabulary,
        target.blueprint.context,
    )
    if system is not None and turns[0].role == "system":
        raise InputError("system", "is given twice, since the turns begin with one too.", "Leave out either.")
    prompt = prompting.tokens(turns, vocabulary)
    if not prompt:
        raise InputError(cause="The message is empty.", fix="Write something for the model to go on from.")
    if context and len(prompt) >= context and not any(rope.get("factor") for rope in target.blueprint.ropes):
        cause = f"The conversation has {len(prompt):,} tokens, and the model reads {context:,}."
        raise InputError(cause=cause, fix="Start a new one.")
    as_ids = prompting.style == "tokens" and not any(character.isalpha() for character in turns[-1].content)
    stops = () if as_ids else prompting.stop_tokens

    def text_of(tokens: list[int]) -> str:
        if as_ids:
            return " ".join(map(str, tokens))
        # A continuation is decoded after its prompt's last token, which keeps a leading space.
        before = prompt[-1:] if prompting.style != "chat" and vocabulary.decode(prompt[-1:]) else []
        return reply_text(vocabulary, before + tokens, stops if tokens else ()).removeprefix(vocabulary.decode(before))

    streamer = on_text and _Streamer(lambda tokens: on_text(text_of(tokens).rstrip("\ufffd")))
    with target.base() if base else nullcontext(target.model) as model:
        (tokens,) = generate(model, [prompt], stops, max_new_tokens, temperature, streamer=streamer)
    return Reply(text_of(tokens), bool(tokens) and tokens[-1] in stops)
