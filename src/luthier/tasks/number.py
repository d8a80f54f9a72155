"""The answer is, or ends in, the result of a calculation. Results that are more than a number go to math-verify."""

import logging
import re
import threading
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from luthier.tasks.scores import Metric, row_by_row
from luthier.tasks.task import MOSTLY, Answers, Task

NUMBER = re.compile(
    r"""(?<![A-Za-z0-9_.]) (?P<minus>[-\u2212])? [$€£]?
    (?P<amount> (?:\d{1,3}(?:,\d{3})+(?!\d) | \d+) (?:\.\d+)? | \.\d+ )
    (?: (?P<exponent>[eE][-+]?\d{1,3}) (?!\w) | /(?P<divisor>[1-9]\d*) (?!\.?\d) )?""",
    re.VERBOSE,
)
ANNOUNCEMENT = re.compile(r"(?i)\banswer(?: is:?|:) *(.+?)\.?\Z")
AFTER_HASHES = re.compile(r"#### *(?![^\W\d]{2,} \d)(\S.*)")
"""GSM8K's way to give a result. "#### Step 1" is a heading."""
LAST_FORMULA = re.compile(r"\$([^$]*[\\^][^$]*)\$[\s.]*\Z")
UNBOUNDED = re.compile(r"\^.*\^|\^\W*\d{4}|\d{4}\W*!|!.*!|\\(sum|prod|int|binom)")
LONGEST_RESULT = 200


def boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds, which is how a worked solution marks its result."""
    text = re.sub(r"\\boxed +([^\s${}]+)", r"\\boxed{\1}", text.replace("\\fbox{", "\\boxed{"))
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:at].strip()
    return None


def stated_result(text: str) -> str | None:
    """The result of a worked solution, if it is boxed, follows "####" or is announced at the end."""
    if (inside := boxed(text)) is not None:
        return inside
    stated = AFTER_HASHES.search(text) or ANNOUNCEMENT.search(text[-200:].strip())
    return stated[1].strip() if stated else None


def _is_formula(text: str) -> bool:
    has_words = re.search(r"(?<![\\A-Za-z])[A-Za-z]{3}", re.sub(r"\\(text|mbox|begin|end)\w*\{.*?\}", "", text))
    return bool(re.search(r"\\[A-Za-z]|\^", text)) and not has_words


def _plain(text: str) -> str:
    return text.replace("{,}", ",").replace(",\\!", ",").replace("\\$", "$").strip()


def is_one_number(text: str) -> bool:
    return NUMBER.fullmatch(_plain(text)) is not None


def result_of(text: str) -> Decimal | str | None:
    """A number, or a formula in LaTeX: the stated result if there is one, and otherwise the last."""
    stated = stated_result(text)
    part = _plain(text if stated is None else stated)
    if _is_formula(part) or (boxed(text) and not is_one_number(part)):
        return part.strip("$. ")
    if formula := LAST_FORMULA.search(part[-LONGEST_RESULT:]):
        return formula[1]
    numbers = NUMBER.findall(part)
    if not numbers:
        return None
    minus, amount, exponent, divisor = numbers[-1 if stated is None else 0]
    value = Decimal(("-" if minus else "") + amount.replace(",", "") + exponent)
    return value / Decimal(divisor) if divisor else value


@lru_cache(4096)
def _are_equal(given: str, wanted: str) -> bool:
    import math_verify

    # Its time limit is an alarm, which only a main thread can set. Elsewhere, what could take for ever is not tried.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    if max(len(given), len(wanted)) > LONGEST_RESULT or (not seconds and UNBOUNDED.search(given)):
        return False
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    latex = [math_verify.LatexExtractionConfig()]
    parsed = [math_verify.parse(f"\\boxed{{{each}}}", latex, parsing_timeout=seconds) for each in (wanted, given)]
    return bool(math_verify.verify(*parsed, timeout_seconds=seconds))


def same_result(answer: str, expected: str) -> bool:
    """1,000 and 1000.0 are equal, as are \\frac{1}{2} and .5."""
    given, wanted = result_of(answer), result_of(expected)
    if given is None or wanted is None:
        return answer == expected
    if given == wanted or (isinstance(given, Decimal) and isinstance(wanted, Decimal)):
        return given == wanted
    return _are_equal(*(each if isinstance(each, str) else f"{each:f}" for each in (given, wanted)))


def ends_in_result(text: str) -> bool:
    """Not in a date, a time or a code, of which the last digits would say little."""
    last_word = re.split(r"[\s=#({*]|:(?<!\d:)", text.rstrip(" \n.%)}*$"))[-1]
    return boxed(text) is not None or _is_formula(text) or is_one_number(last_word.removeprefix("\\"))


HAS_A_NUMBER = (lambda expected: result_of(expected) is not None, "has a number")


@dataclass(frozen=True)
class Number(Task):
    has_names: bool = False
    """Whether the answers are short phrases such as "Gate 1", of which the number is only a part."""

    kind = "number"
    title = "numbers"
    rank = 60
    metrics = (Metric("number", "The share of right numbers", row_by_row(same_result), needs=HAS_A_NUMBER),)
    has_long_rows = True

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        return answers.share(ends_in_result) >= MOSTLY

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        return None if answers.share(lambda each: result_of(each) is not None) else "no answer has a number."

    @classmethod
    def of(cls, answers: Answers) -> "Number":
        def is_a_name(text: str) -> bool:
            return stated_result(text) is None and not (is_one_number(text) or _is_formula(text)) and len(text) < 20

        return cls(answers.share(is_a_name) > 1 - MOSTLY)

    @property
    def reward(self) -> str:
        return "exact" if self.has_names else "number"


TASK = Number
