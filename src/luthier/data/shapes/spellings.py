"""One spelling for a column's answers: of a label that is typed in several ways, and of numbers in a local notation."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from luthier.data.rows import ShownCell, Tally, as_text
from luthier.data.samples import Sample
from luthier.data.shapes import names
from luthier.data.shapes.shape import Evidence, Fields, Shape
from luthier.data.shapes.values import QUANTITY, are_categories
from luthier.errors import InputError
from luthier.recipe.resolved import ResolvedData
from luthier.tasks.labels import MOST_NUMBERS, folded_name
from luthier.tasks.regression import RESULT_WORDS, number_in
from luthier.tasks.task import MOSTLY

WHOLE_NUMBER = re.compile(r"\s*(-?\d+)(\.00?)?\s*")
"""One empty cell makes pandas write a column's 1 as 1.0."""
NOTATIONS = {
    point: re.compile(rf"(\d+|[1-9]\d{{0,2}}([{separator}'’\s]\d{{3}})+)([{point}]\d+)?")
    for point, separator in (".,", ",.")
}
"""By the decimal point."""
FORMS = {
    "dot and three": re.compile(r"[1-9]\d{0,2}\.\d{3}"),
    "comma and three": re.compile(r"[1-9]\d{0,2},\d{3}"),
    "hundreds": re.compile(r"\d{3}"),
    "whole": re.compile(r"[\d'’\s]+"),
    "decimal dot": NOTATIONS["."],
    "decimal comma": NOTATIONS[","],
}
"""A number has the first that fits."""
CLASHING_FORMS = (
    ("dot and three", "hundreds"),
    ("dot and three", "decimal comma"),
    ("comma and three", "decimal comma"),
)
FEWEST_GROUPED = 8


def commonest_spellings(
    typed: Iterable[str], known: Iterable[str], fold: Callable[[str], str] = folded_name
) -> dict[str, str]:
    """A name that is typed in several ways gets the one that the model knows, or else the commonest."""
    return {fold(name): name for name in [*(name for name, _ in Counter(typed).most_common()[::-1]), *known]}


def note_respelling(tally: Tally, kind: str, typed: str, usual: str) -> None:
    tally.note(f"A {kind} is typed in several ways, which are read as one", f"{typed!r:.50} as {usual!r:.50}")


def _is_written(column: str) -> bool:
    """Whether its answers are to be learnt to the letter, as far as its name tells."""
    is_an_answer = names.is_known_name(column) or names.has_word(column, names.ANSWER_WORDS)
    return is_an_answer and not names.names_a_class(column)


def _respelt(shape: Shape, column: str, respell: Callable[[str, Tally], str], *, numbers_too: bool = False) -> Shape:
    """A cell that the file stores as a number has no notation, so it is passed on only with `numbers_too`."""

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        if isinstance(fields.get(column), str | int | float if numbers_too else str):
            typed = as_text(fields[column], column, tally)
            fields = fields if (usual := respell(typed, tally)) == typed else fields | {column: usual}
        return shape.convert(fields, tally)

    return replace(shape, convert=convert)


def with_one_spelling(shape: Shape, evidence: Evidence, column: str) -> Shape:
    """The shape, with a label spelt the same in every row and no spaces around it, as for a tag."""
    known = evidence.settings.known_labels if isinstance(evidence.settings, ResolvedData) else ()
    cells = (each for each in evidence.values(column) if isinstance(each, str | int | float))
    typed = [(each if isinstance(each, str) else as_text(each, column, Tally())).strip() for each in cells]

    def fold(label: str) -> str:
        return whole[1] if (whole := WHOLE_NUMBER.fullmatch(label)) else folded_name(label)

    folded, spellings = list(map(fold, typed)), commonest_spellings(typed, known, fold)
    if not (are_categories(folded) or set(folded) & set(map(fold, known))):
        return shape
    numbers_only = _is_written(column)

    def respell(cell: str, tally: Tally) -> str:
        if not (label := cell.strip()) or (numbers_only and not WHOLE_NUMBER.fullmatch(label)):
            return cell
        if label not in known and (usual := spellings.setdefault(fold(label), label)) != label:
            note_respelling(tally, "label", label, usual)
            return usual
        return label

    return _respelt(shape, column, respell, numbers_too=True)


