"""Recipes that train more than once: in stages, or in the trials of `luthier tune`."""

from collections.abc import Sequence
from typing import get_args

from luthier.errors import InputError
from luthier.recipe import keys
from luthier.recipe.facts import Fact
from luthier.recipe.schema import Recipe, Searchable
from luthier.storage import digest


def split_stages(recipe: Recipe, origin: str = "recipe") -> list[Recipe]:
    top = recipe.replace(stages=()).model_dump(mode="json", exclude_defaults=True)
    stages = []
    for index, changes in enumerate(recipe.stages):
        place = f"{origin}: stages.{index}"
        fixed = [key for key in keys.with_fact(Fact.WHOLE_RUN) if any(keys.slots(changes, key))]
        if fixed:
            raise InputError(place, f"{fixed[0]} is the same for the whole run.", "Move it to the top.")
        stages.append(keys.validated(keys.merge(top, changes), {}, place))
    return stages or [recipe]


def join_stages(recipe: Recipe, stages: Sequence[Recipe]) -> Recipe:
    """The inverse of `split_stages`, for stages whose defaults have been filled in."""
    if not recipe.stages:
        return Recipe.model_validate(stages[0].model_dump(mode="json"))
    recipe = recipe.replace(model=stages[0].model)
    top = recipe.model_dump(mode="json")
    differences = []
    for stage in stages:
        changes = {}
        for section, value in stage.model_dump(mode="json", exclude=set(keys.with_fact(Fact.WHOLE_RUN))).items():
            if isinstance(value, dict) and isinstance(top[section], dict):
                if changed := {key: item for key, item in value.items() if item != top[section][key]}:
                    changes[section] = changed
            elif value != top[section]:
                changes[section] = value
        differences.append(changes)
    return recipe.replace(stages=tuple(differences))


NOISE = "training.prompt_noise"
WITH_LENGTH = ("training.batch_size", "training.epochs")
"""Where the steps are given, these would change how much is trained."""


def with_search(recipe: Recipe) -> Recipe:
    """Search all that the recipe leaves open, unless it names what to search."""
    if recipe.search:
        return recipe
    # Prompt noise can change what a row means, so it is searched only where `search` names it.
    open_keys = [key for key in get_args(Searchable) if key != NOISE and keys.values(recipe, key) == [None]]
    search = tuple(key for key in open_keys if not (recipe.training.steps and key in WITH_LENGTH))
    if not search:
        fix = "Leave out --lr, --batch-size or --epochs, or use luthier train."
        raise InputError(cause="Every setting that is worth a search is given.", fix=fix, key="search")
    return recipe.replace(search=search)


def digest_of(recipe: Recipe) -> str:
    return digest(recipe.replace(out=None).model_dump_json())


def command_digest(recipe: Recipe) -> str:
    """What a job that is started again asks for too, perhaps on other devices or with a later Luthier."""
    return digest(recipe.model_dump_json(exclude_defaults=True, exclude={"out": True, "runtime": {"devices"}}))


def require_timeable(stage: Recipe) -> None:
    if stage.minutes and stage.teacher and stage.teacher.cache_top_k:
        cause = "A teacher's cache is filled before the steps are timed, so it cannot be fitted to --minutes."
        raise InputError(cause=cause, fix="Unset teacher.cache_top_k, or give --steps instead.", key="minutes")


def require_searchable(recipe: Recipe) -> None:
    if not recipe.search:
        return
    obstacles = (
        (not recipe.minutes, "needs a time budget.", "Add --minutes N."),
        (recipe.objective == "grpo", "does not work on rewards.", "Use luthier train --minutes."),
        (recipe.stages, "works on one stage.", "Tune each stage by itself, with --start-from."),
        (recipe.data.stream, "needs the rows stored.", "Leave out --stream, and use --limit for a part of them."),
        (recipe.eval.rows == 0, "needs held-out rows to score the winner on.", "Leave out --eval-rows 0."),
        (recipe.training.steps and "training.epochs" in recipe.search, "cannot vary epochs.", "Leave out --steps."),
        (recipe.optimizer.lr == 0, "needs a learning rate above 0.", "Leave out --lr."),
    )
    for holds, cause, fix in obstacles:
        if holds:
            raise InputError(cause=f"A search {cause}", fix=fix, key="search")
