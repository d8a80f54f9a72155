"""The length limits of examples, from the model's context."""

from luthier.errors import InputError
from luthier.model.blueprint import Blueprint
from luthier.recipe.schema import Data

MAX_LENGTH, TEXT_LENGTH = 4096, 1024


def with_lengths(data: Data, blueprint: Blueprint, notices: list[str]) -> Data:
    context = blueprint.context
    if context and data.max_length and data.max_length > context:
        if not blueprint.ropes:
            raise InputError(f"--max-length {data.max_length}: the model has only {context:,} positions. Lower it.")
        if not any(rope.get("factor") for rope in blueprint.ropes):
            notices.append(f"--max-length is beyond the {context:,} positions that the model was trained for.")
    max_length = data.max_length or min(context or MAX_LENGTH, MAX_LENGTH)
    return data.replace(
        max_length=max_length, text_length=min(data.text_length or data.max_length or TEXT_LENGTH, max_length)
    )
