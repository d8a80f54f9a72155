"""Refusals that need no slow import."""

import os
from pathlib import Path

from luthier.display import program
from luthier.errors import InputError, blaming, nearest_neighbour, require
from luthier.prediction.writers import WRITERS
from luthier.recipe import keys
from luthier.recipe.addresses import remote_model
from luthier.recipe.facts import Fact
from luthier.recipe.options import FLAGS
from luthier.recipe.schema import Recipe, Runtime, Source
from luthier.recipe.stages import split_stages


def require_model(name: str, flag: str) -> None:
    path, place = Path(name), f"{flag} {name:.200}".strip()
    try:
        if path.is_file():
            raise InputError(place, "is a file.", "Name the folder that holds config.json and the weights.")
        if path.exists() or not (name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1):
            return
        hint = nearest_neighbour(path) or " Check the path, or give a Hub name as owner/name."
    except OSError as error:
        raise InputError(place, f"cannot be opened ({error.strerror}).") from None
    raise InputError(place, "no such folder.", hint)


def require_new_table(out: Path, *, has_data: bool) -> None:
    if not has_data:
        raise InputError(cause="There is no data to answer.", fix="Name a file.", key="data.sources")
    if out.suffix.lower() not in WRITERS:
        raise InputError(f"--out {out}", "has no suffix that can be written.", f"Use one of: {', '.join(WRITERS)}.")
    if os.path.lexists(out):
        raise InputError(f"--out {out}", "exists already, and is never overwritten.", "Pick a new name.")
    if out.suffix.lower() == ".xlsx":
        require("openpyxl", "Writing .xlsx", "xlsx")


def require_sources(recipe: Recipe) -> None:
    from luthier.data.chat.prompt_template import load_chat_template, load_template
    from luthier.data.sources.files import require_present

    for key, sources in (("data.sources", recipe.data.sources), ("eval.data", recipe.eval.data)):
        with blaming(key):
            for source in sources:
                require_present(source)
    with blaming("data.template"):
        if recipe.data.prompt_template:
            load_template(recipe.data.prompt_template)
        if recipe.data.chat_template:
            load_chat_template(recipe.data.chat_template)


def require_inputs(recipe: Recipe) -> None:
    from luthier.data.sources.files import require_present

    for stage in split_stages(recipe):
        teacher = stage.teacher
        if teacher and teacher.unlabelled and not teacher.answers:
            with blaming("teacher.unlabelled"):
                require_present(Source(path=teacher.unlabelled))
        if not (stage.data.sources or (teacher and (teacher.unlabelled or teacher.answers))):
            raise InputError(
                cause="No data to train on.",
                fix=f"Name a file, for example: {program()} train data.jsonl",
                key="data.sources",
            )
        require_sources(stage)
        for key in keys.with_fact(Fact.MODEL):
            for name in filter(None, keys.values(stage, key)):
                if not (key == "teacher.name" and remote_model(name)):
                    with blaming(key):
                        require_model(name, FLAGS[key])


def runtime_to_try(recipe: Recipe) -> Runtime:
    """For `doctor`, which has a model of its own and one process."""
    usable = ("device", "precision", "matmul", "compile", "activation_checkpointing")
    runtime = Runtime(**{name: getattr(recipe.runtime, name) for name in usable})
    if recipe != Recipe(runtime=runtime):
        names = ", ".join(f"runtime.{name}" for name in usable)
        raise InputError("--set", f"doctor takes only {names}.", "Leave the others out.")
    return runtime
