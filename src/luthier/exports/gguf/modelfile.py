"""Training's prompt as an Ollama Modelfile, whose template is Go's. Users' text enters as escaped literals."""

import json
import re

from luthier.data.chat.vocabulary import Vocabulary
from luthier.generation.prompting import SYSTEM, TOOL, Frame, Prompting, ToolFrame, frame_of, tool_frame_of


def _text(text: str) -> str:
    """The text as part of a Go template. A Modelfile has no escapes, so a literal has no quotation mark."""
    quoted = json.dumps(text, ensure_ascii=False)
    quoted = re.sub(r"\\.", lambda escape: "\\x22" if escape[0] == '\\"' else escape[0], quoted)
    return "{{ " + quoted + " }}" if text else ""


def _do(action: str) -> str:
    return "{{ " + action + " }}"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return _do(f"if {condition}") + then + (_do("else") + otherwise if otherwise else "") + _do("end")


def _each(items: str, body: str, separator: str) -> str:
    """`body` for each `$key` and `$item`, of a list or a mapping."""
    between = _if("$later", _text(separator)) + _do("$later = true")
    return _do("$later := false") + _do(f"range $key, $item := {items}") + between + body + _do("end")


def _definition() -> str:
    """A tool as JSON with Python's spacing, as in training. Ollama's own JSON has no spaces."""
    choices = _text(', "enum": [') + _each(".Enum", _do("json $item"), ", ") + _text("]")
    details = _if(".Description", _text(', "description": ') + _do("json .Description")) + _if(".Enum", choices)
    details += _if(".Items", _text(', "items": ') + _do("json .Items"))
    parameter = _do("json $key") + _text(': {"type": ') + _do("json .Type") + details + _text("}")
    required = _text(', "required": [') + _each(".Parameters.Required", _do("json $item"), ", ") + _text("]")
    return "".join(
        [
            _do("with .Function") + _text('{"name": ') + _do("json .Name"),
            _if(".Description", _text(', "description": ') + _do("json .Description")),
            _text(', "parameters": {"type": ') + _do("json .Parameters.Type") + _text(', "properties": {'),
            _each(".Parameters.Properties", parameter, ", ") + _text("}"),
            _if(".Parameters.Required", required) + _text("}}") + _do("end"),
        ]
    )


def _opening_with_tools(tools: ToolFrame) -> str:
    definition = _definition()
    if tools.wraps_tools:
        definition = _text('{"type": "function", "function": ') + definition + _text("}")
    slots = {SYSTEM: _do(".System"), TOOL: _each(".Tools", definition, tools.between_tools)}
    with_system, without = (
        "".join(slots.get(piece) or _text(piece) for piece in re.split(f"({SYSTEM}|{TOOL})", opening))
        for opening in tools.openings
    )
    return _if(".System", with_system, without)


def _calls(tools: ToolFrame) -> str:
    arguments = _each(".Function.Arguments", _do("json $key") + _text(": ") + _do("json $item"), ", ")
    call = _do(".Function.Name") + _text(tools.before_arguments + "{") + arguments + _text("}")
    # Ollama takes the first plain text under .ToolCalls for the tag that a call begins with.
    tag = re.sub(r'[{"].*', "", tools.before_name, flags=re.DOTALL)
    announcement = _if("false", tag) if tag.strip() else ""
    opening = _if(".Content", _text(tools.after_text)) + _text(tools.before_name)
    return _if(".ToolCalls", announcement + opening + _each(".ToolCalls", call, tools.between_calls))


def _chat(frame: Frame, around_system: tuple[str, str], tools: ToolFrame | None) -> str:
    """The Go template of a chat. Before each message comes what the chat template puts there."""
    opening = _if(".System", _text(around_system[0]) + _do(".System") + _text(around_system[1]), _text(frame.opening))
    before_answer, before_reply, calls, result = _text(frame.before_earlier_answer), _text(frame.before_reply), "", ""
    if tools:
        after_result = 'eq $previous "tool"'
        opening = _if(".Tools", _opening_with_tools(tools), opening)
        before_answer = _if(after_result, _text(tools.before_answer), before_answer)
        before_reply, calls = _if(after_result, _text(tools.before_reply), before_reply), _calls(tools)
        before_result = _if(after_result, _text(tools.between_results), _text(tools.before_result))
        result = _if('eq .Role "tool"', before_result + _do(".Content"))
    question = _if('eq .Role "user"', _if('ne $previous "system"', _text(frame.after_answer)) + _do(".Content"))
    answer = _if('eq .Role "assistant"', before_answer + _do(".Content") + calls)
    message = _if('ne .Role "system"', question + answer + result + _do("$previous = .Role"))
    messages = _do('$previous := "system"') + _do("range .Messages") + message + _do("end")
    return opening + messages + _if('ne $previous "assistant"', before_reply)


def can_state_system(system: str) -> bool:
    """A Modelfile has no escapes."""
    return '"""' not in system and "\r" not in system


def _gemma4_lines(frame: Frame) -> list[str]:
    """Ollama prompts Gemma 4 with code of its own, whatever TEMPLATE says, and by default lets it think first."""
    closes_thinking = frame.before_reply.rstrip().endswith("<channel|>")  # The larger models' template does.
    return [f"RENDERER gemma4-{'large' if closes_thinking else 'small'}", "PARSER gemma4-no-thinking"]


def modelfile(files: list[str], prompting: Prompting, vocabulary: Vocabulary, architecture: str) -> str:
    frame = frame_of(prompting, vocabulary)
    if frame.around_system is None:
        template = _text(frame.opening) + _do(".Prompt") + _text(frame.before_reply)
    else:
        template = _chat(frame, frame.around_system, tool_frame_of(prompting, vocabulary))
    lines = [*(f"FROM ./{name}" for name in files), f'TEMPLATE """{template}"""']
    if architecture == "gemma4":
        lines += _gemma4_lines(frame)
    # The template falls back to the same system prompt, so one that cannot be stated is not lost.
    if prompting.style == "chat" and prompting.system and can_state_system(prompting.system):
        lines.append(f'SYSTEM """{prompting.system}"""')
    stops = [vocabulary.decode([token]) for token in prompting.stop_tokens]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not re.search(r'["\n\r]', stop)]
    # The verdict is on greedy answers.
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]) + "\n"


def modelfile_warnings(prompting: Prompting, vocabulary: Vocabulary, architecture: str) -> list[str]:
    if architecture == "gemma4":
        is_usual = prompting.style == "chat" and "<|turn>" in frame_of(prompting, vocabulary).before_reply
        if not (is_usual and can_state_system(prompting.system or "")):
            return ["Ollama prompts Gemma 4 in its own way, which is not how this model was trained. Use llama.cpp."]
    elif prompting.style == "chat" and not tool_frame_of(prompting, vocabulary):
        return ["The Modelfile cannot write tools as this chat template does, so it has none. llama.cpp can."]
    return []
