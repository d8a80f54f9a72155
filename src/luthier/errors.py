"""The endings that users see as a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """The user's input cannot be used. The message names the place, the cause and the fix."""


class RunError(RuntimeError):
    """A run with valid input could not go on."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved its state first."""

    def __init__(self, signal_number: int, run: Path) -> None:
        super().__init__(signal_number, run)
        self.signal_number, self.run = signal_number, run


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def nearest_neighbour(missing: Path) -> str:
    return did_you_mean(missing.name, [each.name for each in missing.parent.glob("*")])


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]


def require(module: str, purpose: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"Install Luthier's '{extra}' extra; in a clone: pip install '.[{extra}]'"
        ) from None