def _decimal_point(digits: Sequence[str]) -> str | None:
    """The one that a column's numbers show. 1,500 and 1.500 show none by themselves."""
    fitting = [[point for point, notation in NOTATIONS.items() if notation.fullmatch(each)] for each in digits]
    if shown := Counter(points[0] for points in fitting if len(points) == 1):
        point, count = shown.most_common(1)[0]
        return point if count >= MOSTLY * shown.total() else None
    # As in 945 and 1.443. Beside hundreds without any decimals, the others would not always have three.
    are_grouped = sum("." in each for each in digits) >= FEWEST_GROUPED and not any("," in each for each in digits)
    lengths = [len(each) for each in digits if each.isdecimal()]
    return "," if are_grouped and max(lengths, default=0) == 3 else None


def _point_by_size(digits: Sequence[str], size: float) -> str | None:
    """The decimal point by which numbers that show none come nearest to that size."""
    doubtful = [
        each for each in digits if FORMS["dot and three"].fullmatch(each) or FORMS["comma and three"].fullmatch(each)
    ]
    if not (size and doubtful) or any(not FORMS["whole"].fullmatch(each) for each in set(digits) - set(doubtful)):
        return None
    distances = {
        point: sum(abs(math.log(float(_plain_number(each, point, "")) / size)) for each in doubtful)
        for point in NOTATIONS
    }
    return min(distances, key=distances.__getitem__)


def _plain_number(cell: str, point: str, unit: str) -> str:
    """As `number_in` reads it. A cell of another form stays as it is."""
    found = QUANTITY.fullmatch(cell.strip())
    if not (found and (found["unit"] or unit) == unit and NOTATIONS[point].fullmatch(found["digits"])):
        return cell
    return "-" * (found["sign"] in ("-", "\u2212")) + re.sub(rf"[^\d{point}]", "", found["digits"]).replace(point, ".")


def _refusing_late_doubt(shape: Shape, column: str, first_digits: Sequence[str]) -> Shape:
    """For a column whose first rows leave its notation open, as those of a sorted file may."""
    examples: dict[str | None, str] = {}

    def note(digits: str) -> None:
        examples.setdefault(next((name for name, form in FORMS.items() if form.fullmatch(digits)), None), digits)

    def check(cell: str, tally: Tally) -> str:
        if found := QUANTITY.fullmatch(cell.strip()):
            note(found["digits"])
        for one, other in () if "decimal dot" in examples else CLASHING_FORMS:
            if one in examples and other in examples:
                cause = (
                    f"{column} has {examples[one]} beside {examples[other]}, which leaves open what the first means."
                )
                fix = "Save the column with nothing between thousands, and any decimals as in 1.5 or 1.1250."
                raise InputError(tally.place, cause, fix)
        return cell

    for digits in first_digits:
        note(digits)
    return _respelt(shape, column, check)


def with_plain_numbers(shape: Shape, evidence: Evidence, column: str) -> Shape:
    """The shape with its scores or measures as plain numbers, if they need the whole column to be read right."""
    cells = [each for each in evidence.values(column) if isinstance(each, str)]
    found = [match for each in cells if (match := QUANTITY.fullmatch(each.strip()))]
    is_asked = evidence.settings.task == "regression"
    are_no_measures = names.names_a_class(column) or not RESULT_WORDS.isdisjoint(names.name_words(column))
    if not found or len(found) < MOSTLY * len(cells) or (are_no_measures and not is_asked):
        return shape
    digits = [each["digits"] for each in found]
    size = evidence.settings.known_size if isinstance(evidence.settings, ResolvedData) else 0.0
    point = "." if isinstance(cells[0], ShownCell) else _decimal_point(digits) or _point_by_size(digits, size)
    # Elsewhere a unit may be part of a label, as in "3 stars", or of an answer that is to be written.
    has_measures = is_asked or (len(set(cells)) > MOST_NUMBERS and not names.is_known_name(column))
    units = {each["unit"] for each in found if each["unit"]}
    unit = units.pop() if has_measures and len(units) == 1 else ""

    def plain(cell: str) -> str:
        return _plain_number(cell, point or ".", unit)

    def is_misread(cell: str) -> bool:
        return number_in(plain(cell)) != number_in(cell)

    if example := next(filter(is_misread, cells), None):
        remark = f"The numbers in {column} are read in one way: {example.strip()} is {plain(example)}."
        shape = _respelt(replace(shape, remarks=(*shape.remarks, remark)), column, lambda cell, _: plain(cell))
    elif point:
        shape = _respelt(shape, column, lambda cell, _: plain(cell) if is_misread(cell) else cell)
    elif all(map(FORMS["comma and three"].fullmatch, digits)):
        reading = f"{digits[0]} is {digits[0].replace(',', '')}. If they mark decimals, save the file with dots"
        shape = replace(shape, remarks=(*shape.remarks, f"The commas in {column} are read as thousands: {reading}."))
    return shape if point or (_is_written(column) and not is_asked) else _refusing_late_doubt(shape, column, digits)
