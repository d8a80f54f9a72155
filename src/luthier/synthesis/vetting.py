"""Whether a question and its answer are worth training on. Words are compared, and not meanings."""

import re
from functools import cache

WORD = re.compile(r"(?:(?<![\w-])-)?\d+(?:[.,]\d+)*|[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]+")
NEGATION = re.compile(r"\b(no|not|never|cannot|without|none|neither|nor|nothing)\b|n['’]t\b", re.IGNORECASE)
ABOUT_THE_PASSAGE = re.compile(r"\b(th(e|is)|given|provided) (passage|excerpt)\b|\b(in|to) the text\b", re.IGNORECASE)
THOUSANDS = re.compile(r",(?=\d{3}\b)")
ENDING = re.compile("(?<=...)(ing|ed|es|s|e)$")
STEM_LETTERS, SUPPORTED_SHARE = 5, 0.75


NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate("zero one two three four five six seven eight nine ten eleven twelve".split())  # noqa: SIM905
    if word != "one"  # It is mostly a pronoun.
} | {"fifteen": "15", "twenty": "20", "thirty": "30", "forty": "40", "fifty": "50", "sixty": "60", "hundred": "100"}


@cache
def _stop_words() -> frozenset[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return frozenset((ENGLISH_STOP_WORDS - NUMBER_WORDS.keys()) | {"yes", "does", "did", "s", "t"})


def _stems(text: str) -> set[str]:
    words = (NUMBER_WORDS.get(word, word) for word in WORD.findall(text.casefold()) if word not in _stop_words())
    return {THOUSANDS.sub("", x) if x[-1].isdigit() else ENDING.sub("", x)[:STEM_LETTERS] for x in words}


def wording_of(question: str) -> str:
    """The same for two questions that differ only in case, spacing and a sentence's punctuation."""
    return " ".join(re.sub(r"[?!.,;:'\"`’“”？。，]", " ", question.casefold()).split())


def objection(question: str, answer: str, passage: str) -> str | None:
    if ABOUT_THE_PASSAGE.search(f"{question} {answer}"):
        return "it refers to the passage, which the model will not see"
    known, said = _stems(passage), _stems(answer)
    if not (new := said - _stems(question)):
        return "the answer adds nothing that can be checked"
    invents_number = any(word[-1].isdigit() for word in said - known)
    invents_denial = NEGATION.search(answer) and not NEGATION.search(passage)
    if invents_number or invents_denial or len(new & known) < SUPPORTED_SHARE * len(new):
        return "the passage does not support the answer"
    return None
