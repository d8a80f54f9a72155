"""The ways in which data says how much of a turn to train."""

import re
from itertools import pairwise
from typing import Any

from luthier.data.rows import BadRow
from luthier.data.samples import Span

SWITCHES = ("train", "training", "trainable", "loss", "label", "loss_mask", "step_loss_mask")
FACTORS = ("weight", "loss_weight", "loss_scale")
MASKS = ("masked",)
RANGES = ("train_detail", "training_detail")
ENDINGS = ("finish_reason", "stop_reason")
WEIGHT_KEYS = frozenset((*SWITCHES, *FACTORS, *MASKS, *ENDINGS))


def is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0", "no", "-1")


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0", "yes")


def is_yes_or_no(value: Any) -> bool:
    return is_true(value) or is_false(value)


def is_cut_short(reason: Any) -> bool:
    """Whether a server's reason for ending an answer is other than that the answer was done."""
    return str(reason).lower().replace("_", "") in ("length", "maxtokens", "maxoutputtokens", "contentfilter")


def weight_factor(value: Any, where: str) -> float:
    try:
        if 0 <= float(value) <= 1e6:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"{where} should be 0, 1 or another positive number, but is {value!r:.40}")


def weight_of(item: dict[str, Any], where: str) -> float:
    """The weight of a turn, or of a part of one."""
    if WEIGHT_KEYS.isdisjoint(item):
        return 1.0
    if any(is_false(item.get(key)) for key in SWITCHES) or any(is_true(item.get(key)) for key in MASKS):
        return 0.0
    if any(is_cut_short(item.get(key)) for key in ENDINGS):
        return 0.0
    weight = 1.0
    for key in FACTORS:
        weight *= 1.0 if item.get(key) is None else weight_factor(item[key], f"{where}.{key}")
    return weight


def _offset(item: Any, key: str) -> int:
    """A range's offset in the content, or -1 if it gives none."""
    whole = re.fullmatch(r"(\d{1,9})(\.0)?", str(item.get(key))) if isinstance(item, dict) else None
    return int(whole[1]) if whole else -1


def weighted_ranges(ranges: Any, content: str, where: str) -> list[Span]:
    """The content cut into parts by Axolotl's ranges, whose ends are inclusive. What no range covers is not trained."""
    spans = []
    for index, item in enumerate(ranges if isinstance(ranges, list) else [ranges]):
        first, last = (_offset(item, key) for key in ("begin_offset", "end_offset"))
        if not (0 <= first <= last and first < len(content)):
            raise BadRow(
                f"{where}[{index}] should have a begin_offset and an end_offset within {len(content)} characters"
            )
        spans.append(Span(first, min(last + 1, len(content)), weight_of(item, f"{where}[{index}]")))
    edges = sorted({0, len(content), *(edge for span in spans for edge in span[:2])})
    return [
        Span(start, end, next((span.weight for span in reversed(spans) if span.start <= start < span.end), 0.0))
        for start, end in pairwise(edges)
    ]
