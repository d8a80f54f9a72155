"""What a column's values look like, whatever it is called."""

import re
from collections.abc import Sequence
from statistics import median
from typing import Any

WORD = re.compile(r"(?<!\S)[^\w\s]*+[^\W\d_]")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
UNIT = r"°?[^\W\d_]{1,9}(/[^\W\d_]{1,9})?[23]?"
QUANTITY = re.compile(
    rf"[$€£]? ?(?P<sign>[-+\u2212]?)[$€£]?(?P<digits>\d[\d.,'’\s]{{0,30}}?)\s?([$€£%]|(?P<unit>{UNIT}))?"
)
"""A number in any notation, with a sign or a unit."""
PRINTED_BY_PYTHON = re.compile(r"[\[{(\s]+'")
UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
"""Of scripts that put no space between words."""
PHRASE_WORDS, SENTENCE_WORDS, CHARACTERS_COUNTED = 4, 8, 400
THUMBS_UP, THUMBS_DOWN = ("up", "thumbsup", "like", "👍"), ("down", "thumbsdown", "dislike", "👎")
GOOD, BAD = ("good", "positive", "desirable"), ("bad", "negative", "undesirable", "-1.0")
EMOJI_MODIFIERS = "\ufe0f\U0001f3fb\U0001f3fc\U0001f3fd\U0001f3fe\U0001f3ff"


def text_in(value: Any) -> str:
    """All the text inside a value."""
    if isinstance(value, dict | list):
        return " ".join(map(text_in, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def word_count(text: str) -> int:
    """Words in the text's beginning. Numbers and signs do not count."""
    text = text[:CHARACTERS_COUNTED]
    return len(WORD.findall(text)) + len(UNSPACED_LETTER.findall(text)) // 2


def is_a_phrase(text: str) -> bool:
    """Whether it is too long for a column's name. Without spaces, a compound of eight letters is still one word."""
    return word_count(text) >= (SENTENCE_WORDS if text.isalpha() else PHRASE_WORDS)


def typical_words(values: Sequence[Any]) -> float:
    """The median word count of the different values, so that a frequent "n/a" does not hide the rest."""
    texts = set(map(text_in, values))
    return median(map(word_count, texts)) if texts else 0


def is_prose(values: Sequence[Any]) -> bool:
    """Whether the values are sentences, or phrases that mostly differ. Phrases that recur are categories."""
    words = typical_words(values)
    return words >= SENTENCE_WORDS or (words >= PHRASE_WORDS and 2 * len(set(map(text_in, values))) > len(values))


def are_categories(values: Sequence[Any]) -> bool:
    return not is_prose(values) and len(set(map(str, values))) <= max(3, len(values) / 2)


def is_number(value: Any) -> bool:
    return NUMBER.fullmatch(str(value).strip()) is not None


def is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0", "no", "-1")


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0", "yes")


def is_yes_or_no(value: Any) -> bool:
    return is_true(value) or is_false(value)


def thumb_in(value: Any, *, plain_only: bool = False) -> bool | None:
    """Whether it says good or bad. With `plain_only`, words that could also be a text's sentiment do not count."""
    word = "".join(str(value).lower().replace("_", " ").split()).rstrip(f".!{EMOJI_MODIFIERS}")
    if word in THUMBS_UP or word in THUMBS_DOWN:
        return word in THUMBS_UP
    if plain_only:
        return None
    return True if is_true(value) or word in GOOD else False if is_false(value) or word in BAD else None


def is_mark(value: Any) -> bool:
    """Whether the value is a number, even with a decimal comma, or yes or no."""
    return is_number(str(value).replace(",", ".")) or is_yes_or_no(value)


def is_date(value: Any) -> bool:
    """In digits, in any order, perhaps with a time after it."""
    return re.fullmatch(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}([ T]\d.{0,24})?", str(value).strip()) is not None


def is_quantity(value: Any) -> bool:
    found = QUANTITY.fullmatch(str(value).strip())
    return found is not None and re.fullmatch(r"\d+(\D\d{3})*([.,]\d+)?", found["digits"]) is not None


def is_constant(values: Sequence[Any]) -> bool:
    return len(values) > 1 and all(value == values[0] for value in values)


def counts_rows(values: Sequence[Any]) -> bool:
    """Whether the values number the rows, as 7, 8, 9 or q1, q2, q3 do."""
    matches = [re.fullmatch(r"\S*?(\d{1,18})", str(value)[:100]) for value in values]
    numbers = [int(match[1]) for match in matches if match]
    return len(numbers) == len(values) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
