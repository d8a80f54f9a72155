"""Talking to a model with the template, system prompt and stop tokens of its training."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from luthier.data.chat.format import Tools
from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Turn
from luthier.data.shapes.turns import parse_turns
from luthier.errors import InputError, RunError
from luthier.generation.jobs import Sampling
from luthier.generation.prompting import PromptTooLong
from luthier.generation.sampling import SampledJob
from luthier.generation.target import Target


class ChatSettings(NamedTuple):
    system: str | None = None
    max_new_tokens: int = 512
    temperature: float = 0.0


class Reply(NamedTuple):
    text: str
    finished: bool


def turns_of(message: object, name: str = "message") -> list[Turn]:
    """A user's text, or a list of turns in any form that data may have, which ends where a reply is due."""
    if isinstance(message, str):
        return [Turn("user", message)]
    advice = "Give a text, or turns such as [{'role': 'user', 'content': 'Hi'}]."
    try:
        turns = parse_turns(list(message) if isinstance(message, tuple) else message, name, Tally())
    except BadRow as error:
        raise InputError(cause=f"{error}.", fix=advice) from None
    if not turns or turns[-1].role not in ("user", "tool"):
        raise InputError(name, "should end with a turn to reply to.", advice)
    return turns


def prompt_for(target: Target, turns: Sequence[Turn], system: str | None = None, tools: Tools = ()) -> list[int]:
    """The tokens after which the model replies to the last turn."""
    if system is not None and turns[0].role == "system":
        raise InputError("system", "is given twice, since the turns begin with one too.", "Leave out either.")
    prompt = target.prompting.with_system(system).tokens(turns, target.blueprint.vocabulary, tools, target.context)
    if not prompt:
        raise InputError(cause="The message is empty.", fix="Write something for the model to go on from.")
    if len(prompt) >= target.context:
        cause = f"The conversation has {len(prompt):,} tokens, and the model reads {target.context:,}."
        raise PromptTooLong(cause=cause, fix="Start a new one.")
    return prompt


def reply(
    target: Target,
    turns: Sequence[Turn],
    settings: ChatSettings,
    *,
    base: bool = False,
    on_text: Callable[[str], None] | None = None,
) -> Reply:
    """The model's reply to the turns. `on_text` receives the whole reply so far, each time that it grows."""
    prompt, prompting = prompt_for(target, turns, settings.system), target.prompting
    stops, decode = prompting.stop_tokens, prompting.decoder(prompt, target.blueprint.vocabulary)
    if prompting.style == "tokens" and not any(character.isalpha() for character in turns[-1].content):
        stops, decode = (), lambda tokens: " ".join(map(str, tokens))
    job = SampledJob(prompt, Sampling(settings.max_new_tokens, settings.temperature, stop_tokens=stops), decode)
    job.on_update = (lambda _: on_text(job.text)) if on_text else None
    with target.engine(base=base) as engine:
        list(engine.in_order([job]))
    if job.problem:
        raise RunError(f"There is no reply: {job.problem}.")
    return Reply(job.text, job.finish == "stop")
