"""Dotted recipe keys: what exists, how layers merge, and how a validation error is worded."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from luthier.errors import InputError, did_you_mean
from luthier.recipe.addresses import SecretInAddress
from luthier.recipe.facts import Fact
from luthier.recipe.options import TRAIN_OPTIONS
from luthier.recipe.schema import Recipe, Section

NAMES_IN_OTHER_TOOLS = {
    "learning_rate": "optimizer.lr",
    "num_train_epochs": "training.epochs",
    "max_steps": "training.steps",
    "max_seq_length": "data.max_length",
    "r": "lora.rank",
}


class InvalidSetting(InputError):
    """The schema refuses a key or its value."""


def section_of(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_of(field.annotation):
            yield from _walk(inner, f"{prefix}{name}.")


@cache
def fields() -> dict[str, FieldInfo]:
    return dict(_walk(Recipe, ""))


def leaves() -> list[str]:
    """The keys that hold values, and not sections."""
    return [key for key, field in fields().items() if not section_of(field.annotation)]


@cache
def with_fact(fact: Fact) -> tuple[str, ...]:
    return tuple(key for key, field in fields().items() if fact in field.metadata)


SHORT_FORMS = dict(key.split(".") for key in with_fact(Fact.SHORT_FORM))
"""By section."""


def slots(settings: Any, key: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each mapping that holds a dotted key, with its last part. A list on the way may give several."""
    name, _, rest = key.partition(".")
    for holder in settings if isinstance(settings, list | tuple) else [settings]:
        if isinstance(holder, dict) and name in holder:
            yield from slots(holder[name], rest) if rest else [(holder, name)]


def values(recipe: Recipe, key: str) -> list[Any]:
    """All that a recipe has under a dotted key."""
    return [holder[name] for holder, name in slots(recipe.model_dump(mode="json"), key)]


def generic(path: str) -> str:
    """A key as the schema knows it: without list positions, and with a stage's keys as top-level ones."""
    parts = [part for part in path.split(".") if not part.isdigit()]
    return ".".join(parts[1:] if parts[:1] == ["stages"] and parts[1:] else parts)


def nearest_key(path: str) -> str:
    parent, _, leaf = generic(path).rpartition(".")
    if leaf in NAMES_IN_OTHER_TOOLS:
        return f" Did you mean {NAMES_IN_OTHER_TOOLS[leaf]}?"
    by_leaf = {option.name: option.path for option in TRAIN_OPTIONS}
    by_leaf = {key.rpartition(".")[2]: key for key in reversed(fields())} | by_leaf
    siblings = {key.rpartition(".")[2]: key for key in fields() if key.rpartition(".")[0] == parent}
    if leaf in by_leaf:
        return f" Did you mean {by_leaf[leaf]}?"
    for choices in (siblings, by_leaf):
        if hint := did_you_mean(leaf, choices):
            return f" Did you mean {choices[hint.split()[-1][:-1]]}?"
    return f" The keys there are: {', '.join(siblings)}." if siblings else ""


def expand(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Write out short forms such as `model: NAME`, so that layers merge key by key."""
    expanded = deepcopy(dict(settings))
    for section, key in SHORT_FORMS.items():
        if isinstance(expanded.get(section), str | list | tuple):
            expanded[section] = {key: expanded[section]}
    for section, key in (("data", "sources"), ("eval", "data")):
        holder = expanded.get(section)
        if isinstance(holder, dict) and holder.get(key) is not None:
            sources = holder[key] if isinstance(holder[key], list | tuple) else [holder[key]]
            holder[key] = [{"path": source} if isinstance(source, str) else source for source in sources]
    return expanded


def _clears(path: str, value: dict[str, Any]) -> bool:
    """Whether a value replaces what is below it. An empty section does not, but empty options do."""
    return not value and path in fields() and not section_of(fields()[path].annotation)


def _merged(base: Mapping[str, Any], layer: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    merged = dict(base)
    for key, value in layer.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict) and not _clears(f"{prefix}{key}", value)
        merged[key] = _merged(merged[key], value, f"{prefix}{key}.") if both else value
    return merged


def merge(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """`layer` over `base`. Settings that only make sense with an overridden one go with it."""
    base, layer = expand(base), expand(layer)
    for section, key, stale in (
        ("training", "epochs", "steps"),
        ("training", "steps", "epochs"),
        ("model", "name", "revision"),
        ("teacher", "name", "answers"),
        ("teacher", "unlabelled", "answers"),
    ):
        old, new = base.get(section, {}), layer.get(section, {})
        overridden = isinstance(old, dict) and isinstance(new, dict) and new.get(key) is not None
        if overridden and (key != "name" or new[key] != old.get(key, new[key])):
            old.pop(stale, None)
    return _merged(base, layer)


def assign(settings: dict[str, Any], path: str, value: Any) -> dict[str, Any]:
    """Set one dotted key. A number in the path is a position in a list."""
    parts = path.split(".")
    position = next((index for index, part in enumerate(parts) if part.isdigit()), None)
    if position is not None and isinstance(items := lookup(expand(settings), parts[:position]), list):
        index, rest = int(parts[position]), ".".join(parts[position + 1 :])
        if index >= len(items):
            raise InputError(f"--set {path}", f"that list has {len(items)} items, counted from 0.")
        items[index] = assign(items[index], rest, value) if rest and isinstance(items[index], dict) else value
        parts, value = parts[:position], items
    for part in reversed(parts):
        value = {part: value}
    return merge(settings, value)


def lookup(settings: Any, parts: list[str]) -> Any:
    for part in parts:
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def _input_error(problem: ErrorDetails, path: str, place: str) -> InputError:
    given = problem["input"]
    if problem["type"] == "extra_forbidden":
        outer, dot, inner = str(problem["loc"][-1]).partition(".")
        fix = f"Write it nested, as {outer}: {{{inner}: ...}}" if dot else nearest_key(path)
        return InvalidSetting(place, "no such setting.", fix, key=generic(path))
    if problem["type"] == "model_type":
        return InvalidSetting(place, f"should hold keys with values, not {given!r:.60}.", key=generic(path))
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    cause = cause.partition(", unable to parse")[0] + ("." if isinstance(given, dict) else f", but is {given!r:.60}.")
    return InvalidSetting(place, cause, key=generic(path))


def explain(error: ValidationError, origins: Mapping[str, str], default_origin: str) -> InputError:
    """An error for the first wrong setting, with the next few. Each is placed at the flag or file that it came from."""
    errors: dict[str, InputError] = {}
    for problem in error.errors():
        path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        known = next((key for key in origins if f"{path}.".startswith(f"{key}.") or key.startswith(f"{path}.")), None)
        place = origins[known] if known and path else ": ".join(filter(None, [default_origin, path]))
        errors.setdefault(place, _input_error(problem, path, place))
    first, *others = list(errors.values())[:5]
    return first.with_others(others)


def validated(settings: dict[str, Any], origins: Mapping[str, str], default_origin: str) -> Recipe:
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise explain(error, origins, default_origin) from None
    except SecretInAddress as error:
        raise error.explained() from None
