"""The length limits of examples, from the model's context."""

from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData, resolve_data
from luthier.recipe.schema import Data
from luthier.weights.blueprint import Blueprint


def with_lengths(data: Data, blueprint: Blueprint, notices: list[str]) -> ResolvedData:
    context = blueprint.context
    if context and data.max_length and data.max_length > context:
        if not blueprint.ropes:
            cause = f"the model has only {context:,} positions."
            raise InputError(f"--max-length {data.max_length}", cause, "Lower it.", key="data.max_length")
        if not any(rope.get("factor") for rope in blueprint.ropes):
            notices.append(f"--max-length is beyond the {context:,} positions that the model was trained for.")
    return resolve_data(data, context)
