"""Rows that are already tokenized."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.rows import BadRow, Drop, Tally, as_text
from luthier.data.samples import Sample, TokenRow
from luthier.data.shapes.shape import Evidence, Fields, Shape, embedded_json, field
from luthier.data.shapes.turns import has_speaker
from luthier.errors import InputError

IGNORED = -100
MASKS = ("completionmask", "assistantmasks", "lossmask", "assistantmask")
Ids = NDArray[np.int64]


def token_ids(value: Any, column: str) -> Ids:
    value = embedded_json(value)
    try:
        ids = np.asarray([] if value is None else value)
    except (ValueError, OverflowError):
        ids = np.asarray(None)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim > 1:
        raise BadRow(f"{column} has the shape {list(ids.shape)}; flatten it into one sequence of token ids")
    if ids.ndim == 0 or (len(ids) and ids.dtype.kind not in "iub"):
        raise BadRow(f"{column} should be a list of whole numbers, but is {value!r:.40}")
    return ids.astype(np.int64)


def _aligned(fields: Fields, column: str | None, ids: Ids) -> Ids | None:
    if column is None or fields.get(column) is None:
        return None
    values = token_ids(fields[column], column)
    if len(values) != len(ids):
        raise BadRow(
            f"{column} has {len(values)} items for {len(ids)} input ids. "
            "If labels continue the input instead of lining up with it, use --format pairs"
        )
    return values


def _labels_continue(evidence: Evidence, inputs: str, labels: str) -> bool:
    pairs = []
    for row in evidence.rows:
        with suppress(BadRow):
            pairs.append((token_ids(row.get(inputs), inputs), token_ids(row.get(labels), labels)))
    pairs = [(ids, targets) for ids, targets in pairs if len(targets)]
    if any(IGNORED in targets for _, targets in pairs) or all(np.array_equal(*pair) for pair in pairs):
        return False
    if not any(np.array_equal(*pair) for pair in pairs) and any(len(ids) != len(targets) for ids, targets in pairs):
        return True
    fix = f"\nSay which: --format pairs if {labels} is the continuation, --format tokens if it is aligned."
    raise InputError(evidence.file, f"cannot tell whether {labels} continues {inputs} or lines up with it.", fix)


def ids_shape(evidence: Evidence, inputs: str) -> Shape:
    labels, attention = evidence.first("labels"), evidence.first("attentionmask")
    mask, form = evidence.first(*MASKS), evidence.settings.format
    if form == "pairs" and labels is None:
        raise InputError(evidence.file, f"--format pairs needs a labels column. Found: {', '.join(evidence.columns)}.")

    def as_pair(fields: Fields, tally: Tally) -> list[Sample]:
        context = token_ids(field(fields, inputs), inputs)
        if (real := _aligned(fields, attention, context)) is not None:
            context = context[real != 0]
        continuation = token_ids(field(fields, str(labels)), str(labels))
        if IGNORED in continuation:
            raise BadRow(f"{labels} holds {IGNORED}, which marks aligned labels; use --format tokens")
        if not len(continuation):
            raise Drop("no answer")
        if not len(context):
            tally.note("The pair has no context, so its first token is not trained")
        weights = np.repeat(np.array([0, 1], np.float32), [len(context), len(continuation)])
        return [TokenRow(np.concatenate([context, continuation]), weights, len(context))]

    def as_aligned(fields: Fields, tally: Tally) -> list[Sample]:
        ids = token_ids(field(fields, inputs), inputs)
        real, trained = _aligned(fields, attention, ids), _aligned(fields, mask, ids)
        real = np.ones(len(ids), bool) if real is None else real != 0
        trained = real if trained is None else real & (trained != 0)
        if (targets := _aligned(fields, labels or "labels", ids)) is not None:
            trained = trained & (targets != IGNORED)
            if len(wrong := np.flatnonzero(trained & (targets != ids))):
                raise BadRow(
                    f"{labels}[{wrong[0]}] is {targets[wrong[0]]}, but aligned labels are {IGNORED} or the input id, "
                    f"{ids[wrong[0]]}. Do not shift them; if they continue the input, use --format pairs"
                )
        return [TokenRow(ids[real], trained[real].astype(np.float32))]

    if labels and (form == "pairs" or (form == "auto" and _labels_continue(evidence, inputs, labels))):
        return Shape("pairs", f"context: {inputs}, continuation: {labels}", [inputs, labels, attention], as_pair)
    description = f"token ids in {inputs}" + (f", trained where {labels or mask} says" if labels or mask else "")
    return Shape("tokens", description, [inputs, labels, attention, mask], as_aligned)


def holds_token_turns(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    if not isinstance(first, dict):
        return isinstance(first[0] if isinstance(first, list) and first else first, int)
    content = first.get("content")
    has_ids = "input_ids" in first or (isinstance(content, list) and all(isinstance(item, int) for item in content))
    return has_ids or (isinstance(content, str) and not any(map(has_speaker, value)))


def _turn_ids(turn: Any, where: str, vocabulary: Vocabulary, tally: Tally) -> Ids:
    if isinstance(turn, dict):
        turn = turn["input_ids"] if turn.get("input_ids") is not None else field(turn, "content")
    if isinstance(turn, str):
        turn = vocabulary.encode(as_text(turn, where, tally))
    return token_ids([turn] if isinstance(turn, int) else turn, where)


def token_turns_shape(evidence: Evidence, column: str) -> Shape:
    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        turns = embedded_json(field(fields, column))
        if not turns:
            raise Drop("no answer")
        if not isinstance(turns, list):
            raise BadRow(f"{column} should be a list, but is {turns!r:.40}")
        turns = [turns] if all(isinstance(turn, int) for turn in turns) else turns
        parts = [_turn_ids(turn, f"{column}[{index}]", evidence.vocabulary, tally) for index, turn in enumerate(turns)]
        ids = np.concatenate(parts)
        return [TokenRow(ids, np.ones(len(ids), np.float32))]

    return Shape("tokens", f"every turn of {column}, joined as they are", [column], convert)
