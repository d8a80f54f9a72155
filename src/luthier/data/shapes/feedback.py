"""Rows of feedback, as pairs or as single answers with a thumb. Each answer is read as a supervised row's would be."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from luthier.data.rows import BadRow, Drop, Row, Tally
from luthier.data.samples import Conversation, Feedback, MarkedText, Sample, Span, Turn
from luthier.data.shapes import names
from luthier.data.shapes.detection import shape_of
from luthier.data.shapes.dialogue import TRANSCRIPT_TURN, as_context, only_last_answer_trained, transcript_turns
from luthier.data.shapes.marks import is_unmarked, thumb_column, without_weights
from luthier.data.shapes.ratings import MOST_ANSWERS, RANKS, SCORES, Ratings, find_ratings, goodness
from luthier.data.shapes.shape import Evidence, Fields, Shape, UnknownColumns, field, has_content, text_field
from luthier.data.shapes.turns import answer_as_turn
from luthier.data.shapes.values import UNSPACED_LETTER, thumb_in

ANSWER = "chosen"
"""The column that each of a row's answers is put into in turn."""
BESIDE_A_PROMPT = (*names.INPUTS, *names.CONTEXTS, *names.SYSTEMS, *names.TOOLS, "history")
UNRATED = "its answer is not rated"
Side = Conversation | MarkedText


def _is_good(fields: Fields, column: str) -> bool:
    if (thumb := thumb_in(field(fields, column))) is None:
        raise BadRow(f"{column} should be true or false, up or down, but is {fields[column]!r:.40}")
    return thumb


def _without(evidence: Evidence, columns: Iterable[str], **settings: Any) -> Evidence:
    rows = [{key: value for key, value in row.items() if key not in set(columns)} for row in evidence.rows]
    return replace(evidence, rows=rows, settings=evidence.settings.replace(**settings))


def _side(inner: Shape, fields: Fields, tally: Tally) -> Side:
    """One answer with its prompt. Only what follows the last question is judged."""
    side, *others = inner.convert(fields, tally)
    if others or not isinstance(side, Side):
        raise BadRow("should have one prompt with an answer")
    if isinstance(side, MarkedText):
        return side
    turns = side.turns
    if (first := next(at for at, turn in enumerate(turns) if turn.role != "system")) == len(turns) - 2:
        *earlier, last = transcript_turns(turns[first].content) or [turns[first]]
        if TRANSCRIPT_TURN.match(turns[first].content) and last.role == "assistant" and last.is_empty:
            turns = [*turns[:first], *earlier, replace(turns[-1], content=turns[-1].content.lstrip())]
    return Conversation(only_last_answer_trained(turns), side.tools)


def _said(turn: Turn) -> Turn:
    return replace(turn, weight=1.0)


def _pair(good: Side, bad: Side) -> Feedback:
    """Whole conversations are compared from the turn at which they part."""
    if not (isinstance(good, Conversation) and isinstance(bad, Conversation)):
        return Feedback((good, bad), (True, False))
    alike = [_said(ours) == _said(theirs) for ours, theirs in zip(good.turns, bad.turns, strict=False)]
    if all(alike):
        raise Drop("its two answers are the same" if len(good.turns) == len(bad.turns) else "one side has no answer")
    parting = alike.index(False)
    if {good.turns[parting].role, bad.turns[parting].role} != {"assistant"}:
        raise Drop("its two sides have different prompts")
    sides = []
    for side in (good, bad):
        is_early = any(turn.role == "user" for turn in side.turns[parting:])
        after = list(map(_said, side.turns[parting:])) if is_early else side.turns[parting:]
        sides.append(Conversation(as_context(side.turns[:parting]) + after, side.tools))
    return Feedback(tuple(sides), (True, False))


def _end_of_common_words(texts: list[str]) -> int:
    """Where two texts part, or the space before that. Scripts without spaces part at any character."""
    common = os.path.commonprefix(texts)  # noqa: RUF071
    words, _, last = common.rpartition(" ")
    return len(common) if UNSPACED_LETTER.search(last) else len(words) or len(common.rpartition("\n")[0])


def _continuations(ratings: Ratings) -> Shape:
    """Two texts that begin alike, as TRL's implicit prompts do. They go through no chat template."""

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        texts = [text_field(fields, column, tally) for column in ratings.columns]
        if texts[0] == texts[1]:
            raise Drop("its two answers are the same")
        if (start := _end_of_common_words(texts)) == 0:
            raise Drop("its two texts do not begin alike, and no column holds a prompt; name it with --prompt")
        return [Feedback(tuple(MarkedText(text, [Span(start, len(text))]) for text in texts), (True, False))]

    return Shape("continuations", f"{ratings.description}, after their common beginning", ratings.columns, convert)


def _first_answer(ratings: Ratings, fields: Fields) -> Fields:
    try:
        best = max(ratings.read(fields), key=lambda rated: rated[1])[0]
    except (BadRow, Drop, ValueError):  # It is reported when its turn comes.
        return {}
    return {ANSWER: str(best) if isinstance(best, int) else best}  # A whole number would pass for a mark.


