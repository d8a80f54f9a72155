"""Setting up glibc's allocator for a process that makes and frees gigabytes of tensors, pack after pack."""

import ctypes
import os
import platform
import sys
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
