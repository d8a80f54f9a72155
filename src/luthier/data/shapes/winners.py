"""A column that says which of a row's answers won. Its values are read only if they name an answer."""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from luthier.data.rows import BadRow, Drop
from luthier.data.shapes.names import has_word, plain_name
from luthier.data.shapes.shape import Evidence
from luthier.data.shapes.values import is_number
from luthier.errors import InputError

TIES = ("tie", "draw", "equal", "both", "neither", "same")
PLACES = {"first": 0, "left": 0, "second": 1, "right": 1}
MOST_VALUES_SHOWN = 12


def _spelt(value: Any) -> str:
    """A value without the ways in which files differ. A number keeps its sign."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    return f"{float(text):g}" if is_number(text) else re.sub(r"[\s_]", "", text.lower())


def _setting(sides: Mapping[str, list[Any]]) -> str:
    return "--set " + shlex.quote(f"data.winners={json.dumps(sides)}")


class Winners:
    """`answers` has each answer's column under the letter or number that ends its name."""

    def __init__(self, evidence: Evidence, answers: Mapping[str, str], column: str) -> None:
        self.evidence, self.answers, self.column = evidence, answers, column
        self.listed = {
            _spelt(value): "" if name == "tie" else evidence.chosen(name, "data.winners")
            for name, values in evidence.settings.winners.items()
            for value in values
        }
        self.values = sorted(set(map(_spelt, evidence.values(column))))
        unknown = [value for value in evidence.values(column) if self._named_by(_spelt(value)) is None]
        # One number that names no answer shows that the others are points on a scale too. A stray word is a bad row.
        self.is_a_scale = any(is_number(_spelt(each)) for each in unknown) or 2 * len(unknown) > len(evidence.rows)
        self.is_a_scale |= has_word(column, ("strength", "overall")) and any(map(is_number, self.values))

    def _named_by(self, said: str) -> str | None:
        """The winner's column, or nothing for a tie. `None` if the value names neither."""
        if said in self.listed:
            return self.listed[said]
        if plain_name(said).startswith(TIES):
            return ""
        if self.listed:
            return "" if said == "0" else None
        if said in PLACES and len(self.answers) == 2:
            return list(self.answers.values())[PLACES[said]]
        by_name = {plain_name(name): name for name in self.answers.values()}
        end = (
            said
            if is_number(said)
            else re.sub("^(model|response|answer|output|completion|reply)", "", plain_name(said))
        )
        return by_name.get(plain_name(said)) or self.answers.get(end)

    def _readings(self, values: list[str]) -> tuple[str, list[Any], list[Any]] | None:
        """For a scale with two ends: what its low end is called, and the values of each end."""
        if len(self.answers) != 2:
            return None
        if set(values) in ({"0", "1"}, {"0"}):
            return "0", [0], [1]
        if set(values) <= {"false", "true"}:
            return "false", ["false"], ["true"]
        if all(re.fullmatch(r"-?\d", each) for each in values) and any(each[0] == "-" for each in values):
            steps = list(range(1, max(abs(int(each)) for each in values) + 1))
            return "a negative number", [-step for step in steps], steps
        return None

    def _question(self, said: str) -> InputError:
        values, (first, second, *_) = sorted({*self.values, said}), self.answers.values()
        cause = f"cannot tell which answer wins, since {self.column} holds {', '.join(values[:MOST_VALUES_SHOWN])}."
        if reading := self._readings([each for each in values if not plain_name(each).startswith(TIES)]):
            end, low, high = reading
            fix = (
                f"\nIf {end} means that {first} is better: {_setting({first: low, second: high})}"
                f"\nIf it means that {second} is better: {_setting({first: high, second: low})}"
            )
        else:
            form = f"{{{first}: [...], {second}: [...], tie: [...]}}"
            fix = f"List the values with which each answer wins in the setting data.winners, as {form}."
        return InputError(self.evidence.file, cause, fix, key="data.winners")

    def __call__(self, value: Any) -> str:
        """The column of the answer that won."""
        winner = self._named_by(said := _spelt(value))
        if not self.listed and (self.is_a_scale or (winner is None and is_number(said))):
            raise self._question(said)  # Skipping such rows would leave the others read the wrong way round.
        if winner is None:
            known = self.listed or [*self.answers, "tie"]
            raise BadRow(f"{self.column} should be one of {', '.join(known)}, but is {value!r:.40}")
        if not winner:
            raise Drop("a tie")
        return winner