def _pairs_shape(evidence: Evidence, ratings: Ratings) -> Shape:
    view = _without(evidence, ratings.columns, answer=None, format="preference")
    rows = [row | _first_answer(ratings, whole) for row, whole in zip(view.rows, evidence.rows, strict=True)]
    try:
        inner = shape_of(replace(view, rows=[*rows, *[{ANSWER: ""}] * all(ANSWER not in row for row in rows)]))
    except UnknownColumns as error:
        has_prompt = any(isinstance(view.typical(each), str) and not view.is_bookkeeping(each) for each in view.columns)
        if has_prompt or not ratings.description.startswith("chosen"):
            # The user's file need not have the column that the answers were put into.
            cause, fix = error.cause.replace(f", {ANSWER}.", "."), error.fix.replace(f" --answer {ANSWER}", "")
            raise UnknownColumns(error.place, cause, fix) from None
        return _continuations(ratings)

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        rated, reasons, others, noted = [], [], Tally(), tally.notes.copy()
        for number, (answer, score) in enumerate(sorted(ratings.read(fields), key=lambda each: -each[1])):
            row = fields | {ANSWER: answer_as_turn(answer)}
            try:  # What is noted about a row is counted once.
                rated.append((_side(inner, row, others if number else tally), score))
            except Drop as drop:
                reasons.append(str(drop))
        for note in others.notes.keys() - (tally.notes - noted).keys():
            tally.note(note.replace(ANSWER, "A worse answer", 1) if note.startswith(ANSWER) else note)
        pairs: list[Sample] = []
        for (good, high), (bad, low) in combinations(rated, 2):
            try:
                pairs += [_pair(good, bad)] * (high > low)
            except Drop as drop:
                reasons += [str(drop)] * (high > low)
        if not pairs:
            otherwise = "it has no two answers of which one is better" if rated else UNRATED
            raise Drop(reasons[0] if reasons else otherwise)
        for reason in set(reasons):
            tally.note(f"Part of the row is left out: {reason}")
        return pairs

    prompts = f"prompt: {' + '.join(inner.trained.prompts)}, " if inner.trained.prompts else ""
    trained = inner.trained._replace(answer=ratings.columns[0])
    name = "template" if inner.name == "template" else "preference pairs"
    columns = [*inner.columns, *ratings.columns]
    return Shape(name, prompts + ratings.description, columns, convert, inner.remarks, trained)


def _thumbs_shape(evidence: Evidence, column: str) -> Shape:
    is_forced = evidence.settings.format not in ("auto", "preference")
    inner = shape_of(_without(evidence, [column], **{} if is_forced else {"format": "auto"}))

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        if is_unmarked(evidence, fields.get(column)):
            raise Drop(UNRATED)
        return [Feedback((_side(inner, fields, tally),), (_is_good(fields, column),))]

    name, description = "template" if inner.name == "template" else "thumbs", f"{inner.description}, good if {column}"
    return replace(inner, name=name, description=description, columns=[*inner.columns, column], convert=convert)


def recognise_feedback(evidence: Evidence, *, takes_thumbs: bool) -> Shape:
    if ratings := find_ratings(evidence):
        return without_weights(_pairs_shape(evidence, ratings), evidence)
    if column := thumb_column(evidence):
        if takes_thumbs:
            return without_weights(_thumbs_shape(evidence, column), evidence)
        fix = "Use --objective kto. Or, if each prompt has answers of both kinds, name their column with --answer."
        raise evidence.refusal(f"has no pairs, but single answers that {column} calls good or bad.", fix)
    thumbs = ", or a column label with true and false" if takes_thumbs else ""
    raise evidence.refusal(
        "does not say which answers are better.",
        f"\nIt needs columns chosen and rejected, or answers with scores or a winner{thumbs}. If one column always "
        "holds the better answer and another the worse, name them with --answer BETTER,WORSE. To train on the answers "
        "as they are, leave out --objective.",
    )


def _filled(fields: Fields, wanted: Iterable[str]) -> Fields:
    return {key: value for key, value in fields.items() if names.plain_name(key) in wanted and has_content(value)}


def gathered_by_prompt(evidence: Evidence, rows: Iterable[Row], *, takes_thumbs: bool) -> Iterator[Row] | None:
    """Rows with one rated answer each, as a row for each prompt. `None` if these are other rows."""
    named, thumb = evidence.settings.answer, thumb_column(evidence)
    if find_ratings(evidence) or (thumb and takes_thumbs):
        return None
    answer = evidence.chosen(named, "--answer") if named else evidence.first(*names.ANSWERS)
    if not (answer and (score := thumb or evidence.first(*SCORES, *RANKS))):
        return None
    prompts = list(shape_of(_without(evidence, [score], answer=answer, format="auto")).trained.prompts)

    def item_of(fields: Fields) -> Fields:
        value = float(_is_good(fields, score)) if thumb else goodness(field(fields, score), score)
        text, thoughts = field(fields, answer), _filled(fields, names.REASONING).values()
        if thoughts and isinstance(text, str):
            text = {"role": "assistant", "content": text, "reasoning_content": next(iter(thoughts))}
        return {"answer": text, "score": value}

    def gather() -> Iterator[Row]:
        found: dict[str, Row] = {}
        unrated = []
        for row in rows:
            try:
                if row.problem:
                    raise BadRow(row.problem)
                if is_unmarked(evidence, row.fields.get(score)):
                    unrated.append(row.place)
                    continue
                item = item_of(row.fields)
            except BadRow as error:
                yield Row(row.place, {}, str(error))
                continue
            thoughts = _filled(row.fields, names.REASONING) if isinstance(row.fields[answer], str) else {}
            shared = {key: each for key, each in row.fields.items() if key not in (answer, score, *thoughts)}
            asked = [[shared.get(column) for column in prompts], _filled(shared, BESIDE_A_PROMPT)]
            key = json.dumps(asked, default=str, sort_keys=True)
            items = found.setdefault(key, Row(row.place, shared | {named or "answers": []})).fields[named or "answers"]
            if len(items) < MOST_ANSWERS:
                items.append(item)
            else:
                yield Row(row.place, {}, f"is one more answer to its prompt than the limit of {MOST_ANSWERS}")
        yield from found.values()
        # To be counted as dropped. They come last, since the layout is found from the first rows.
        yield from (Row(place, {named or "answers": []}) for place in unrated)

    return gather()
