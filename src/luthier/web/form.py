"""The form's fields: keeping them in step with the recipe's YAML, and finding the one that an error belongs beside."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, get_args

from luthier.data.readers.documents import NoRows
from luthier.data.shapes.shape import UnknownColumns
from luthier.errors import InputError, blaming
from luthier.recipe import keys
from luthier.recipe.files import parse_yaml, settings_yaml
from luthier.recipe.keys import InvalidSetting
from luthier.recipe.loading import escape_separator, holds_text, unescape_separator
from luthier.recipe.options import FLAGS
from luthier.web.markup import explain

Values = dict[str, Any]
"""What the controls show, by recipe key: text, or true or false for a switch. Empty means the default."""
AUTOMATIC = "Automatic, by the task"


class Field(NamedTuple):
    path: str
    label: str
    hint: str = ""
    """What an empty field stands for."""

    @property
    def choices(self) -> tuple[str, ...]:
        if self.path == "objective":  # The recipe takes any text here, and checks it afterwards.
            return tuple(OBJECTIVES)
        options = get_args(keys.fields()[self.path].annotation)
        return tuple(map(str, options)) if options and all(isinstance(each, str | int) for each in options) else ()

    @property
    def is_switch(self) -> bool:
        return keys.fields()[self.path].annotation is bool

    @property
    def empty(self) -> Any:
        default = keys.fields()[self.path].default
        if self.path == "model.name":
            return AUTOMATIC
        return default if self.is_switch else str(default) if self.choices else ""


DATA, MODEL, TEMPLATE = Field("data.sources", "Data"), Field("model.name", "Model"), Field("data.template", "Template")
PROMPT, ANSWER = Field("data.prompt", "Prompt column"), Field("data.answer", "Answer column")
OBJECTIVE, MINUTES = Field("objective", "Learn from"), Field("minutes", "Minutes to spend", "no limit")
START_FROM = Field("model.start_from", "Run, checkpoint or adapter")
REWARDS = Field("rewards.use", "Rewards, one a line", "by the answers")
OBJECTIVES = {
    "sft": "The answers (SFT)",
    "dpo": "Better and worse answers (DPO)",
    "kto": "Good and bad answers (KTO)",
    "orpo": "Better and worse, imitating too (ORPO)",
    "simpo": "Better and worse, by the token (SimPO)",
    "grpo": "Its own tries, rewarded (GRPO)",
}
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
        Field("training.epochs", "Epochs", "automatic"),
        Field("training.steps", "Steps", "from the epochs"),
        Field("training.batch_size", "Batch size", "automatic"),
        Field("optimizer.lr", "Learning rate", "automatic"),
        Field("optimizer.schedule", "Schedule"),
        Field("training.replay", "Share of general examples", "0; 0.1 with tools"),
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
    "Preferences and rewards": (
        REWARDS,
        Field("loss.beta", "Beta", "the objective's own"),
        Field("sampling.samples", "Samples for a prompt", "8"),
        Field("sampling.max_new_tokens", "Most tokens in a sample", "256"),
    ),
    "Teacher": (
        Field("teacher.name", "Teacher model or run", "none"),
        Field("teacher.unlabelled", "File of prompts for it to answer", "none"),
        Field("teacher.on_policy", "Score the student's own answers"),
        Field("teacher.alpha", "Teacher's share", "0.5"),
        Field("teacher.temperature", "Temperature", "1"),
        Field("teacher.cache_top_k", "Top tokens to cache", "no cache"),
    ),
    "Trackers": (
        Field("trackers.tensorboard", "TensorBoard"),
        Field("trackers.wandb.project", "Weights & Biases project", "off"),
    ),
    "Continue earlier work": (START_FROM,),
}
SECTIONS = {
    "data": (DATA,),
    "paste": SEPARATORS,
    "columns": (PROMPT, ANSWER, TEMPLATE),
    "model": (MODEL,),
    "goal": (OBJECTIVE, MINUTES),
    **FOLDED,
}
FIELDS = {field.path: field for fields in SECTIONS.values() for field in fields}
EMPTY: Values = {path: field.empty for path, field in FIELDS.items()}
SOURCES, NAME_LISTS = ("data.sources", "eval.data"), ("lora.target_modules", "lora.modules_to_save")
FIRST_YAML = "# Any key of the recipe reference can be set here.\n# The model is chosen by the task unless it is named."


def _shown(field: Field, settings: Mapping[str, Any]) -> Any:
    value = keys.lookup(settings, field.path.split("."))
    if value is None or field.is_switch:
        return field.empty if value is None else value is True
    if field.choices and str(value) not in field.choices:
        return field.empty  # The list cannot show it. It stays in the YAML, where validation finds it.
    if isinstance(value, list):
        items = (str(each.get("path", "") if isinstance(each, dict) else each) for each in value)
        return ("\n" if field == REWARDS else ", ").join(items)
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
    if field == REWARDS:
        return [line.strip() for line in shown.splitlines() if line.strip()]
    for kind in (int, float):  # As YAML, 010 would be eight.
        with suppress(ValueError):
            return kind(shown)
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
    """The one state, from which the fields, the YAML, the preview and the run all come."""

    settings: dict[str, Any]
    text: str
    values: Values


class Lookups(NamedTuple):
    columns_of: Callable[[str], list[str]] = lambda _: []
    model_of: Callable[[str], str] = lambda _: AUTOMATIC
    """The model that a run, checkpoint or adapter stands on."""


def settings_in(text: str) -> dict[str, Any]:
    with blaming(""):
        settings = parse_yaml(text, "recipe") or {}
    if not isinstance(settings, dict):
        raise InputError("recipe", "should hold keys with values, such as 'data: train.jsonl'.", key="")
    return keys.expand(settings)


def data_in(text: str) -> str:
    return str(_shown(DATA, settings_in(text)))


def _outdated_by(data: str, settings: Mapping[str, Any], lookups: Lookups) -> list[Field]:
    """The choices that were made for other data. A file that is uploaded again has a number in its name."""
    before = _shown(DATA, settings)
    if not before or len({re.sub(r"-\d+(?=\.)", "", name) for name in (before, data)}) == 1:
        return []
    columns = lookups.columns_of(data)
    lost = [each for each in (PROMPT, ANSWER) if _shown(each, settings) not in ("", *columns)]
    return [*([PROMPT, ANSWER] if lost else []), TEMPLATE, OBJECTIVE]


def reconcile(text: str, values: Values, settled: Values, lookups: Lookups = Lookups()) -> Draft:  # noqa: B008
    """Bring the fields and the YAML into step. Fields that differ from `settled` were edited, and win."""
    settings = settings_in(text)
    edited = {path: value or FIELDS[path].empty for path, value in values.items() if value != settled.get(path)}
    outdated = _outdated_by(edited[DATA.path], settings, lookups) if DATA.path in edited else []
    if edited.get(START_FROM.path) and MODEL.path not in edited:
        _write(settings, MODEL.path.split("."), None)
    start = edited.get(START_FROM.path, _shown(START_FROM, settings))
    empty = EMPTY | {MODEL.path: lookups.model_of(start) if start else AUTOMATIC}
    edited = {field.path: field.empty for field in outdated} | edited
    for path, value in edited.items():
        _write(
            settings,
            path.split("."),
            None if value in (empty[path], FIELDS[path].empty) else _meant(FIELDS[path], value),
        )
    if edited:
        text = settings_yaml(settings).strip() if settings else FIRST_YAML
    shown = {path: _shown(field, settings) for path, field in FIELDS.items()}
    if keys.lookup(settings, MODEL.path.split(".")) is None:
        shown[MODEL.path] = empty[MODEL.path]
    return Draft(settings, text, shown | edited)


RECIPE, START = "Recipe as YAML", "start"
SECTION_OF = {field.path: section for section, fields in SECTIONS.items() for field in fields}


class Problem(NamedTuple):
    section: str
    text: str


def glossary(fix: str) -> str:
    """What the form calls each flag in a piece of advice."""
    words, lines = {word.strip(".,:;") for word in fix.split()}, ""
    for path in (path for path in FIELDS if FLAGS.get(path) in words):
        fold = f", under More settings, {SECTION_OF[path]}" if SECTION_OF[path] in FOLDED else ""
        lines += f'\nHere, {FLAGS[path]} is "{FIELDS[path].label}"{fold}.'
    return lines


def _field_of(key: str) -> str | None:
    """The form's field for a key, or for a key inside it. A section such as `model` stands for its short form."""
    if key not in keys.fields():
        return None
    if key in keys.SHORT_FORMS:
        key += f".{keys.SHORT_FORMS[key]}"
    return next((path for path in FIELDS if f"{key}.".startswith(f"{path}.")), None)


def locate(error: Exception) -> Problem:
    if isinstance(error, UnknownColumns):
        other = ' Or change "Learn from".' if "--objective" in error.fix else ""
        asked = InputError(error.place, error.cause, f"\nPick the prompt and the answer column here.{other}")
        return Problem("columns", explain(asked))
    if isinstance(error, NoRows):
        fix = 'Make rows of it under From documents, or set "Row shape" to text, under More settings.'
        return Problem("data", explain(InputError(error.place, error.cause, fix)))
    if not isinstance(error, InputError) or error.key is None:
        return Problem(START, explain(error))
    if (path := _field_of(error.key)) is None:
        return Problem(RECIPE, explain(error) + glossary(error.fix))
    if isinstance(error, InvalidSetting):
        error = InputError(FIELDS[path].label, error.cause, error.fix, others=error.others)
    return Problem(SECTION_OF[path], explain(error) + glossary(error.fix))
