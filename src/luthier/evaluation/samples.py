"""A few held-out prompts with the model's answers, to read beside the scores."""

import re
from collections.abc import Sequence

from luthier.data.chat.format import MARK
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.samples import Turn
from luthier.generation.engine import continuations
from luthier.generation.jobs import Sampling
from luthier.generation.prompting import Prompting, reply_text
from luthier.model.root import Model
from luthier.runs.results import SampleAnswer
from luthier.sequences.example import Example
from luthier.sequences.group import Group

MOST_NEW_TOKENS, TEXT_PROMPT_TOKENS, MOST_PROMPT_TOKENS = 48, 24, 2048


def spread(groups: Sequence[Group], count: int) -> list[Example]:
    """The first examples of `count` groups. They are evenly spaced, since files are often sorted by label."""
    count = min(count, len(groups))
    return [groups[len(groups) * index // count].examples[0] for index in range(count)]


def split_at_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the last answer, and those of it. In plain text, the beginning serves as the prompt."""
    start, end = example.last_answer
    start = max(1, min(TEXT_PROMPT_TOKENS, end // 2)) if start == 1 else start
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()


def last_message(tokens: Sequence[int], prompting: Prompting, vocabulary: Vocabulary) -> str:
    """A prompt as a person would quote it: the last message, without the template around it."""
    text = vocabulary.decode(tokens)
    if prompting.style not in ("chat", "template"):
        return text.removeprefix(vocabulary.start_text)
    before, _, after = prompting.text([Turn("user", MARK)], vocabulary).partition(MARK)
    if prompting.style == "chat":
        before = before.rpartition(vocabulary.chat.end_token)[2]
    opening = "".join(re.split(r"(?<=\n)(?=.)", before)[-1:]) if prompting.style == "template" else before
    text = text.removesuffix(after)
    return (text.rpartition(opening)[2] if opening.strip() else text).strip()


def answer_samples(model: Model, prompting: Prompting, examples: Sequence[Example]) -> list[SampleAnswer]:
    # Duplicates are held out together, and would be shown once each.
    distinct = {example.tokens.tobytes(): example for example in examples}.values()
    pairs = [pair for pair in map(split_at_answer, distinct) if len(pair[0]) <= MOST_PROMPT_TOKENS]
    if not pairs:
        return []
    stops, vocabulary = prompting.stop_tokens if prompting.style != "tokens" else (), model.blueprint.vocabulary
    length = min(MOST_NEW_TOKENS, max(len(expected) for _, expected in pairs) + (16 if stops else 0))
    replies = continuations(model, [prompt for prompt, _ in pairs], Sampling(length, stop_tokens=stops))
    return [
        {
            "prompt": last_message(prompt, prompting, vocabulary),
            "expected": reply_text(vocabulary, expected, stops),
            "answer": reply_text(vocabulary, reply, stops)
            + ("…" if stops and reply and reply[-1] not in stops else ""),
        }
        for (prompt, expected), reply in zip(pairs, replies, strict=True)
    ]
