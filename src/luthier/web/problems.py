"""Which part of the form an error belongs beside."""

import re
from pathlib import Path
from typing import NamedTuple

from luthier.recipe.loading import anchored
from luthier.recipe.options import TRAIN_OPTIONS
from luthier.web.form import DATA, FIELDS, FOLDED, SECTIONS, Field, Values

RECIPE, START = "Recipe as YAML", "start"
UNUSED_PASTE = 'This text is not the data yet. Press "Use this text", or empty the box.'
FLAGS = {option.path: option.flag for option in TRAIN_OPTIONS}
SECTION_OF = {field: section for section, fields in SECTIONS.items() for field in fields}


class Problem(NamedTuple):
    section: str
    text: str


def _names(field: Field) -> str:
    return "|".join(map(re.escape, filter(None, [field.path, FLAGS.get(field.path)])))


def _same_place(first: str, second: str) -> bool:
    return anchored(first, Path.cwd()) == anchored(second, Path.cwd())


def _with_fields(text: str) -> str:
    """Advice that names a flag is of no use to someone who sees only the form."""
    for path, field in FIELDS.items():
        if path in FLAGS and re.search(rf"(?<![\w-]){FLAGS[path]}(?![\w-])", text):
            fold = f", under More settings, {SECTION_OF[field]}" if SECTION_OF[field] in FOLDED else ""
            text += f'\nHere, {FLAGS[path]} is "{field.label}"{fold}.'
    return text


def locate(message: str, values: Values) -> Problem:
    section, text = _place(message, values)
    return Problem(section, _with_fields(text))


def _place(message: str, values: Values) -> Problem:
    """Luthier's messages begin with their place: a recipe key, a flag, or the file or name that was given."""
    if message == UNUSED_PASTE:
        return Problem("paste", message)
    if "cannot tell which columns" in message or "has no column" in message:
        found = message.partition("\n")[0].partition(" Correct --")[0]
        return Problem("columns", f"{found}\nPick the prompt and the answer column here.")
    if key := re.match(r"recipe: ([\w.]+): (?!no such setting)", message):
        if field := next((each for each in FIELDS.values() if f"{key[1]}.".startswith(f"{each.path}.")), None):
            return Problem(SECTION_OF[field], f"{field.label}: {message[key.end() :]}")
        if key[1] == "teacher" and "--teacher" in message:
            return Problem("Teacher", "These settings need a teacher. Name one, or empty them.")
    if message.startswith(("recipe:", "recipe,")):
        return Problem(RECIPE, message)
    given = [field for path, field in FIELDS.items() if values.get(path) and values[path] != field.empty]
    place = re.split(r"[:,] ", message)[0]
    for field in given:
        names = [name.strip() for name in str(values[field.path]).split(", ")]
        if any(_same_place(place, name) for name in names) or re.match(rf"({_names(field)})\b", message):
            return Problem(SECTION_OF[field], message)
    mentioned = next((field for field in given if re.search(rf"(?<![\w-])({_names(field)})[ =.]", message)), None)
    is_about_data = re.match(r"No data|.*?, (line|row) \d", message)
    return Problem(SECTION_OF[DATA] if is_about_data else SECTION_OF[mentioned] if mentioned else START, message)
