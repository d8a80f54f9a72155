"""Which part of the form an error belongs beside, by the recipe key that it carries."""

from typing import NamedTuple

from luthier.data.readers.documents import NoRows
from luthier.data.shapes.shape import UnknownColumns
from luthier.errors import InputError
from luthier.recipe import keys
from luthier.recipe.keys import InvalidSetting
from luthier.recipe.options import FLAGS
from luthier.web.form import FIELDS, FOLDED, SECTIONS
from luthier.web.markup import explain

RECIPE, START = "Recipe as YAML", "start"
SECTION_OF = {field.path: section for section, fields in SECTIONS.items() for field in fields}


class Problem(NamedTuple):
    section: str
    text: str


def glossary(fix: str) -> str:
    """What the form calls each flag in a piece of advice."""
    words, lines = {word.strip(".,:;") for word in fix.split()}, ""
    for path in (path for path in FIELDS if FLAGS.get(path) in words):
        fold = f", under More settings, {SECTION_OF[path]}" if SECTION_OF[path] in FOLDED else ""
        lines += f'\nHere, {FLAGS[path]} is "{FIELDS[path].label}"{fold}.'
    return lines


def _field_of(key: str) -> str | None:
    """The form's field for a key, or for a key inside it. A section such as `model` stands for its short form."""
    if key not in keys.fields():
        return None
    if key in keys.SHORT_FORMS:
        key += f".{keys.SHORT_FORMS[key]}"
    return next((path for path in FIELDS if f"{key}.".startswith(f"{path}.")), None)


def locate(error: Exception) -> Problem:
    if isinstance(error, UnknownColumns):
        other = ' Or change "Learn from".' if "--objective" in error.fix else ""
        asked = InputError(error.place, error.cause, f"\nPick the prompt and the answer column here.{other}")
        return Problem("columns", explain(asked))
    if isinstance(error, NoRows):
        fix = 'Make rows of it under From documents, or set "Row shape" to text, under More settings.'
        return Problem("data", explain(InputError(error.place, error.cause, fix)))
    if not isinstance(error, InputError) or error.key is None:
        return Problem(START, explain(error))
    if (path := _field_of(error.key)) is None:
        return Problem(RECIPE, explain(error) + glossary(error.fix))
    if isinstance(error, InvalidSetting):
        error = InputError(FIELDS[path].label, error.cause, error.fix, others=error.others)
    return Problem(SECTION_OF[path], explain(error) + glossary(error.fix))
