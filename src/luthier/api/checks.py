"""Refusals that need no slow import."""

import math
from numbers import Integral, Real
from pathlib import Path

from luthier.display import program
from luthier.errors import InputError, blaming, nearest_neighbour
from luthier.recipe import keys
from luthier.recipe.facts import Fact
from luthier.recipe.options import FLAGS
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages


def require_at_least(least: float, **arguments: object) -> None:
    """Refuse the numbers that the command line would. They must be whole if `least` is."""
    kind, name_of_kind = (Integral, "a whole number") if isinstance(least, int) else (Real, "a number")
    for name, value in arguments.items():
        if not isinstance(value, kind) or isinstance(value, bool) or not least <= float(value) < math.inf:
            raise InputError(name, f"should be {name_of_kind} of at least {least:g}, but is {value!r:.40}.")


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
    for stage in split_stages(recipe):
        if not stage.data.sources:
            raise InputError(
                cause="No data to train on.",
                fix=f"Name a file, for example: {program()} train data.jsonl",
                key="data.sources",
            )
        require_sources(stage)
        for key in keys.with_fact(Fact.MODEL):
            for name in filter(None, keys.values(stage, key)):
                with blaming(key):
                    require_model(name, FLAGS[key])
