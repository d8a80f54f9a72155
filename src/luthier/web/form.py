"""Keeping the form's fields in step with the recipe's YAML, and finding the one that an error belongs beside."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from luthier.data.readers.documents import NoRows
from luthier.data.shapes.shape import UnknownColumns
from luthier.errors import InputError, blaming
from luthier.recipe import keys
from luthier.recipe.files import parse_yaml, settings_yaml
from luthier.recipe.keys import InvalidSetting
from luthier.recipe.loading import escape_separator, holds_text, unescape_separator
from luthier.web.fields import (
    ANSWER,
    AUTOMATIC,
    DATA,
    EMPTY,
    ENCODING,
    FIELDS,
    MODEL,
    NAME_LISTS,
    OBJECTIVE,
    PROMPT,
    REJECTED,
    REWARDS,
    SECTION_OF,
    SEPARATORS,
    SOURCES,
    START_FROM,
    TASK,
    TEMPLATE,
    Field,
    Values,
)
from luthier.web.markup import explain

FIRST_YAML = "# Any key of the recipe reference can be set here.\n# The model is chosen by the task unless it is named."


PREFERENCES = ("dpo", "kto", "orpo", "simpo")
OF_ONE_FILE = (TEMPLATE, OBJECTIVE, TASK, ENCODING, *(FIELDS[f"data.{name}"] for name in ("format", "subset", "split")))


def answer_and_rejected(named: str, objective: object) -> list[str]:
    """A recipe names both columns in `data.answer`, and the page has a picker for each."""
    return named.split(",") if objective in PREFERENCES and named.count(",") == 1 else [named, ""]


def _shown(field: Field, settings: Mapping[str, Any]) -> Any:
    if field in (ANSWER, REJECTED):
        named = str(keys.lookup(settings, ["data", "answer"]) or "")
        return answer_and_rejected(named, settings.get("objective"))[field == REJECTED]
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
    reset: Sequence[str] = ()
    """The labels of the fields that were emptied, since they were chosen for other data."""


class Lookups(NamedTuple):
    columns_of: Callable[[str], list[str]] = lambda _: []
    model_of: Callable[[str], str | None] = lambda _: None
    """The model that a run, checkpoint or adapter stands on, unless it is a whole model itself."""


NO_LOOKUPS = Lookups()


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
    named = [name for each in (PROMPT, ANSWER) if (name := _shown(each, settings)) not in ("", *columns)]
    lost = any(part.strip() not in columns for name in named for part in name.split(","))
    outdated = [*([PROMPT, ANSWER] if lost else []), REJECTED, *OF_ONE_FILE]
    return [field for field in outdated if _shown(field, settings) != field.empty]


def _as_settings(edited: Values, settings: Mapping[str, Any]) -> Values:
    """The edits by recipe key. Picking a rejected column asks for an objective that learns from it."""
    chosen, rejected, objective = (edited.get(x.path, _shown(x, settings)) for x in (ANSWER, REJECTED, OBJECTIVE))
    if edited.get(REJECTED.path) and objective not in PREFERENCES:
        edited = edited | {OBJECTIVE.path: (objective := PREFERENCES[0])}
    if not edited.keys().isdisjoint(each.path for each in (ANSWER, REJECTED, OBJECTIVE)):
        is_pair = rejected and objective in PREFERENCES
        edited = edited | {ANSWER.path: f"{chosen},{rejected}" if is_pair else chosen}
    return {path: value for path, value in edited.items() if path != REJECTED.path}


def reconcile(
    text: str, values: Values, settled: Values, lookups: Lookups = NO_LOOKUPS, *, yaml_is_newer: bool = False
) -> Draft:
    """Bring the fields and the YAML into step. What differs from `settled` was edited, and the newer edit wins."""
    settings = settings_in(text)
    edited = {path: value or FIELDS[path].empty for path, value in values.items() if value != settled.get(path)}
    if yaml_is_newer:
        edited = {path: x for path, x in edited.items() if _shown(FIELDS[path], settings) == settled.get(path)}
    outdated = _outdated_by(edited[DATA.path], settings, lookups) if DATA.path in edited else []
    if edited.get(START_FROM.path) and MODEL.path not in edited:
        _write(settings, MODEL.path.split("."), None)
    was_left = edited.get(START_FROM.path) == "" and _shown(START_FROM, settings)
    if was_left and values[MODEL.path] == lookups.model_of(was_left):
        edited = {MODEL.path: values[MODEL.path]} | edited  # It was shown, and is to stay.
    start = edited.get(START_FROM.path, _shown(START_FROM, settings))
    empty = EMPTY | {MODEL.path: (lookups.model_of(start) or f"that of {start}") if start else AUTOMATIC}
    edited = {field.path: field.empty for field in outdated} | edited
    for path, value in _as_settings(edited, settings).items():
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
    typed = {path: value for path, value in edited.items() if path not in (OBJECTIVE.path, REJECTED.path)}
    return Draft(settings, text, shown | typed, [field.label for field in outdated])


RECIPE, START = "Recipe as YAML", "start"
MORE = "To add a second prompt column, open its list again."


class Problem(NamedTuple):
    section: str
    text: str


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
        asked = InputError(error.place, error.cause, f"\nPick the prompt and the answer column here.{other} {MORE}")
        return Problem("columns", explain(asked))
    if isinstance(error, NoRows):
        fix = 'Make rows of it under From documents, or set "Row shape" to text, under More settings.'
        return Problem("data", explain(InputError(error.place, error.cause, fix)))
    if not isinstance(error, InputError) or error.key is None:
        return Problem(START, explain(error))
    if (path := _field_of(error.key)) is None:
        return Problem(RECIPE, explain(error))
    if isinstance(error, InvalidSetting):
        error = InputError(FIELDS[path].label, error.cause, error.fix, others=error.others)
    return Problem(SECTION_OF[path], explain(error))
