"""Signs that training has broken a model, whatever its loss says. Only what the start did not do counts."""

import zlib
from collections import Counter
from collections.abc import Sequence

from luthier.evaluation.exam import Exam
from luthier.evaluation.sitting import Sitting
from luthier.evaluation.verdict import Reason

FEWEST_ROWS, MOST_ROWS, NEWLY = 3, 0.5, 0.3


def is_repetitive(text: str) -> bool:
    """Whether most of a text's end is one piece again and again."""
    end = text[-240:]
    periods = range(1, len(end) // 4 + 1)
    has_period = any(
        end[-max(4 * size, len(end) // 2) : -size] == end[size - max(4 * size, len(end) // 2) :] for size in periods
    )
    return len(end) >= 12 and (has_period or len(zlib.compress(end.encode(errors="replace"))) < 0.25 * len(end))


def _shares(exam: Exam, sitting: Sitting) -> dict[str, float]:
    rows, labels = list(zip(exam.questions, sitting.answers, sitting.ended, strict=True)), set(exam.labels)
    with_room = [not ended for question, _, ended in rows if question.has_room]
    return {
        "are empty": sum(not answer for _, answer, _ in rows) / len(rows),
        "repeat themselves": sum(is_repetitive(a) and not is_repetitive(q.expected) for q, a, _ in rows) / len(rows),
        "never stop": sum(with_room) / len(with_room) if len(with_room) >= FEWEST_ROWS else 0.0,
        "are none of the labels": sum(answer not in labels for _, answer, _ in rows) / len(rows) if labels else 0.0,
    }


def _commonest(answers: Sequence[str]) -> tuple[str, float]:
    answer, count = Counter(answers).most_common(1)[0]
    return answer, count / len(answers)


def damage(exam: Exam, start: Sitting, tuned: Sitting) -> Reason | None:
    if len(questions := exam.questions) < FEWEST_ROWS:
        return None
    (answer, share), before = _commonest(tuned.answers), _shares(exam.only(start.places), start)
    for sign, rows in _shares(exam, tuned).items():
        if rows >= max(MOST_ROWS, before[sign] + NEWLY):
            return Reason(
                "broken", f"{rows:.0%} of its answers {sign}", example=f", such as {answer!r:.50}" if answer else ""
            )
    due = _commonest([each.expected or str(each.number) for each in questions])[1]
    is_new = _commonest(start.answers)[1] < share or _commonest(start.answers)[0] != answer
    if share >= 0.95 and (share - due) * len(questions) >= FEWEST_ROWS and is_new:
        return Reason("one_answer", f"It gives one answer to {share:.0%} of the rows", example=f": {answer!r:.50}")
    return None
