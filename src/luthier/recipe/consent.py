"""A recipe from elsewhere must not run a Python file, or send rows and a key to a server, unless it is asked to."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from luthier.errors import InputError
from luthier.recipe.options import FLAGS
from luthier.recipe.schema import Recipe, reaches_out
from luthier.recipe.stages import split_stages
from luthier.storage import cache_folder, digest


def _risks(recipe: Recipe) -> Iterator[tuple[str, str]]:
    for stage in split_stages(recipe):
        yield from (("rewards.use", name) for name in stage.rewards.use if reaches_out(name))
        if stage.eval.metric and reaches_out(stage.eval.metric):
            yield "eval.metric", stage.eval.metric
        if stage.teacher and stage.teacher.is_remote and not stage.teacher.answers:
            yield "teacher.name", stage.teacher.name


def _mark(run_id: str, name: str) -> Path:
    return cache_folder("consents") / digest([run_id, name])


def remember_consent(recipe: Recipe, run_id: str) -> None:
    """Let this user resume this run without naming them again."""
    for _, name in _risks(recipe):
        _mark(run_id, name).touch()


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _exactly(name: str) -> str:
    """A function by its file's real path, and anything else as it is."""
    file, _, function = name.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{function}" if file.endswith(".py") and "://" not in name else name


def require_consent(recipe: Recipe, origin: object, given: Iterable[object], run_id: str | None = None) -> None:
    """`given` are the values that the user has set over the stored recipe."""
    risks, typed = list(_risks(recipe)), set(map(_exactly, _texts_in(list(given))))
    for key, name in risks:
        if not (_exactly(name) in typed or (run_id and _mark(run_id, name).exists())):
            names = list(dict.fromkeys(each for other, each in risks if other == key))
            names = list(recipe.rewards.use) or names if key == "rewards.use" else names
            again = " ".join(f"{FLAGS[key]} {shlex.quote(each)}" for each in names)
            if run_id:
                again = "--set " + shlex.quote(f"{key}={names if key == 'rewards.use' else name}")
            does = "sends rows to" if "://" in name else "runs"
            raise InputError(
                origin, f"{key} {does} {name}, which is not done unasked.", f"If you trust it, add: {again}"
            )
