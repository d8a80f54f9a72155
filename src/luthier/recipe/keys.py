"""Dotted recipe keys: what exists, how layers merge, and how a validation error is worded."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from luthier.errors import InputError, did_you_mean
from luthier.recipe.options import TRAIN_OPTIONS
from luthier.recipe.schema import Recipe, Section

SHORT_FORMS = {"model": "name", "data": "sources", "teacher": "name"}
NAMES_IN_OTHER_TOOLS = {
    "learning_rate": "optimizer.lr",
    "num_train_epochs": "training.epochs",
    "max_steps": "training.steps",
    "max_seq_length": "data.max_length",
    "r": "lora.rank",
}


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
    """An empty section changes nothing, but an empty mapping of options is a value."""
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
            raise InputError(f"--set {path}: that list has {len(items)} items, counted from 0.")
        items[index] = assign(items[index], rest, value) if rest and isinstance(items[index], dict) else value
        parts, value = parts[:position], items
    for part in reversed(parts):
        value = {part: value}
    return merge(settings, value)


def lookup(settings: Any, parts: list[str]) -> Any:
    for part in parts:
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def explain(error: ValidationError, origins: Mapping[str, str], default_origin: str) -> str:
    """One line per wrong setting, led by the flag or file that it came from."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        known = next((key for key in origins if f"{path}.".startswith(f"{key}.") or key.startswith(f"{path}.")), None)
        place = origins[known] if known and path else ": ".join(filter(None, [default_origin, path]))
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        cause = cause.partition(", unable to parse")[0]
        if problem["type"] == "extra_forbidden":
            outer, dot, inner = str(problem["loc"][-1]).partition(".")
            nested = f" Write it nested, as {outer}: {{{inner}: ...}}"
            cause = f"no such setting.{nested if dot else nearest_key(path)}"
        elif problem["type"] == "model_type":
            cause = f"should hold keys with values, not {problem['input']!r:.60}."
        else:
            cause += "." if isinstance(problem["input"], dict) else f", but is {problem['input']!r:.60}."
        lines.setdefault(place, f"{place}: {cause}")
    return "\n".join(list(lines.values())[:5])
