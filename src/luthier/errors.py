"""The endings that users see as a message instead of a traceback."""

import errno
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


def hub_refusal(error: BaseException, what: str) -> str | None:
    """Why the Hub will not give out a repository that exists, if that is what the error or its cause says."""
    from huggingface_hub.errors import GatedRepoError

    if not any(isinstance(each, GatedRepoError) for each in (error, error.__cause__)):
        return None
    return (
        f"is a gated {what}. Ask for access on its page on the Hub, then put a token of that account "
        "in HF_TOKEN, in the environment or in .env."
    )


def explain_os_error(error: OSError) -> str:
    """A failure to read or write, with its place and what to do."""
    place = f"{error.filename}: " if error.filename else ""
    is_refused = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)
    fix = "Check the permissions." if is_refused else "Check the disk's free space." if is_full else "Check that path."
    return f"{place}{error.strerror or first_line(error)}. {fix}"


def require(module: str, purpose: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"Install Luthier's '{extra}' extra; in a clone: pip install '.[{extra}]'"
        ) from None
