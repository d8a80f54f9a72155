"""The fixed text that a chat template puts around turns, tools and calls, found by rendering some."""

import json
from typing import NamedTuple

from luthier.data.chat.format import MARK, Tools
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.samples import Turn
from luthier.errors import InputError
from luthier.generation.prompting import Prompting

SYSTEM, TOOL = f"{MARK}System", f"{MARK}Tool"
"""Where the system prompt and the list of tools go in an opening."""
ARGUMENTS = {"key": "value"}
DEFINITION = {"name": "probe", "description": "A tool", "parameters": {"type": "object", "properties": {}}}


class Frame(NamedTuple):
    opening: str
    """Before the first question, with the system prompt of training or the template's own."""
    around_system: tuple[str, str] | None
    before_earlier_answer: str
    after_answer: str
    before_reply: str


class ToolFrame(NamedTuple):
    openings: tuple[str, str]
    """Before the first question: with a system prompt of the caller's, and without."""
    between_tools: str
    wraps_tools: bool
    """Whether a definition is written inside {"type": "function", "function": ...}."""
    after_text: str
    """Between an answer's text and its calls."""
    before_name: str
    before_arguments: str
    between_calls: str
    before_result: str
    between_results: str
    before_answer: str
    """After the last result."""
    before_reply: str


def adds_start(vocabulary: Vocabulary, prompting: Prompting) -> bool:
    start = vocabulary.start_text
    return bool(start) and (
        prompting.style != "chat" or prompting.text([Turn("user", "?")], vocabulary).startswith(start)
    )


def _rendered(prompting: Prompting, vocabulary: Vocabulary, turns: list[Turn], tools: Tools = ()) -> str:
    text = prompting.text(turns, vocabulary, tools)
    return text.removeprefix(vocabulary.start_text) if adds_start(vocabulary, prompting) else text


def frame_of(prompting: Prompting, vocabulary: Vocabulary) -> Frame:
    def pieces(*roles: str) -> list[str]:
        return _rendered(prompting, vocabulary, [Turn(role, MARK) for role in roles]).split(MARK)

    opening, *_, before_reply = pieces("user")
    if prompting.style != "chat":
        return Frame(opening, None, "", "", before_reply)
    longer, with_system = pieces("user", "assistant", "user"), pieces("system", "user")
    return Frame(opening, (with_system[0], with_system[1]), longer[-3], longer[-2], before_reply)


def _tool_openings(prompting: Prompting, vocabulary: Vocabulary) -> tuple[tuple[str, str], str, bool]:
    tool, question = {"type": "function", "function": DEFINITION}, Turn("user", f"{MARK}Question")
    with_system, without = (
        _rendered(prompting, vocabulary, turns, [tool, tool]).partition(question.content)[0]
        for turns in ([Turn("system", SYSTEM), question], [question])
    )
    spellings = [(json.dumps(each, indent=indent), each is tool) for each in (tool, DEFINITION) for indent in (None, 4)]
    written, wraps = next((each for each in spellings if each[0] in without), spellings[0])
    _, between, _ = without.split(written)
    listing = written + between + written
    return (with_system.replace(listing, TOOL), without.replace(listing, TOOL)), between, wraps


def _tool_frame(prompting: Prompting, vocabulary: Vocabulary, frame: Frame) -> ToolFrame:
    def pieces(calls: int, *later: Turn, text: str = "") -> list[str]:
        call = {"type": "function", "function": {"name": MARK, "arguments": ARGUMENTS}}
        turns = [Turn("user", MARK), Turn("assistant", text, tool_calls=[call] * calls), *[Turn("tool", MARK)] * calls]
        return _rendered(prompting, vocabulary, [*turns, *later]).replace(json.dumps(ARGUMENTS), MARK).split(MARK)[1:]

    opening, before_arguments, before_result, before_reply = pieces(1)
    before_answer = pieces(1, Turn("assistant", MARK), Turn("user", MARK))[3]
    between_calls = between_results = "\n"
    if vocabulary.chat.abilities.several_calls or not vocabulary.chat.abilities.tool_calls:
        _, _, between_calls, _, _, between_results, _ = pieces(2)
    before_name, with_text = opening.removeprefix(frame.before_earlier_answer), pieces(1, text=MARK)
    after_text = with_text[1].removesuffix(before_name) if len(with_text) == 5 else ""
    calls = (after_text, before_name, before_arguments, between_calls, before_result, between_results)
    return ToolFrame(*_tool_openings(prompting, vocabulary), *calls, before_answer, before_reply)


def tool_frame_of(prompting: Prompting, vocabulary: Vocabulary) -> ToolFrame | None:
    """The fixed text around tools and calls. `None` unless they are JSON with nothing else that varies."""
    try:
        return (
            _tool_frame(prompting, vocabulary, frame_of(prompting, vocabulary)) if prompting.style == "chat" else None
        )
    except (ValueError, IndexError, InputError):  # The text does not fall into the pieces above.
        return None
