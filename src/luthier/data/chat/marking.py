"""Finding what to train in a rendered conversation.

No generation tags are needed: an answer is what the template adds between its prompt for a turn and the turn's end
token.
"""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from luthier.data.chat.format import MARK, QUESTION, ChatFormat
from luthier.data.rows import BadRow, Tally
from luthier.data.samples import Conversation, MarkedText, Span, Turn

MOST_COUNTED = 200
REWRITTEN = re.compile(r"</?think>|\[picture \w+\]")
"""What a template may leave out, or write something around."""


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _supplied(conversation: Conversation) -> Iterator[tuple[str, str]]:
    """Each piece of text, with what it is part of."""
    for turn in conversation.turns:
        for piece in (turn.reasoning, *REWRITTEN.split(turn.content)):
            yield piece.strip(), f"text of a {turn.role} turn"
        for call in turn.tool_calls:
            yield from ((piece.strip(), "part of a tool call") for piece in _strings(call["function"]))


def _times_in(texts: list[str], piece: str) -> int:
    """How often a piece is in the text: as it is, as JSON, or as Python prints it."""
    spellings = {piece, json.dumps(piece)[1:-1], json.dumps(piece, ensure_ascii=False)[1:-1], repr(piece)[1:-1]}
    return sum(text.count(spelling) for text in texts for spelling in spellings)


def report_lost_text(conversation: Conversation, texts: list[str], tally: Tally) -> None:
    if not texts:
        return
    supplied = [(piece, source) for piece, source in _supplied(conversation) if piece]
    place, out_of_order = 0, {}
    for piece, source in supplied:
        if (found := texts[-1].find(piece, place)) >= 0:
            place = found + len(piece)
        else:
            out_of_order[piece] = source
    # A lost piece may also stand inside another, as an argument does in the question, so occurrences are counted.
    doubted = dict(supplied) if out_of_order and len(supplied) <= MOST_COUNTED else out_of_order
    all_supplied = "\0".join(piece for piece, _ in supplied) if doubted else ""
    lost = {source for piece, source in doubted.items() if _times_in(texts, piece) < all_supplied.count(piece)}
    for tool in conversation.tools:
        function = tool["function"] if isinstance(tool["function"], dict) else {}
        pieces = _strings([function.get("name"), function.get("description")])
        if any(piece not in texts[-1] and not _times_in(texts, piece.strip()) for piece in pieces):
            lost.add("part of a tool's definition")
    for source in sorted(lost):
        tally.note(f"The chat template drops or rewrites {source}")
    speakers = (turn.extras["name"] for turn in conversation.turns if "name" in turn.extras and turn.role != "tool")
    if any(name not in texts[-1] for name in speakers):
        tally.leave_out(["name"])


OPEN, AFTER_WEIGHT, CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
"""Unicode keeps these for use inside programs."""
BRACKET = re.compile(f"{OPEN}([-+.e0-9]+){AFTER_WEIGHT}|{CLOSE}")
PLAIN_STRETCH = re.compile(r"(?:(?!</?think>)\S)(?:(?:(?!</?think>).)*(?:(?!</?think>)\S))?|</?think>", re.DOTALL)
"""Templates trim text and cut it at these tags, so brackets stay inside both."""


def _in_brackets(text: str, weight: float) -> str:
    def wrap(match: re.Match[str]) -> str:
        return match[0] if match[0] in ("<think>", "</think>") else f"{OPEN}{weight!r}{AFTER_WEIGHT}{match[0]}{CLOSE}"

    return PLAIN_STRETCH.sub(wrap, text)


def _bracketed(turn: Turn) -> Turn:
    parts = turn.parts or [Span(0, len(turn.content))]
    content = "".join(_in_brackets(turn.content[start:end], turn.weight * weight) for start, end, weight in parts)
    return replace(turn, content=content)


def bracket(conversation: Conversation, *, everything: bool) -> Conversation:
    """Put brackets around each part that has a weight of its own. With `everything`, in prompts too."""

    def is_weighted(turn: Turn) -> bool:
        return bool(turn.parts) or (everything and turn.weight != 1)

    if not any(map(is_weighted, conversation.turns)):
        return conversation
    return replace(conversation, turns=[_bracketed(turn) if is_weighted(turn) else turn for turn in conversation.turns])


def apply(marked: MarkedText) -> MarkedText:
    """Take the brackets out, and weigh what they held wherever it lies in a span that is trained."""
    ends, removed, parts, opened = [0], [0], [], None
    for match in BRACKET.finditer(marked.text):
        place = match.start() - removed[-1]
        if match[1]:
            opened = Span(place, place, float(match[1]))
        elif opened:
            parts.append(opened._replace(end=place))
        ends.append(match.end())
        removed.append(removed[-1] + len(match[0]))

    def moved(place: int) -> int:
        return place - removed[bisect_right(ends, place) - 1]

    spans = [Span(moved(span.start), moved(span.end), span.weight) for span in marked.spans]
    inside = [part for part in parts if any(span.start <= part.start < span.end for span in spans)]
    # A token that straddles two parts takes the later weight, and should rather be trained than not.
    inside.sort(key=lambda part: part.weight)
    return replace(marked, text=BRACKET.sub("", marked.text), spans=spans + inside)


