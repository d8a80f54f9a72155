"""Keeping the libraries' warnings and progress bars out of Luthier's output."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

LIBRARIES = (
    *("transformers", "peft", "huggingface_hub", "bitsandbytes", "accelerate", "torch", "torchao", "kernels"),
    "torch.onnx._internal",  # Torch gives `torch.onnx` a level of its own when it is imported.
)


@contextmanager
def _libraries_imported() -> Iterator[None]:
    """Keep the garbage collector from visiting the libraries' millions of objects, for the call that imports them."""
    collects, freezes = gc.isenabled(), "peft" not in sys.modules and not gc.get_freeze_count()
    gc.disable()
    try:
        import peft  # noqa: F401 (it brings torch and Transformers' models)
    finally:
        if collects:
            gc.enable()
    if freezes:
        gc.freeze()
    try:
        yield
    finally:
        if freezes:
            gc.unfreeze()


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the libraries, unless LUTHIER_VERBOSE is set. Luthier checks for itself what they warn of."""
    if os.environ.get("LUTHIER_VERBOSE"):
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from huggingface_hub.utils import enable_progress_bars
        from transformers.utils import logging as transformers_logging

        levels = {name: logging.getLogger(name).level for name in LIBRARIES}
        had_bars = transformers_logging.is_progress_bar_enabled()
        for name in LIBRARIES:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        transformers_logging.disable_progress_bar()
        if sys.stderr.isatty():
            enable_progress_bars()  # A download can take minutes, and must not look like a hang.
        try:
            with _libraries_imported():
                yield
        finally:
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
            if had_bars:
                transformers_logging.enable_progress_bar()
