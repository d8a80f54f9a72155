"""A recipe with stages, and the complete recipe of each."""

from collections.abc import Sequence

from pydantic import ValidationError

from luthier.errors import InputError
from luthier.recipe import keys
from luthier.recipe.addresses import SecretInAddress
from luthier.recipe.facts import Fact
from luthier.recipe.schema import Recipe


def split_stages(recipe: Recipe, origin: str = "recipe") -> list[Recipe]:
    top = recipe.replace(stages=()).model_dump(mode="json", exclude_defaults=True)
    stages = []
    for index, changes in enumerate(recipe.stages):
        place = f"{origin}: stages.{index}"
        fixed = [key for key in keys.with_fact(Fact.WHOLE_RUN) if any(keys.slots(changes, key))]
        if fixed:
            raise InputError(place, f"{fixed[0]} is the same for the whole run.", "Move it to the top.")
        try:
            stages.append(Recipe.model_validate(keys.merge(top, changes)))
        except ValidationError as error:
            raise keys.explain(error, {}, place) from None
        except SecretInAddress as error:
            raise error.explained() from None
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
