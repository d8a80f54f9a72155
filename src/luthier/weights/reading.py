"""Reading weights that are converted as they load, without mapping their files.

Transformers keeps every file mapped until the last tensor is loaded, so the whole checkpoint would count as resident
beside the converted model. It has no setting for this.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from safetensors import safe_open
from transformers import modeling_utils

_converts = ContextVar("converts", default=False)


def _open(*arguments: Any, **options: Any) -> Any:
    if _converts.get() and options.get("backend") == "mmap":
        options["backend"] = "pread"
    return safe_open(*arguments, **options)


modeling_utils.safe_open = _open


@contextmanager
def unmapped(wanted: bool) -> Iterator[None]:
    before = _converts.set(wanted)
    try:
        yield
    finally:
        _converts.reset(before)
