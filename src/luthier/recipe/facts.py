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
class RunsCode:
    """With the values that `when` accepts, a setting can run code from elsewhere. The web page refuses those."""

    when: Callable[[Any], bool] = bool


PASSED_ON = RunsCode(lambda options: any(map(NAMES_CODE.search, options)))
