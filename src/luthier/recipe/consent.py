"""A recipe file alone never runs code, sends rows to a server or publishes a model.

The schema marks the settings that can, with `NeedsConsent`. In a terminal they must be named again on the command line.
The web page refuses them.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from luthier.errors import InputError
from luthier.recipe import keys
from luthier.recipe.facts import NeedsConsent
from luthier.recipe.options import FLAGS
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.storage import cache_folder, digest


class Risk(NamedTuple):
    key: str
    value: Any
    """One item, if the setting is a list or a mapping."""
    fact: NeedsConsent
    setting: Any
    """All of it."""
    path: str
    """The key as `--set` reaches it."""

    @property
    def deed(self) -> str:
        return self.fact.does.format(self.value if isinstance(self.value, str) else json.dumps(self.value))


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [{key: item} for key, item in value.items()]
    return list(value) if isinstance(value, list | tuple) else [value]


def risks_in(recipe: Recipe) -> Iterator[Risk]:
    facts = [(key, x) for key, field in keys.fields().items() for x in field.metadata if isinstance(x, NeedsConsent)]
    for number, stage in enumerate(split_stages(recipe)):
        own = keys.expand(recipe.stages[number]) if recipe.stages else {}
        for key, fact in facts:
            if key == "teacher.name" and stage.teacher and stage.teacher.answers:
                continue  # It has answered already, and is not asked again.
            for at, setting in enumerate(keys.values(stage, key)):
                is_own = any(keys.slots(own, key))
                path = f"stages.{number}.{key}" if is_own else key.replace("export.", f"export.{at}.")
                yield from (Risk(key, item, fact, setting, path) for item in _items(setting) if fact.when(item))


def _mark(run_id: str, risk: Risk) -> Path:
    return cache_folder("consents") / digest([run_id, risk.value if isinstance(risk.value, str) else risk[:2]])


def remember_consent(recipe: Recipe, run_id: str) -> None:
    """Let this user resume this run without naming them again."""
    for risk in risks_in(recipe):
        _mark(run_id, risk).touch()


def _exactly(value: Any) -> Any:
    """A function by its file's real path, and anything else as it is."""
    file, _, function = str(value).rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{function}" if file.endswith(".py") and "://" not in file else value


def _typed_under(key: str, typed: Iterable[tuple[str, Any]]) -> Iterator[Any]:
    for path, value in typed:
        for part in reversed(keys.generic(path).split(".")):
            value = {part: value}
        stages = value["stages"] if isinstance(value.get("stages"), list) else [value.get("stages")]
        layers = [keys.expand(each) for each in (value, *stages) if isinstance(each, Mapping)]
        for holder, name in keys.slots(layers, key):
            yield from map(_exactly, _items(holder[name]))


def _way_to_name(risk: Risk, *, has_flags: bool) -> str:
    if has_flags and risk.key in FLAGS:
        return " ".join(f"{FLAGS[risk.key]} {shlex.quote(each)}" for each in _items(risk.setting))
    value = risk.setting if isinstance(risk.setting, str) else json.dumps(risk.setting)
    return "--set " + shlex.quote(f"{risk.path}={value}")


def require_consent(
    recipe: Recipe, origin: object, typed: list[tuple[str, Any]], run_id: str | None, *, trains: bool
) -> None:
    """`typed` are the keys and values that the user has set over the file. `resume` gives the run's id."""
    unasked = [
        risk
        for risk in risks_in(recipe)
        if (trains or not risk.fact.only_in_training)
        and _exactly(risk.value) not in list(_typed_under(risk.key, typed))
        and not (run_id and _mark(run_id, risk).exists())
    ]
    if unasked:
        what = " and ".join(dict.fromkeys(f"{risk.key} {risk.deed}" for risk in unasked))
        flags = " ".join(dict.fromkeys(_way_to_name(risk, has_flags=not run_id) for risk in unasked))
        raise InputError(origin, f"{what}, which is not done unasked.", f"If you trust it, add: {flags}")
