"""The defaults of each release, so that a stored recipe repeats its run after they change.

A recipe's `defaults` names its edition. A released edition is never edited: add another, and raise `LATEST_DEFAULTS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Edition:
    """The numbers in the rules that docs/training.md lists."""

    settings: Mapping[str, Any]
    """By dotted key, each default that differs from the schema's of today."""
    batch_size: int
    large_batch_size: int
    """A short run learns more from more, smaller steps. A long one has steps enough, and shares more in larger ones."""
    many_examples: int
    fewest_steps_per_epoch: int
    wanted_steps: int
    most_epochs: int
    lr_times_width: float
    steps_per_warmup_step: int
    held_out_rows: int
    held_out_tokens: int


_FIRST = Edition(
    settings={"data.detection": "names"},
    batch_size=8,
    large_batch_size=16,
    many_examples=10_000,
    fewest_steps_per_epoch=16,
    wanted_steps=150,
    most_epochs=5,
    lr_times_width=0.6,
    steps_per_warmup_step=20,
    held_out_rows=100,
    held_out_tokens=16_000,
)
EDITIONS = {1: _FIRST, 2: replace(_FIRST, settings={})}
LATEST_DEFAULTS = 2
