"""Training's prompt, as a GGUF's chat template and an Ollama Modelfile. Users' text enters as escaped literals."""

import json
import re
from typing import NamedTuple

from luthier.data.chat.format import MARK
from luthier.data.samples import Turn
from luthier.data.vocabulary import Vocabulary
from luthier.results.gguf.tokenizer import adds_start
from luthier.results.prompting import Prompting


class Frame(NamedTuple):
    """The fixed text around a conversation's turns, found by rendering one."""

    opening: str
    """Before the first question, with the system prompt of training or the template's own."""
    around_system: tuple[str, str] | None
    before_earlier_answer: str
    after_answer: str
    before_reply: str


def frame_of(prompting: Prompting, vocabulary: Vocabulary) -> Frame:
    def pieces(*roles: str) -> list[str]:
        text = prompting.text([Turn(role, MARK) for role in roles], vocabulary)
        return (text.removeprefix(vocabulary.start_text) if adds_start(vocabulary, prompting) else text).split(MARK)

    opening, *_, before_reply = pieces("user")
    if prompting.style != "chat":
        return Frame(opening, None, "", "", before_reply)
    longer, with_system = pieces("user", "assistant", "user"), pieces("system", "user")
    return Frame(opening, (with_system[0], with_system[1]), longer[-3], longer[-2], before_reply)


def _jinja(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n").replace("\r", "\\r") + '"'


def chat_template(prompting: Prompting, vocabulary: Vocabulary) -> str:
    if prompting.style != "chat":
        frame = frame_of(prompting, vocabulary)
        return f"{{{{ {_jinja(frame.opening)} + messages[-1]['content'] + {_jinja(frame.before_reply)} }}}}"
    own = str(vocabulary.tokenizer.get_chat_template())
    if prompting.system is None:
        return own
    if vocabulary.chat.abilities.system:
        messages = f"[{{'role': 'system', 'content': {_jinja(prompting.system)}}}] + messages"
    else:
        opening = _jinja(prompting.system + "\n\n")
        messages = f"[{{'role': 'user', 'content': {opening} + messages[0]['content']}}] + messages[1:]"
    return f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {messages} %}}{{% endif %}}{own}"


def _go(text: str) -> str:
    """A Modelfile has no escapes, so no quotation mark may appear inside a literal."""
    return (
        "{{ "
        + re.sub(
            r"\\.", lambda escape: "\\x22" if escape[0] == '\\"' else escape[0], json.dumps(text, ensure_ascii=False)
        )
        + " }}"
        if text
        else ""
    )


def modelfile(file_name: str, prompting: Prompting, vocabulary: Vocabulary) -> str:
    frame = frame_of(prompting, vocabulary)
    if frame.around_system is None:
        template = f"{_go(frame.opening)}{{{{ .Prompt }}}}{_go(frame.before_reply)}"
    else:
        template = (
            f"{{{{ if .System }}}}{_go(frame.around_system[0])}{{{{ .System }}}}{_go(frame.around_system[1])}"
            f"{{{{ else }}}}{_go(frame.opening)}{{{{ end }}}}"
            "{{ range $i, $turn := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
            '{{ if eq .Role "user" }}{{ .Content }}'
            f"{{{{ if $last }}}}{_go(frame.before_reply)}{{{{ else }}}}{_go(frame.before_earlier_answer)}{{{{ end }}}}"
            '{{ else if eq .Role "assistant" }}{{ .Content }}'
            f"{{{{ if not $last }}}}{_go(frame.after_answer)}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
        )
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{template}"""']
    # The template falls back to the same system prompt, so one that cannot be quoted is not lost.
    if prompting.style == "chat" and prompting.system and '"' not in prompting.system and "\r" not in prompting.system:
        lines.append(f'SYSTEM """{prompting.system}"""')
    stops = [vocabulary.decode([token]) for token in prompting.stop_tokens]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not re.search(r'["\n\r]', stop)]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1"]) + "\n"
