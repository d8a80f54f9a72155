"""Templates that a config spells out or names. A recipe takes a template as a file, so they are kept in the cache."""

import json
from dataclasses import dataclass

from luthier.recipe.foreign.translation import Translation
from luthier.storage import cache_folder, digest, write_atomically, writing_to_cache

CHATML = """\
{%- for turn in messages -%}
{{- '<|im_start|>' ~ turn['role'] ~ '\\n' ~ turn['content'] ~ '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class Wording:
    """The text before an answer, with `{instruction}` and `{input}` in it."""

    with_input: str
    without_input: str
    default_system: str = ""
    """Precedes the prompt of a row without a system prompt."""
    row_system: str | None = None
    """Precedes the prompt of a row with one, which stands in it as `{system}`. `None` if rows have none."""

    def as_json(self) -> str:
        content = {
            "variables": ["instruction", "input"] if self.row_system is None else ["instruction", "input", "system"],
            "default": "prompt",
            "prompt": self.default_system + self.with_input,
            "prompt_with_instruction": self.default_system + self.without_input,
        }
        if self.row_system is not None:
            content["prompt_with_instruction_input_system"] = self.row_system + self.with_input
            content["prompt_with_instruction_system"] = self.row_system + self.without_input
        return json.dumps(content, indent=2) + "\n"


def stored(config: Translation, text: str, suffix: str) -> str:
    """The path of a file with this text. It is named after the text, so converting again gives the same recipe."""
    path = cache_folder("templates") / f"{digest(text)}{suffix}"
    with writing_to_cache():
        write_atomically(path, text)
    config.remarks.append("data.template is a file in Luthier's cache. To keep or share this recipe, copy that too.")
    return str(path)


def named(config: Translation, key: str) -> str | None:
    """The `data.template` for one of a tool's own chat templates, which mostly copy those of the models."""
    if config.take(key) == "chatml":
        return stored(config, CHATML, ".jinja")
    config.remark(
        key,
        "is replaced by the tokenizer's own chat template, and the tokens differ if the two do. "
        "Check with `luthier inspect`; --template FILE.jinja gives another.",
    )
    return None
