"""Reading and writing the YAML or JSON of a recipe."""

import json
import re
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from luthier.errors import InputError, first_line
from luthier.migrations import EDITION_SETTINGS
from luthier.recipe import keys
from luthier.recipe.schema import Recipe

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_VALUES = 200_000


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """It quotes text that the loader would take for a number."""


# PyYAML follows YAML 1.1, where 3e-4 is text.
for _side in (_StrictLoader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def _refuse_expansion(value: Any, place: str) -> None:
    """Refuse YAML whose aliases let a few lines stand for endless or enormous content."""
    pending = [value]
    for _ in range(MAX_CONFIG_VALUES):
        if not pending:
            return
        item = pending.pop()
        pending.extend(item.values() if isinstance(item, dict) else item if isinstance(item, list) else ())
    raise InputError(place, f"holds more than {MAX_CONFIG_VALUES:,} values.", "Remove the aliases that repeat.")


@lru_cache(maxsize=8)  # A run's recipe is read again and again, and PyYAML is slow.
def _parsed(text: str, place: str) -> Any:
    try:
        value = yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{place}{line}", f"{error.problem}.", "Correct the YAML there.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(place, f"is not valid YAML ({first_line(error)}).") from None
    _refuse_expansion(value, place)
    return value


def parse_yaml(text: str, place: str) -> Any:
    return deepcopy(_parsed(text, place))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)} is set twice")
    return dict(pairs)


def read_small_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(path, "is over 1 MB, too large for settings.", "Is this the data file?")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror}).", "Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(path, "is not UTF-8 text.", "Save it as UTF-8.") from None


def read_config(path: Path) -> dict[str, Any]:
    text = read_small_text(path)
    if path.suffix.lower() == ".json":
        try:
            settings = json.loads(text, object_pairs_hook=_unique_keys)
        except (ValueError, RecursionError) as error:
            raise InputError(path, f"is not valid JSON ({first_line(error)}).", "Correct it there.") from None
    else:
        settings = parse_yaml(text, str(path))
    if not isinstance(settings, dict) or not settings:
        raise InputError(path, "holds no settings.", "Expected keys with values, such as 'data: train.jsonl'.")
    return settings


def to_settings(recipe: Recipe, *, complete: bool = True) -> dict[str, Any]:
    """The recipe as a file holds it: every setting, or only those that differ from the defaults."""
    settings = (
        recipe.model_dump(mode="json", exclude_none=True, warnings=False) if complete else recipe.changed_settings()
    )
    everything = recipe.model_dump(mode="json", warnings=False)
    for path in EDITION_SETTINGS[recipe.defaults]:  # Left out, these would be read back as the edition's defaults.
        settings = keys.assign(settings, path, keys.lookup(everything, path.split(".")))
    return {"version": recipe.version, "defaults": recipe.defaults, **settings}


def to_yaml(recipe: Recipe, *, complete: bool = True) -> str:
    return settings_yaml(to_settings(recipe, complete=complete))


def settings_yaml(settings: dict[str, Any]) -> str:
    text = yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    if parse_yaml(text, "recipe") == settings:
        return text
    # Unescaped, some of Unicode's line breaks are read back as spaces.
    return yaml.safe_dump(settings, sort_keys=False, default_style='"')
