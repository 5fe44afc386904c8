"""Catches what the NVIDIA driver prints for kernels, which it writes to the process's stdout."""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
from contextlib import suppress

_STDOUT = 1
_CAPACITY = 1 << 20


class CaughtStdout:
    """Puts a non-blocking pipe in stdout's place, so that text past its capacity is dropped."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._stream = ctypes.c_void_p.in_dll(self._libc, "stdout")
        if sys.__stdout__ and sys.stdout is sys.__stdout__:
            # Python's own output keeps going where it went.
            sys.__stdout__.flush()
            sys.stdout = os.fdopen(os.dup(_STDOUT), "w", buffering=1)
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress(PermissionError):  # Past the user's quota, a pipe keeps its 64 KiB.
            fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _CAPACITY)
        os.dup2(self._writer, _STDOUT)

    def take(self) -> str:
        os.dup2(self._writer, _STDOUT)  # In case a host program has redirected it since.
        self._libc.fflush(self._stream)
        self._libc.clearerr(self._stream)
        try:
            return os.read(self._reader, _CAPACITY).decode(errors="replace")
        except BlockingIOError:
            return ""
