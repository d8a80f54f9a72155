"""Facts about settings. They are written on the schema's fields, so that no list of keys is kept anywhere else."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

NAMES_CODE = re.compile(r"^_|implementation|auto_map|quantization_config|megatron|kernel|custom")
"""Keys through which Transformers or PEFT import a module, or fetch a kernel from the Hub."""


class Fact(Enum):
    FIXED = auto()
    """It changes the result, so it cannot change on resume. On a section, this holds for each of its keys."""
    WHOLE_RUN = auto()
    """A stage cannot change it."""
    SHORT_FORM = auto()
    """A plain value in place of its section stands for it, as in `model: NAME`."""
    INPUT = auto()
    """It may be the path of something that is read."""
    MODEL = auto()
    """It names weights."""
    OUTPUT = auto()
    """It is the path of something that is written."""


@dataclass(frozen=True)
class NeedsConsent:
    """With the values that `when` accepts, a setting does what a recipe from elsewhere must not do unasked.

    `when` is given each item of a list or a mapping by itself. See `consent.py`.
    """

    does: str
    """It follows the key in a sentence, and {} stands for the value."""
    when: Callable[[Any], bool] = bool
    only_in_training: bool = False
    """`inspect` does not act on it."""


PASSED_ON = NeedsConsent("can load code through {}", lambda option: any(map(NAMES_CODE.search, option)))
REMOTE_CODE = NeedsConsent("runs the Python files that come with the model")
