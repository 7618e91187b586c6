"""Tuning of glibc's allocator for the stock PyTorch modules."""

import ctypes
import os
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # parameters of mallopt
MAX_RETAINED_BYTES = 2_000_000_000


@cache
def retain_freed_memory() -> None:
    """By default each large activation is mapped and unmapped in every step, and page faults take a third of the time.

    The user's own `MALLOC_*` variables take precedence.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)
