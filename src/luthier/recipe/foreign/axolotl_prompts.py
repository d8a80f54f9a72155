"""Axolotl's prompt strategies for instruction data: the columns that each reads, and its prompt."""

from dataclasses import dataclass
from string import Formatter

from luthier.recipe.foreign.templates import Prompt
from luthier.recipe.foreign.translation import Translation

# Models that were trained on these prompts expect them word for word.
TASK = "Below is an instruction that describes a task"
REQUEST = "Write a response that appropriately completes the request."
OPENING_WITH_INPUT = f"{TASK}, paired with an input that provides further context. {REQUEST}"
OPENING_WITHOUT_INPUT = f"{TASK}. {REQUEST}"


@dataclass(frozen=True)
class Style:
    system: str
    with_input: str
    without_input: str

    def prompt(self, *, has_opening: bool = True) -> Prompt:
        if not has_opening:
            return Prompt(self.with_input, self.without_input)
        return Prompt(
            self.system.format(OPENING_WITH_INPUT) + self.with_input,
            self.system.format(OPENING_WITHOUT_INPUT) + self.without_input,
        )


STYLES = {
    "instruct": Style(
        "{}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": Style("SYSTEM: {}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "chatml": Style(
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": Style(
        "<|system|>\n{}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
ALPACA = STYLES["instruct"].prompt()
COLUMNS: dict[str, dict[str, str]] = {
    "alpaca": {},
    "gpteacher": {"instruction": "instruction", "input": "input", "output": "response"},
    "oasst": {"instruction": "INSTRUCTION", "output": "RESPONSE"},
}


def built_in(dataset: Translation, name: str) -> tuple[Prompt, dict[str, str]] | None:
    """The prompt and columns of a type such as `alpaca` or `oasst:chat`, if Luthier can write that prompt."""
    if name in ("alpaca_instruct", "alpaca_instruct.load_no_prompt"):
        return STYLES["instruct"].prompt(has_opening=name == "alpaca_instruct"), {}
    if name == "alpaca_chat.load_no_prompt":
        return STYLES["chat"].prompt(has_opening=False), {}
    if name == "alpaca_chat":
        name = f"alpaca:{dataset.text('conversation', 'chat')}"
    kind, _, style = name.partition(":")
    if kind in COLUMNS and (style or "instruct") in STYLES:
        return STYLES[style or "instruct"].prompt(), COLUMNS[kind]
    return None


def _format(mapping: Translation, key: str, default: str, variables: tuple[str, ...]) -> str:
    text = str(mapping.take(key, default))
    try:
        names = {name for _, name, _, _ in Formatter().parse(text) if name is not None}
    except ValueError:
        raise mapping.refuse(key, "has a brace without its partner.", "Write a literal brace twice.") from None
    if not names <= set(variables):
        allowed = " and ".join(f"{{{name}}}" for name in variables)
        raise mapping.refuse(key, f"may only hold {allowed}.", "Name columns with the field_ keys.")
    return text


def custom(mapping: Translation) -> tuple[Prompt, dict[str, str]]:
    """The prompt and columns of a `type` that is a mapping."""
    columns = {name: mapping.text(f"field_{name}", name) for name in ("instruction", "input", "output", "system")}
    system_format = _format(mapping, "system_format", "{system}", ("system",))
    system = mapping.text("system_prompt")
    default_system = system_format.format(system=system) if system else ""
    prompt = Prompt(
        _format(mapping, "format", "{instruction} {input} ", ("instruction", "input")),
        _format(mapping, "no_input_format", "{instruction} ", ("instruction",)),
        default_system.replace("{", "{{").replace("}", "}}"),
        system_format,
    )
    return prompt, columns
