"""Lets large bodies reuse memory while they keep coming, and returns it when they stop.

Left alone, glibc gives their pages back to the kernel after each request, and faulting them in
again costs more than the rest of the request.
"""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)


def keep_large_blocks() -> None:
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def return_free_blocks() -> None:
    _libc.malloc_trim(0)
