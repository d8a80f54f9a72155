"""Pictures among tokens. Each is a run of negative ids that spell its key.

Two pictures therefore differ as two texts do, so packs, stored prefixes, hashes and caches need know nothing of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32] | NDArray[np.int64] | Sequence[int]
DIGITS, OPENING, MOST_COLUMNS = 7, 2**30, 2**16
KEY_DIGITS, FEWEST_TOKENS = 3 * DIGITS, 4
"""The first three ids hold seven hexadecimal digits each, and the fourth says which part of the picture this is."""


class PictureSpan(NamedTuple):
    """A picture, or one of the equal tiles that it is cut into."""

    start: int
    end: int
    key: str
    part: int
    columns: int
    """Of the grid that its tokens form."""


def spelt(key: str, part: int, columns: int, length: int) -> NDArray[np.int32]:
    numbers = [int(key[at : at + DIGITS], 16) for at in range(0, KEY_DIGITS, DIGITS)]
    numbers[0] += OPENING
    ids = np.full(length, -1, np.int32)
    ids[:FEWEST_TOKENS] -= np.array([*numbers, part * MOST_COLUMNS + columns], np.int32)
    return ids


def spans_in(tokens: Ids) -> list[PictureSpan]:
    ids = np.asarray(tokens)
    if not len(ids) or ids.min() >= 0:
        return []
    opens = ids < -OPENING
    edges = np.append(np.flatnonzero(opens | (ids >= 0)), len(ids))
    spans = []
    for start in np.flatnonzero(opens).tolist():
        *numbers, place = ((-1 - int(each)) % OPENING for each in ids[start : start + FEWEST_TOKENS])
        key, end = "".join(f"{each:07x}" for each in numbers), int(edges[np.searchsorted(edges, start, "right")])
        spans.append(PictureSpan(start, end, key, *divmod(place, MOST_COLUMNS)))
    return spans


def _is_inside(tokens: Ids, place: int) -> bool:
    return place < len(tokens) and -OPENING <= tokens[place] < 0


def before_picture(tokens: Ids, place: int) -> int:
    """The place, or the start of the picture that it would cut."""
    while _is_inside(tokens, place):
        place -= 1
    return place


def after_picture(tokens: Ids, place: int) -> int:
    while _is_inside(tokens, place):
        place += 1
    return place


def tokens_ahead(spans: Sequence[PictureSpan], size: int) -> NDArray[np.int64]:
    """For each token, how many more its own picture has."""
    ahead = np.zeros(size, np.int64)
    for span in spans:
        ahead[span.start : span.end] = np.arange(span.end - span.start)[::-1]
    return ahead


def grid_positions(spans: Sequence[PictureSpan], positions: NDArray[np.int64], ends: Ids) -> NDArray[np.int64]:
    """[3, tokens]: time, row and column, as M-RoPE counts them. `ends` says where each token's descendants end."""
    found = np.tile(positions, (3, 1))
    for start, end, _, _, columns in spans:
        rows_and_columns = np.stack(np.divmod(np.arange(end - start), columns))
        found[:, start:end] = found[0, start]
        found[1:, start:end] += rows_and_columns
        found[:, end : ends[start]] += rows_and_columns.max() + 1 - (end - start)
    return found
