"""The endings that users see as a message instead of a traceback."""

import errno
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """The user's input cannot be used. As text it reads "place: cause fix"; a lone argument is all of that text.

    `place` is the file, row, flag or name, and `key` the recipe key that led there, if one did; the recipe as a
    whole has the empty key. `others` are further errors that were found at the same time.
    """

    def __init__(
        self, place: object = "", cause: str = "", fix: str = "", *, key: str | None = None, others: Sequence[Self] = ()
    ) -> None:
        place, cause = (str(place), cause) if cause else ("", str(place))
        self.key, self.place, self.cause, self.fix, self.others = key, place, cause, fix.strip(), others
        self._spaced_fix = fix
        text = cause + (f" {fix}" if fix and not fix[0].isspace() else fix)
        super().__init__("\n".join([f"{place}: {text}" if place else text, *map(str, others)]))

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"InputError: {self}"]

    def with_others(self, others: Sequence[Self]) -> Self:
        return type(self)(self.place, self.cause, self._spaced_fix, key=self.key, others=others)


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Give `key` to the block's input errors that name none. A reader does not know which setting named its file."""
    try:
        yield
    except InputError as error:
        error.key = key if error.key is None else error.key
        raise


class RunError(RuntimeError):
    """A run with valid input could not go on."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved its state first."""

    def __init__(self, signal_number: int, run: Path) -> None:
        super().__init__(signal_number, run)
        self.signal_number, self.run = signal_number, run

    def _render_traceback_(self) -> list[str]:
        return [f"Stopped and saved. Go on with: luthier.resume({str(self.run)!r})"]


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def nearest_neighbour(missing: Path) -> str:
    return did_you_mean(missing.name, [each.name for each in missing.parent.glob("*")])


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:300]


def hub_refusal(error: BaseException, place: str, what: str) -> InputError | None:
    """Why a download failed, if the error or its cause shows that neither the name nor the connection is to blame."""
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError

    for each in (error, error.__cause__):
        if isinstance(each, GatedRepoError):
            fix = "Ask for access on its page on the Hub, then put a token of that account in HF_TOKEN"
            return InputError(place, f"is a gated {what}.", f"{fix}, in the environment or in .env.")
        if isinstance(each, OSError) and each.errno in (*REFUSED, *DISK_FULL, errno.ENOTDIR):
            cause = f"cannot be downloaded to {constants.HF_HUB_CACHE} ({each.strerror})."
            return InputError(place, cause, "Set HF_HOME to a folder that you can write to and that has free space.")
    return None


def explain_os_error(error: OSError) -> str:
    """A failure to read or write, with its place and what to do."""
    place = f"{error.filename}: " if error.filename else ""
    fixes = dict.fromkeys(REFUSED, "Check the permissions.")
    fixes |= dict.fromkeys(DISK_FULL, "Check the disk's free space.")
    fix = fixes.get(error.errno or errno.ENOSPC, "Check that path.")  # Some libraries give a full disk no number.
    return f"{place}{error.strerror or first_line(error)}. {fix}"


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(explain_os_error(error)) from error


def require_at_least(least: float, **arguments: object) -> None:
    """Refuse the numbers that the command line would. They must be whole if `least` is."""
    kind, name_of_kind = (Integral, "a whole number") if isinstance(least, int) else (Real, "a number")
    for name, value in arguments.items():
        if not isinstance(value, kind) or isinstance(value, bool) or not least <= float(value) < math.inf:
            raise InputError(name, f"should be {name_of_kind} of at least {least:g}, but is {value!r:.40}.")


def _install_command(extra: str) -> str:
    """From where Luthier itself was installed. Its bare name would fetch a stranger's package from PyPI."""
    import json
    import shlex
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("luthier").read_text("direct_url.json") or "")
        if "dir_info" not in origin:
            commit = origin.get("vcs_info", {}).get("commit_id")
            address = f"git+{origin['url']}@{commit}" if commit else origin["url"]
            return f"pip install {shlex.quote(f'luthier[{extra}] @ {address}')}"
    return f"in the clone, pip install '.[{extra}]'"


def require(module: str, purpose: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        fix = f"Install Luthier's '{extra}' extra: {_install_command(extra)}"
        raise InputError(cause=f"{purpose} needs {error.name}, which is not installed.", fix=fix) from None
