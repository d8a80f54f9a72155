"""A recipe as the `luthier train` command that means the same."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from luthier.display import short_path
from luthier.recipe import keys
from luthier.recipe.loading import escape_separator, holds_text, map_paths
from luthier.recipe.options import TRAIN_OPTIONS
from luthier.recipe.schema import Recipe


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value and keys.section_of(keys.fields()[prefix + name].annotation):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _assignment(path: str, value: Any) -> list[str]:
    if "separators." in path:
        value = escape_separator(value)
    as_it_is = isinstance(value, str) and holds_text(keys.fields()[path].annotation)
    return ["--set", f"{path}={value if as_it_is else json.dumps(value, ensure_ascii=False)}"]


def train_command(recipe: Recipe) -> str:
    settings = map_paths(recipe.changed_settings(), short_path)
    if recipe.stages:  # A flag would hold in every stage, but a later --set of the stages stands.
        settings["stages"] = settings.pop("stages")
    options = {option.path: option for option in TRAIN_OPTIONS}
    data, flags, assignments = [], [], []
    for path, value in _leaves(settings):
        option = options.get(path)
        if path == "data.sources" and all(list(each) == ["path"] and each["path"][0] != "-" for each in value):
            data = [source["path"] for source in value]
        elif option and option.kind is bool:
            flags.append(option.flag)
        elif option and isinstance(value, int | option.kind):
            flags += [option.flag, str(int(value) if isinstance(value, float) and value.is_integer() else value)]
        else:
            assignments += _assignment(path, value)
    return shlex.join(["luthier", "train", *data, *flags, *assignments])
