"""JSON prompt templates, as alpaca-lora and LLaMA-LoRA Tuner write them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Any

from luthier.errors import InputError
from luthier.recipe.files import read_config, read_small_text


@dataclass(frozen=True)
class PromptTemplate:
    variables: tuple[str, ...]
    prompts: Mapping[str, str]
    """By key: `prompt_with_<name>_<name>` or `default`."""

    def fill(self, values: Mapping[str, str]) -> str:
        given = [name for name in self.variables if values.get(name, "").strip()]
        prompt = self.prompts.get("_".join(["prompt_with", *given]), self.prompts["default"])
        return "".join(text + values.get(name, "") for text, name in self.pieces(prompt))

    @staticmethod
    def pieces(prompt: str) -> list[tuple[str, str]]:
        """Each stretch of fixed text, with the name of the variable after it."""
        return [(text, name or "") for text, name, _, _ in Formatter().parse(prompt)]

    def as_json(self) -> dict[str, Any]:
        default = self.prompts["default"]
        return {"variables": list(self.variables), **self.prompts, "default": "prompt", "prompt": default}


# The prompt of Stanford Alpaca, word for word: models that were trained on it expect exactly this.
_TASK, _REQUEST = (
    "Below is an instruction that describes a task",
    "Write a response that appropriately completes the request.",
)
ALPACA = PromptTemplate(
    ("instruction", "input"),
    {
        "default": f"{_TASK}, paired with an input that provides further context. {_REQUEST}"
        "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "prompt_with_instruction": f"{_TASK}. {_REQUEST}\n\n### Instruction:\n{{instruction}}\n\n### Response:\n",
    },
)


def parse_template(content: Mapping[str, Any], place: str) -> PromptTemplate:
    if "variables" in content:
        variables = content["variables"]
        if not isinstance(variables, list) or not variables or not all(isinstance(name, str) for name in variables):
            raise InputError(place, "variables should be a list of names.")
        if not isinstance(content.get("default"), str) or content["default"] not in content:
            raise InputError(place, "default should name the key that holds the default prompt.")
        prompts = {key: text for key, text in content.items() if key.startswith("prompt_with_")}
        prompts["default"] = content[content["default"]]
    elif "prompt_input" in content and "prompt_no_input" in content:
        variables = ["instruction", "input"]
        prompts = {"default": content["prompt_input"], "prompt_with_instruction": content["prompt_no_input"]}
    else:
        raise InputError(place, "a template needs prompt_input and prompt_no_input, or variables and default.")
    for prompt in prompts.values():
        try:
            names = {name for _, name, _, _ in Formatter().parse(prompt) if name is not None}
        except (ValueError, TypeError):
            raise InputError(place, f"{prompt!r:.50} is not a prompt.", "Write a literal brace twice.") from None
        if unknown := sorted(names - set(variables)):
            raise InputError(place, f"{{{unknown[0]}}} is not one of the variables: {', '.join(variables)}.")
    return PromptTemplate(tuple(variables), prompts)


def load_chat_template(path: str) -> str:
    """A Jinja template's text. Transformers runs it in Jinja's sandbox."""
    template = read_small_text(Path(path))
    if "messages" not in template:
        raise InputError(path, "is not a chat template, since it never reads `messages`.", "Check the file.")
    return template


def load_template(path: str) -> PromptTemplate:
    if path == "alpaca":
        return ALPACA
    if path.endswith(".py"):
        raise InputError(path, "Python templates are not run.", "Write the template as JSON.")
    if not path.lower().endswith(".json") and "{%" in read_small_text(Path(path)):
        raise InputError(path, "looks like a chat template.", "Give it a name that ends in .jinja.")
    return parse_template(read_config(Path(path)), path)
