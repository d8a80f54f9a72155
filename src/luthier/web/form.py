"""The form's fields, and how they and the recipe's YAML are kept in step."""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import yaml

from luthier.errors import InputError, blaming
from luthier.recipe import keys
from luthier.recipe.files import parse_yaml
from luthier.recipe.loading import escape_separator, holds_text, unescape_separator
from luthier.recipe.schema import DEFAULT_MODEL

Values = dict[str, Any]
"""What the controls show, by recipe key: text, or true or false for a switch. Empty means the default."""


class Field(NamedTuple):
    path: str
    label: str
    hint: str = ""
    """What an empty field stands for."""

    @property
    def choices(self) -> tuple[str, ...]:
        options = get_args(keys.fields()[self.path].annotation)
        return tuple(map(str, options)) if options and all(isinstance(each, str | int) for each in options) else ()

    @property
    def is_switch(self) -> bool:
        return keys.fields()[self.path].annotation is bool

    @property
    def empty(self) -> Any:
        default = keys.fields()[self.path].default
        return default if self.is_switch else str(default) if self.choices or self.path == "model.name" else ""


DATA, MODEL, TEMPLATE = Field("data.sources", "Data"), Field("model.name", "Model"), Field("data.template", "Template")
PROMPT, ANSWER = Field("data.prompt", "Prompt column"), Field("data.answer", "Answer column")
SEPARATORS = (
    Field("data.separators.examples", "Between examples", r"\n####\n"),
    Field("data.separators.answer", "Before the output", r"\n/\n"),
    Field("data.separators.variables", "Between inputs", r"\n-\n"),
)
FOLDED = {
    "Method": (
        Field("method", "Method"),
        Field("runtime.precision", "Precision"),
        Field("quantization.bits", "Bits, with qlora"),
        Field("quantization.type", "4-bit type, with qlora"),
        Field("lora.rank", "LoRA rank", "16"),
        Field("lora.alpha", "LoRA alpha", "twice the rank"),
        Field("lora.dropout", "LoRA dropout", "0"),
        Field("lora.target_modules", "Adapted modules", "all linear layers"),
        Field("lora.modules_to_save", "Fully trained modules", "none"),
    ),
    "Reading the data": (
        Field("data.system", "System prompt", "the rows' own"),
        Field("data.format", "Row shape"),
        Field("data.max_length", "Most tokens in a row", "automatic"),
        Field("data.overlong", "Longer rows"),
        Field("data.subset", "Subset or sheet", "the only one"),
        Field("data.split", "Split", "train"),
        Field("data.bad_rows", "Unreadable rows"),
    ),
    "Batch and schedule": (
        Field("minutes", "Minutes to spend", "no limit"),
        Field("training.epochs", "Epochs", "automatic"),
        Field("training.steps", "Steps", "from the epochs"),
        Field("training.batch_size", "Batch size", "automatic"),
        Field("optimizer.lr", "Learning rate", "automatic"),
        Field("optimizer.schedule", "Schedule"),
        Field("optimizer.warmup", "Warm-up steps", "5% of the run"),
    ),
    "Evaluation and saving": (
        Field("eval.data", "Held-out file", "none"),
        Field("eval.rows", "Rows to hold out", "automatic"),
        Field("eval.every", "Evaluate every", "start and end"),
        Field("checkpoints.every", "Save every", "5 minutes"),
        Field("checkpoints.keep", "Checkpoints to keep", "2"),
        Field("out", "Run folder", "new, in runs/"),
    ),
    "Teacher": (
        Field("teacher.name", "Teacher model or run", "none"),
        Field("teacher.alpha", "Teacher's share", "0.5"),
        Field("teacher.temperature", "Temperature", "1"),
        Field("teacher.cache_top_k", "Top tokens to cache", "no cache"),
    ),
    "Trackers": (
        Field("trackers.tensorboard", "TensorBoard"),
        Field("trackers.wandb.project", "Weights & Biases project", "off"),
    ),
    "Continue earlier work": (Field("model.start_from", "Run, checkpoint or adapter"),),
}
SECTIONS = {"data": (DATA,), "paste": SEPARATORS, "columns": (PROMPT, ANSWER, TEMPLATE), "model": (MODEL,), **FOLDED}
FIELDS = {field.path: field for fields in SECTIONS.values() for field in fields}
EMPTY: Values = {path: field.empty for path, field in FIELDS.items()}
SOURCES, NAME_LISTS = ("data.sources", "eval.data"), ("lora.target_modules", "lora.modules_to_save")
FIRST_YAML = f"# Any key of the recipe reference can be set here.\n# The model is {DEFAULT_MODEL} unless named."


def _shown(field: Field, settings: Mapping[str, Any]) -> Any:
    value = keys.lookup(settings, field.path.split("."))
    if value is None or field.is_switch:
        return field.empty if value is None else value is True
    if field.choices and str(value) not in field.choices:
        return field.empty  # The list cannot show it. It stays in the YAML, where validation finds it.
    if isinstance(value, list):
        return ", ".join(str(each.get("path", "") if isinstance(each, dict) else each) for each in value)
    return escape_separator(str(value)) if field in SEPARATORS else str(value)


def _meant(field: Field, shown: Any) -> Any:
    if field.is_switch or field.path == "data.system":
        return shown
    if field in SEPARATORS:
        return unescape_separator(shown)
    if field.path in NAME_LISTS:
        return shown.replace(",", " ").split()
    if field.path in SOURCES or holds_text(keys.fields()[field.path].annotation):
        return shown if field in (PROMPT, ANSWER) else shown.strip()
    try:
        return parse_yaml(shown, field.label)
    except InputError:
        return shown  # Validation then says what the field should hold.


def _write(settings: dict[str, Any], parts: list[str], value: Any) -> None:
    """Set a nested key. `None` removes it, and any section that this leaves empty."""
    if len(parts) > 1:
        section = settings[parts[0]] if isinstance(settings.get(parts[0]), dict) else {}
        _write(section, parts[1:], value)
        value = section or None
    if value is None:
        settings.pop(parts[0], None)
    else:
        settings[parts[0]] = value


class Draft(NamedTuple):
    settings: dict[str, Any]
    text: str
    values: Values


def reconcile(text: str, values: Values, settled: Values) -> Draft:
    """Bring the fields and the YAML into step. Fields that differ from `settled` were edited, and win."""
    with blaming(""):
        settings = parse_yaml(text, "recipe") or {}
    if not isinstance(settings, dict):
        raise InputError("recipe", "should hold keys with values, such as 'data: train.jsonl'.", key="")
    settings = keys.expand(settings)
    edited = {path: value or FIELDS[path].empty for path, value in values.items() if value != settled.get(path)}
    if DATA.path in edited:  # Column names belong to the file that they were picked for.
        edited = {PROMPT.path: "", ANSWER.path: ""} | edited
    for path, value in edited.items():
        _write(settings, path.split("."), None if value == FIELDS[path].empty else _meant(FIELDS[path], value))
    if edited:
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).strip() if settings else FIRST_YAML
    return Draft(settings, text, {path: _shown(field, settings) for path, field in FIELDS.items()} | edited)
