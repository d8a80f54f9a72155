"""The heap of a process that makes and frees gigabytes of tensors: glibc's settings for it, and a quick end."""

import atexit
import ctypes
import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache

TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
"""Aligning a tensor leaves slivers on both sides. Cached, they keep its place from merging with its neighbours when it
is freed, and the heap grows. Huge pages make fresh memory cheaper to touch."""
TUNED = "LUTHIER_HEAP_TUNED"


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, only to fault them in again for the next pack."""
    if _has_glibc():
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 1 << 30)
        mallopt(trim_threshold, (1 << 31) - 1)


def release_freed_memory() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def tuned_environment() -> dict[str, str]:
    """The environment for a new process, with glibc's tunables. The user's own come last, and so win."""
    if TUNED in os.environ or not _has_glibc():
        return dict(os.environ)
    tunables = ":".join(filter(None, [TUNABLES, os.environ.get("GLIBC_TUNABLES")]))
    return {**os.environ, "GLIBC_TUNABLES": tunables, TUNED: "1"}


def restart_with_tuned_heap() -> None:
    """Start the program again with glibc's tunables, which it reads only then. Call this first."""
    if (environment := tuned_environment()) != os.environ:
        with suppress(OSError):  # The process then goes on as it is, in more memory.
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def run_and_exit(program: Callable[[], object]) -> None:
    """Run a process's whole work, and leave its memory to the system. Freeing the libraries' objects takes seconds.

    Threads still finish and exit handlers still run: this one is registered before the libraries' own, so it runs last.
    """
    status: int | str | None = None

    @atexit.register
    def exit_at_once() -> None:
        if isinstance(status, int):
            with suppress(OSError, ValueError, AttributeError):  # Python's own exit deals with a closed stream.
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)

    try:
        program()
        status = 0
    except SystemExit as end:
        status = end.code or 0
        raise
