"""Training's prompt as a GGUF's chat template. Users' text enters as escaped literals."""

import re

from luthier.data.chat.fallbacks import Abilities
from luthier.data.chat.vocabulary import Vocabulary
from luthier.generation.frames import frame_of
from luthier.generation.prompting import Prompting

# These do in Jinja what luthier.data.chat.fallbacks does for training.
TOOLS_IN_SYSTEM_TURN = r"""
{% if tools %}
  {% set listing = namespace(text="<tools>\n") %}
  {% for tool in tools %}{% set listing.text = listing.text + (tool | tojson) + "\n" %}{% endfor %}
  {% set has_system = messages[0]['role'] == 'system' %}
  {% set opening = messages[0]['content'] + "\n\n" if has_system and messages[0]['content'] else "" %}
  {% set rest = messages[1:] if has_system else messages %}
  {% set messages = [{'role': 'system', 'content': opening + listing.text + "</tools>"}] + rest %}
{% endif %}
"""
CALLS_AS_TEXT = r"""
{% set written = namespace(turns=[], text="") %}
{% for turn in messages %}
  {% if turn['tool_calls'] %}
    {% set written.text = turn['content'] or "" %}
    {% for call in turn['tool_calls'] %}
      {% set given = call['function']['arguments'] %}
      {% set written.text = written.text + ("\n" if written.text else "") + "<tool_call>\n{\"name\": " %}
      {% set written.text = written.text + (call['function']['name'] | tojson) + ", \"arguments\": " %}
      {% set written.text = written.text + (given if given is string else given | tojson) + "}\n</tool_call>" %}
    {% endfor %}
    {% set written.turns = written.turns + [{'role': 'assistant', 'content': written.text}] %}
  {% else %}
    {% set written.turns = written.turns + [turn] %}
  {% endif %}
{% endfor %}
{% set messages = written.turns %}
"""
RESULTS_AS_USER_TURNS = r"""
{% set results = namespace(turns=[], text="") %}
{% for turn in messages %}
  {% if turn['role'] == 'tool' %}
    {% set results.text = results.text + "<tool_response>\n" + turn['content'] + "\n</tool_response>" %}
    {% if loop.last or messages[loop.index0 + 1]['role'] != 'tool' %}
      {% set results.turns = results.turns + [{'role': 'user', 'content': results.text}] %}
      {% set results.text = "" %}
    {% else %}
      {% set results.text = results.text + "\n" %}
    {% endif %}
  {% else %}
    {% set results.turns = results.turns + [turn] %}
  {% endif %}
{% endfor %}
{% set messages = results.turns %}
"""
SYSTEM_IN_USER_TURN = r"""
{% if messages[0]['role'] == 'system' and messages | length > 1 %}
  {% set joined = messages[0]['content'] + "\n\n" + messages[1]['content'] %}
  {% set messages = [{'role': 'user', 'content': joined}] + messages[2:] %}
{% endif %}
"""


def _literal(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n").replace("\r", "\\r") + '"'


def _fallbacks(abilities: Abilities) -> str:
    needed = {
        TOOLS_IN_SYSTEM_TURN: not abilities.tools,
        CALLS_AS_TEXT: not abilities.tool_calls,
        RESULTS_AS_USER_TURNS: not abilities.tool_results,
        SYSTEM_IN_USER_TURN: not abilities.system,
    }
    return "".join(line.strip() for code, is_needed in needed.items() if is_needed for line in code.splitlines())


def chat_template(prompting: Prompting, vocabulary: Vocabulary) -> str:
    if prompting.style != "chat":
        frame = frame_of(prompting, vocabulary)
        return f"{{{{ {_literal(frame.opening)} + messages[-1]['content'] + {_literal(frame.before_reply)} }}}}"
    system = ""
    if prompting.system is not None:
        messages = f"[{{'role': 'system', 'content': {_literal(prompting.system)}}}] + messages"
        system = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = {messages} %}}{{% endif %}}"
    return system + _fallbacks(vocabulary.chat.abilities) + str(vocabulary.tokenizer.get_chat_template())
