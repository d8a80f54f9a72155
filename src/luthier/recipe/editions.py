"""The defaults of each release, so that a stored recipe repeats its run after they change.

A recipe's `defaults` names its edition. A released edition is never edited: add another, and raise `LATEST_DEFAULTS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

Kind = Literal["labels", "json", "text"]


@dataclass(frozen=True)
class Regimen:
    """How one kind of answer is trained."""

    wanted_steps: int
    most_epochs: int
    epochs_given_time: int
    """The most that `minutes` is spent on."""
    lora_plus: float = 1.0
    lr_share: float = 1.0
    """With LoRA+, the A matrices' part of the plain learning rate."""
    prompt_noise: float = 0.0


@dataclass(frozen=True)
class Preferring:
    """How an objective on preferences or rewards is trained."""

    lr_share: float
    """Of the supervised learning rate."""
    beta: float = 0.1
    supervised: float = 0.0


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
    regimens: Mapping[Kind, Regimen]
    preferences: Mapping[str, Preferring]
    lr_times_width: float
    steps_per_warmup_step: int
    held_out_rows: int
    held_out_tokens: int
    teacher_temperature: float


_PLAIN = Regimen(wanted_steps=150, most_epochs=5, epochs_given_time=2)
FOR_FEEDBACK = Regimen(wanted_steps=60, most_epochs=3, epochs_given_time=2)
_BEFORE_THE_THIRD = {"data.row_weights": False, "data.detection": "values", "training.replay": 0.0}
_FIRST = Edition(
    settings={**_BEFORE_THE_THIRD, "data.detection": "names"},
    batch_size=8,
    large_batch_size=16,
    many_examples=10_000,
    fewest_steps_per_epoch=16,
    regimens={"labels": _PLAIN, "json": _PLAIN, "text": _PLAIN},
    preferences={
        "dpo": Preferring(0.2),
        "kto": Preferring(0.6),
        "orpo": Preferring(1.0, supervised=1.0),
        "simpo": Preferring(0.2, beta=2.0),
        "grpo": Preferring(0.2, beta=0.0),
    },
    lr_times_width=0.6,
    steps_per_warmup_step=20,
    held_out_rows=100,
    held_out_tokens=16_000,
    teacher_temperature=2.0,
)
_BY_KIND: Mapping[Kind, Regimen] = {
    "labels": Regimen(1800, 8, epochs_given_time=10, lora_plus=32, lr_share=0.35, prompt_noise=0.15),
    "json": Regimen(450, 5, epochs_given_time=5, lora_plus=16, lr_share=0.35),
    "text": _PLAIN,
}
_SECOND = replace(_FIRST, settings=_BEFORE_THE_THIRD, regimens=_BY_KIND, teacher_temperature=1.0)
# Prompt noise can take the "not" out of a question and keep its label.
_THIRD = replace(_SECOND, settings={}, regimens={**_BY_KIND, "labels": replace(_BY_KIND["labels"], prompt_noise=0.0)})
EDITIONS = {1: _FIRST, 2: _SECOND, 3: _THIRD}
LATEST_DEFAULTS = 3
