"""The messages behind a run's held-out questions, which the run keeps only as tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.preparing import with_sources
from luthier.data.corpus.stored import for_source
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Feedback, Prompt, Sample, Turn, as_messages
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.evaluation.exam import Question
from luthier.generation.target import Target
from luthier.objectives.objective import objective_of
from luthier.recipe.resolved import resolve_data
from luthier.recipe.stages import split_stages
from luthier.runs.moves import with_moved_inputs

MOST_ROWS_SEARCHED = 50_000


class Chat(NamedTuple):
    """What a client sends."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


def _prompts_in(sample: Sample) -> Iterator[Conversation]:
    if isinstance(sample, Prompt) and isinstance(sample.content, Conversation):
        yield sample.content
    elif isinstance(sample, Feedback):
        yield from _prompts_in(sample.sides[0])
    elif isinstance(sample, Conversation):
        for at, turn in enumerate(sample.turns):
            if at and turn.is_trained:
                yield Conversation(sample.turns[:at], sample.tools)


def _prompts_of_run(target: Target) -> Iterator[Conversation]:
    """Those of the data that its held-out rows came from, as far as that can still be read."""
    assert target.run is not None
    with suppress(InputError):
        stage = split_stages(with_moved_inputs(target.run, target.run.recipe))[-1]
        data = objective_of(stage).reading(resolve_data(stage.data, None))
        data = with_sources(data, stage.eval.data or data.sources, None if stage.eval.data else data.split)
        for source in data.sources:
            files = find_files(source, Tally(), stream=data.stream, held_out=bool(stage.eval.data))
            reading = Reading.to_train(for_source(data, source, data.limit), target.blueprint.vocabulary)
            for row in islice(parse(files, reading, Tally()), MOST_ROWS_SEARCHED):
                for sample in row.samples:
                    yield from _prompts_in(sample)


def _as_sent(prompt: Conversation, system: str | None) -> Chat:
    """Without the run's system prompt, which the saved template has to supply."""
    first, *others = prompt.turns
    turns = others if (first.role, first.content) == ("system", system) and others else prompt.turns
    messages = as_messages(turns)
    for turn, message in zip(turns, messages, strict=True):
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
    return Chat(messages, prompt.tools)


def chats_behind(questions: Sequence[Question], target: Target) -> list[Chat | None]:
    """`None` for a question that no chat is known to give, token for token."""
    prompting, vocabulary = target.prompting, target.blueprint.vocabulary
    lacking = {tuple(each.prompt) for each in questions}
    found: dict[tuple[int, ...], Chat] = {}

    def consider(prompt: Conversation) -> None:
        with suppress(InputError):
            if (tokens := tuple(prompting.tokens(prompt.turns, vocabulary, prompt.tools))) in lacking:
                lacking.remove(tokens)
                found[tokens] = _as_sent(prompt, prompting.system)

    for question in questions:
        consider(Conversation([Turn("user", question.message)]))
    if lacking and prompting.style == "chat":
        texts = "\0".join(map(vocabulary.decode, lacking))
        for prompt in _prompts_of_run(target):
            last = prompt.turns[-1]
            if last.role == "tool" or last.content.strip() in texts:  # Rendering every row would take much longer.
                consider(prompt)
            if not lacking:
                break
    return [found.get(tuple(each.prompt)) for each in questions]
