"""The recipe reference, from the schema: `python -m luthier.recipe.reference > docs/recipe.md`."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from luthier.recipe.keys import fields, section_of
from luthier.recipe.options import FLAGS

INTRODUCTION = """\
# Recipe reference

<!-- Generated from the schema by `python -m luthier.recipe.reference > docs/recipe.md`. Do not edit. -->

A recipe is a YAML or JSON file for `luthier train --config FILE`. Unknown keys are refused. Later layers win:
defaults, the config, flags, then `--set KEY=VALUE`. In a key, a number is a position in a list, as in
`--set stages.0.optimizer.lr=1e-4`. Input paths are looked up beside the recipe, then in the working directory.

`null` means off, or [chosen from the model, the data and the hardware](training.md#defaults).
"""
TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", dict: "mapping", tuple: "list"}
SAME_KEYS_AS = {"eval.data": "data.sources", "teacher.quantization": "quantization"}


def _type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if name := TYPE_NAMES.get(origin or annotation):
        return name
    return " or ".join(_type(choice) for choice in arguments if choice is not type(None)) or "mapping"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if section_of(type(value)):
        return ""
    return f"`{value if isinstance(value, str) and value.isprintable() else json.dumps(value)}`"


def _row(key: str, field: FieldInfo) -> str:
    meaning = " ".join((field.description or "").split()).replace("|", "\\|")
    if key in SAME_KEYS_AS:
        meaning += f" It has the keys of `{SAME_KEYS_AS[key]}`."
    flag = f"`{FLAGS[key]}`" if key in FLAGS else ""
    return f"| `{key}` | {_type(field.annotation)} | {_default(field)} | {flag} | {meaning} |"


def _heading(key: str) -> str:
    return f"`{key.partition('.')[0]}`" if "." in key else "Top level"


def reference() -> str:
    repeats = tuple(f"{key}." for key in SAME_KEYS_AS)
    keys = [
        key
        for key, field in fields().items()
        if not key.startswith(repeats) and (field.description or not section_of(field.annotation))
    ]
    lines = [INTRODUCTION]
    for heading, group in groupby(sorted(keys, key=lambda key: "." in key), _heading):
        lines += [f"## {heading}", "", "| Key | Type | Default | Flag | Meaning |", "|---|---|---|---|---|"]
        lines += [*(_row(key, fields()[key]) for key in group), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
