"""Gives busy kernels faster code, in the background.

LLVM takes ten times as long to optimize a module as to translate it, and most kernels of a new
pipeline finish at once either way. Both versions come from the same IR and keep the same state
between regions, so one can replace the other even under a running block.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable

from gpu.software.threads import start_thread

PATIENCE_NS = 2_000_000
"""How long a kernel runs, in all, before it asks."""


class Optimizer:
    """A thread that reads the addresses of programs from a pipe, so asking takes no GIL."""

    def __init__(self, optimize: Callable[[int], None]) -> None:
        self._optimize = optimize
        self._requests, self.inbox = os.pipe()
        os.set_blocking(self.inbox, False)
        self._working = threading.Lock()
        atexit.register(self._working.acquire)  # LLVM must not be running while it is torn down
        start_thread("optimizer", self._serve)

    def _serve(self) -> None:
        while request := os.read(self._requests, 8):
            with self._working:
                self._optimize(int.from_bytes(request, sys.byteorder))
