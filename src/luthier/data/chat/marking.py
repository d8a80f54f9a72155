"""Finding what to train in a rendered conversation.

No generation tags are needed: an answer is what the template adds between its prompt for a turn and the turn's end
token.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from luthier.data.chat import weighted_parts
from luthier.data.chat.format import MARK, QUESTION, ChatFormat
from luthier.data.chat.lost_text import report_lost_text
from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Conversation, MarkedText, Span, Turn

FEW_ANSWERS = 8
"""Rendering all that precedes each answer takes quadratic time, so longer conversations get shortcuts."""
FitsLimit = Callable[[str], bool]


class Answer(NamedTuple):
    text: str
    """The conversation up to the answer's end, or further."""
    start: int
    end: int
    is_moved: bool = False
    """The template would not have put it right after its own prompt."""


def _as_template_writes_it(chat: ChatFormat, conversation: Conversation, before: list[Turn], turn: Turn) -> Answer:
    text = chat.through_end_token(chat.render([*before, turn], conversation.tools))
    opening = chat.render([*before, Turn("assistant", MARK)], conversation.tools).rpartition(MARK)[0]
    common = os.path.commonprefix([opening, text])  # noqa: RUF071
    if common != opening:  # Tags such as <think> and </think> begin alike.
        common = re.sub(r"<[^<>\s]*$", "", common)
    return Answer(text, len(common), len(text))


def _fitted_to_prompt(prompt: str, answer: str) -> str:
    """The answer with its thinking opened and closed once, whatever the prompt has done of that."""
    if prompt.rstrip().endswith("<think>"):
        answer = answer.lstrip().removeprefix("<think>").lstrip("\n")
        return answer if "</think>" in answer else f"</think>\n\n{answer}"
    return f"<think>\n{answer}" if "</think>" in answer and "<think>" not in answer else answer


def _answer(chat: ChatFormat, conversation: Conversation, index: int, whole: str | None = None) -> Answer:
    """One answer, after exactly the text that the model is given when it has to write that answer."""
    turns, tools = conversation.turns, conversation.tools
    if index == 0:
        return _as_template_writes_it(chat, conversation, [], turns[0])
    text = chat.through_end_token(
        whole if whole and index == len(turns) - 1 else chat.render(turns[: index + 1], tools)
    )
    prompt = chat.render(turns[:index], tools, for_reply=True)
    if text.startswith(prompt):
        return Answer(text, len(prompt), len(text))
    alone = _as_template_writes_it(chat, conversation, [QUESTION], turns[index])
    text = prompt + _fitted_to_prompt(prompt, alone.text[alone.start :])
    return Answer(text, len(prompt), len(text), is_moved=True)


def _next_answer(chat: ChatFormat, conversation: Conversation, previous: int, index: int) -> Answer | None:
    """What follows the answer at `previous`, through the one at `index`. The turns before those are not rendered."""
    turns = conversation.turns
    opening = turns[: next(at for at, turn in enumerate(turns) if turn.role == "assistant")]
    window = Conversation([*opening, *turns[previous : index + 1]], conversation.tools)
    with suppress(BadRow):
        earlier = chat.through_end_token(chat.render([*opening, turns[previous]], conversation.tools))
        answer = _answer(chat, window, len(window.turns) - 1)
        if answer.text.startswith(earlier) and not answer.is_moved:
            return Answer(answer.text[len(earlier) :], answer.start - len(earlier), answer.end - len(earlier))
    return None


def _answers(
    chat: ChatFormat, conversation: Conversation, indices: Sequence[int], whole: str, fits: FitsLimit
) -> Iterator[Answer]:
    """The answers at `indices`, each within `whole` if it stands there. Some past the length limit are left out."""
    last: Answer | None = None
    for number, index in enumerate(indices):
        if number >= FEW_ANSWERS and last and last.text is whole:
            following = _next_answer(chat, conversation, indices[number - 1], index)
            if following and whole.startswith(following.text, last.end):
                last = Answer(whole, last.end + following.start, last.end + following.end)
                yield last
                continue
        last = _answer(chat, conversation, index, whole)
        last = last._replace(text=whole) if whole.startswith(last.text) else last
        yield last
        if number and number % FEW_ANSWERS == 0 and not fits(last.text[: last.start]):
            return


def _everything(
    chat: ChatFormat, conversation: Conversation, whole: str, fits: FitsLimit, tally: Tally
) -> tuple[MarkedText, int]:
    turns, text = conversation.turns, chat.through_end_token(whole)
    last = len(turns) - 1
    if turns[last].role == "assistant" and (final := _answer(chat, conversation, last, whole)).is_moved:
        _note_moved(tally)
        whole = text = final.text
    spans = [Span(0, len(text))]
    weighted = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.weight != 1]
    for index, answer in zip(weighted, _answers(chat, conversation, weighted, whole, fits), strict=False):
        if answer.text is whole or answer.text == text:
            spans.append(Span(answer.start, answer.end, turns[index].weight))
        elif turns[index].tool_calls or turns[index].reasoning:
            tally.note(
                "With --train-on all and this chat template, a turn's weight does not reach its calls or reasoning"
            )
    return MarkedText(text if chat.lacks_end_token else whole, spans, templated=True), last


def _note_moved(tally: Tally) -> None:
    tally.note(
        "The chat template writes an answer otherwise than it prompts for one, so it is trained after the prompt"
    )


def _answers_only(
    chat: ChatFormat, conversation: Conversation, trained: list[int], whole: str, fits: FitsLimit, tally: Tally
) -> tuple[list[MarkedText], int]:
    """The texts that train only answers, and the index of the last turn that they reach."""
    texts, together = [], MarkedText(whole, [], templated=True)
    answers = list(zip(trained, _answers(chat, conversation, trained, whole, fits), strict=False))
    for index, answer in answers:
        span = Span(answer.start, answer.end, conversation.turns[index].weight)
        if answer.text is whole:
            together.spans.append(span)
        else:
            texts.append(MarkedText(answer.text, [span], templated=True))
    if together.spans:
        texts.append(together)
    if any(answer.is_moved for _, answer in answers):
        _note_moved(tally)
    if len(texts) > 1:
        tally.note("The chat template rewrites earlier turns, so the conversation is split at each answer")
    return texts, answers[-1][0] if answers else -1


def mark(
    chat: ChatFormat, conversation: Conversation, train_on: str, fits: FitsLimit, tally: Tally
) -> list[MarkedText]:
    """The texts to train for one conversation. `fits` says whether a prompt is within the length limit."""
    bracketed = weighted_parts.bracket(conversation, everything=train_on == "all")
    fitted = chat.fitted(bracketed, tally)
    whole = chat.render(fitted.turns, fitted.tools)
    if chat.lacks_end_token:
        tally.warn(f"The chat template ends answers with no token of its own, so {chat.end_token} is added.")
    if any(turn.role == "assistant" and turn.is_empty for turn in fitted.turns):
        tally.note("An empty answer inside a conversation is not trained")
    if train_on == "all":
        text, reached = _everything(chat, fitted, whole, fits, tally)
        texts = [text]
    else:
        trained = [index for index, turn in enumerate(fitted.turns) if turn.is_trained]
        texts, reached = _answers_only(
            chat, fitted, trained[-1:] if train_on == "last" else trained, whole, fits, tally
        )
    report_lost_text(Conversation(fitted.turns[: reached + 1], fitted.tools), [each.text for each in texts], tally)
    return texts if bracketed is conversation else list(map(weighted_parts.apply, texts))
