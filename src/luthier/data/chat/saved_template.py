"""The chat template that is saved with a model, so that any tool prompts it as training did.

It is the model's own template, after a prelude that supplies the system prompt and the fallbacks. Luthier takes the
prelude off again when it loads the model, since a later run may want another system prompt.
"""

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

from luthier.data.chat.format import ChatFormat
from luthier.data.chat.prompt_template import PromptTemplate

BEGIN, END = "{# Luthier: as in training. #}", "{# Luthier: the model's own template follows. #}"
UNUSED, AFTER_UNUSED = "{% if false %}", "{% endif %}"
EACH_TURN = (
    '{% set fitted = namespace(turns=[], calls=[], given=[], taken=[], results=[], text="", skipped=0, supplied=0, '
    "open=true) %}{% for turn in messages %}"
)
OTHER_TURNS = "{% else %}{% set fitted.turns = fitted.turns + [turn] %}{% endif %}{% endfor %}"
USE_THEM = "{% set messages = fitted.turns %}"
Templates = str | dict[str, str]
"""Some tokenizers have one for chats and one for tools."""


def _literal(text: str) -> str:
    """A Jinja string. Users' text enters a template only so."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n").replace("\r", "\\r") + '"'


@cache
def _blocks() -> dict[str, str]:
    source = files("luthier.data.chat").joinpath("fallbacks.jinja").read_text(encoding="utf-8")
    source = "".join(line.strip() for line in source.splitlines())
    found = re.findall(r"{% block (each_)?(\w+) %}(.*?){% endblock %}", source)
    return {name: EACH_TURN + code + OTHER_TURNS + USE_THEM if each else code for each, name, code in found}


def _needed_blocks(chat: ChatFormat) -> Iterator[str]:
    """In the order of `fallbacks.fit_to_template`."""
    can = chat.abilities
    splits_calls = can.tool_calls and not can.several_calls
    numbers_calls = can.tool_calls and not can.calls_without_ids
    needed = {
        "no_null_content": True,
        "calls_in_tags": splits_calls or not can.tool_calls,
        "call_answered": splits_calls or numbers_calls,
        "tools": not can.tools,
        "tool_calls": not can.tool_calls,
        "several_calls": splits_calls,
        "calls_without_ids": numbers_calls,
        "tool_results": not can.tool_results,
        "reasoning": not can.reasoning,
        "system": not can.system,
        "arguments_as_text": can.tool_calls and chat.takes_arguments_as_text,
        "no_empty_reasoning": can.reasoning,  # Some templates write empty tags for it.
        "content_as_parts": chat.takes_parts,
    }
    for name in filter(needed.get, needed):
        yield _blocks()[name].replace("luthier_any_call_id", str(can.any_call_id).lower())


def _around(own: Templates, before: str, after: str = "") -> Templates:
    if isinstance(own, dict):
        return {name: str(_around(each, before, after)) for name, each in own.items()}
    # A template's last line break is dropped, and its first would be too, after a comment.
    opening = "\n" if own.startswith("\n") else ""
    return BEGIN + before + END + opening + own + after


def for_chat(chat: ChatFormat, system: str | None) -> Templates:
    default = ""
    if system is not None:
        messages = f"[{{'role': 'system', 'content': {_literal(system)}}}] + messages"
        is_missing = "messages[0]['role'] not in ['system', 'developer']"
        default = f"{{% if {is_missing} %}}{{% set messages = {messages} %}}{{% endif %}}"
    return _around(chat.tokenizer.chat_template, default + "".join(_needed_blocks(chat)))


def _filling(template: PromptTemplate) -> str:
    """The last message is the first variable. The others are the caller's keyword arguments, if it gives any."""
    values = {name: name for name in template.variables[1:] if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}
    values = {name: f'({name} or "")' for name in values if name not in ("in", "if", "is", "not", "and", "or", "else")}
    optional = dict(values)
    values[template.variables[0]] = "messages[-1]['content']"

    def filled(prompt: str) -> str:
        pieces = (f"{_literal(text)} + {values.get(name, _literal(''))}" for text, name in template.pieces(prompt))
        return "{{ " + (" + ".join(pieces) or '""') + " }}"

    key = _literal(f"prompt_with_{template.variables[0]}")
    key += "".join(f' + ({_literal(f"_{name}")} if {value} | trim else "")' for name, value in optional.items())
    cases = [f"{{% elif wording == {_literal(name)} %}}{filled(text)}" for name, text in template.prompts.items()]
    otherwise = "{% else %}" + filled(template.prompts["default"]) + "{% endif %}"
    return f"{{% set wording = {key} %}}{{% if false %}}{''.join(cases)}{otherwise}"


def for_prompt_template(tokenizer: Any, template: PromptTemplate, system: str | None, start: str) -> Templates:
    """The model's own template stays inside, unused. `start` is the start token, if the prompts had one."""
    given = f"messages[0]['content'] if messages[0]['role'] == 'system' else {_literal(system or '')}"
    opening = "{{ bos_token }}" * bool(start) + f'{{% set said = {given} %}}{{{{ said + "\\n\\n" if said else "" }}}}'
    return _around(tokenizer.chat_template, opening + _filling(template) + UNUSED, AFTER_UNUSED)


def own_template(saved: Templates | None) -> Templates | None:
    """The template without what Luthier has put around it."""
    if isinstance(saved, dict):
        return {name: str(own_template(each)) for name, each in saved.items()}
    if not (saved and saved.startswith(BEGIN)):
        return saved
    # Strings are passed over, since a system prompt may hold any text.
    prelude = re.match(rf'{re.escape(BEGIN)}((?:"(?:[^"\\]|\\.)*+"|[^"])*?){re.escape(END)}\n?', saved)
    if prelude is None:
        return saved
    own = saved[prelude.end() :]
    return own.removesuffix(AFTER_UNUSED) if prelude[1].endswith(UNUSED) else own


def as_one(templates: Templates) -> str:
    """For a file that has room for one template."""
    if isinstance(templates, str):
        return templates
    if "tool_use" not in templates:
        return templates["default"]
    return f"{{% if tools %}}{templates['tool_use']}{{% else %}}{templates['default']}{{% endif %}}"