FEW_ANSWERS = 8
"""Rendering all that precedes each answer takes quadratic time, so longer conversations get shortcuts."""
MOVED = "The chat template writes an answer otherwise than it prompts for one, so it is trained after the prompt"
FitsLimit = Callable[[str], bool]


class AnswerText(NamedTuple):
    text: str
    """The conversation up to the answer's end, or further."""
    start: int
    end: int
    is_moved: bool = False
    """The template would not have put it right after its own prompt."""


def _as_template_writes_it(chat: ChatFormat, conversation: Conversation, before: list[Turn], turn: Turn) -> AnswerText:
    text = chat.through_end_token(chat.render([*before, turn], conversation.tools))
    opening = chat.render([*before, Turn("assistant", MARK)], conversation.tools).rpartition(MARK)[0]
    common = os.path.commonprefix([opening, text])  # noqa: RUF071
    if common != opening:  # Tags such as <think> and </think> begin alike.
        common = re.sub(r"<[^<>\s]*$", "", common)
    return AnswerText(text, len(common), len(text))


def _fitted_to_prompt(prompt: str, answer: str) -> str:
    """The answer with its thinking opened and closed once, whatever the prompt has done of that."""
    if prompt.rstrip().endswith("<think>"):
        answer = answer.lstrip().removeprefix("<think>").lstrip("\n")
        return answer if "</think>" in answer else f"</think>\n\n{answer}"
    return f"<think>\n{answer}" if "</think>" in answer and "<think>" not in answer else answer


def _answer(chat: ChatFormat, conversation: Conversation, index: int, whole: str | None = None) -> AnswerText:
    """One answer, after exactly the text that the model is given when it has to write that answer."""
    turns, tools = conversation.turns, conversation.tools
    if index == 0:
        return _as_template_writes_it(chat, conversation, [], turns[0])
    rendered = whole if whole and index == len(turns) - 1 else chat.render(turns[: index + 1], tools)
    text = chat.through_end_token(rendered)
    prompt = chat.render(turns[:index], tools, for_reply=True)
    if text.startswith(prompt):
        return AnswerText(text, len(prompt), len(text))
    alone = _as_template_writes_it(chat, conversation, [QUESTION], turns[index])
    text = prompt + _fitted_to_prompt(prompt, alone.text[alone.start :])
    return AnswerText(text, len(prompt), len(text), is_moved=True)


def _next_answer(chat: ChatFormat, conversation: Conversation, previous: int, index: int) -> AnswerText | None:
    """What follows the answer at `previous`, through the one at `index`. The turns before those are not rendered."""
    turns = conversation.turns
    opening = turns[: next(at for at, turn in enumerate(turns) if turn.role == "assistant")]
    window = Conversation([*opening, *turns[previous : index + 1]], conversation.tools)
    with suppress(BadRow):
        earlier = chat.through_end_token(chat.render([*opening, turns[previous]], conversation.tools))
        answer = _answer(chat, window, len(window.turns) - 1)
        if answer.text.startswith(earlier) and not answer.is_moved:
            return AnswerText(answer.text[len(earlier) :], answer.start - len(earlier), answer.end - len(earlier))
    return None


def _answers(
    chat: ChatFormat, conversation: Conversation, indices: Sequence[int], whole: str, fits: FitsLimit
) -> Iterator[AnswerText]:
    """The answers at `indices`, each within `whole` if it stands there. Some past the length limit are left out."""
    last: AnswerText | None = None
    for number, index in enumerate(indices):
        if number >= FEW_ANSWERS and last and last.text is whole:
            following = _next_answer(chat, conversation, indices[number - 1], index)
            if following and whole.startswith(following.text, last.end):
                last = AnswerText(whole, last.end + following.start, last.end + following.end)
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
        tally.note(MOVED)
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
        tally.note(MOVED)
    if len(texts) > 1:
        tally.note("The chat template rewrites earlier turns, so the conversation is split at each answer")
    return texts, answers[-1][0] if answers else -1


def mark(
    chat: ChatFormat, conversation: Conversation, train_on: str, fits: FitsLimit, tally: Tally
) -> list[MarkedText]:
    """The texts to train for one conversation. `fits` says whether a prompt is within the length limit."""
    bracketed = bracket(conversation, everything=train_on == "all")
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
        trained = trained[-1:] if train_on == "last" else trained
        texts, reached = _answers_only(chat, fitted, trained, whole, fits, tally)
    report_lost_text(Conversation(fitted.turns[: reached + 1], fitted.tools), [each.text for each in texts], tally)
    return texts if bracketed is conversation else list(map(apply, texts))
