"""Numbers and users' text, as people read them."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
PICTURE = re.compile(r"\[picture ([0-9a-f]{21})\]")
"""How a text refers to a picture, by its key."""
Progress = Callable[[str], None]
"""Takes a line about what is going on."""


def visible(text: str) -> str:
    """The text with control characters written out, so that no row can move the cursor or retitle the window."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def short_path(path: str | Path) -> str:
    return str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)


def quoted_path(path: str | Path) -> str:
    """A path as it is written in a command that the user may paste into a shell."""
    name = short_path(path)
    return shlex.quote(f"./{name}" if name.startswith("-") else name)


def program() -> str:
    """How to start Luthier again. `make demo` runs it from an environment that is not on the PATH."""
    called = sys.argv[0]
    return quoted_path(called) if Path(called).name == "luthier" and not shutil.which("luthier") else "luthier"


def amount(count: float) -> str:
    rounded = float(f"{count:.3g}")  # First, so that 999.6M becomes 1B.
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{count:,.0f}"


def counted(count: float, noun: str) -> str:
    return f"{count:,g} {noun}{'' if count == 1 else 's'}" if count < 1e6 else f"{count:,.0f} {noun}s"


def counting(progress: Progress, what: str, total: int) -> Callable[[int], None]:
    return lambda done: progress(f"{what}: {done:,} of {total:,}")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def file_size(size: float) -> str:
    for unit, name in ((1e3, "kB"), (1e6, "MB")):
        if round(size / unit, 1) < 1000:
            return f"{size / unit:.1f} {name}"
    return gigabytes(size)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def rough_duration(seconds: float) -> str:
    if seconds < 45:
        return "under a minute"
    return f"about {round(seconds / 60)} min" if seconds < 5400 else f"about {float(f'{seconds / 3600:.2g}'):,g} hours"
