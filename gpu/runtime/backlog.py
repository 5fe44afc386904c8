"""Releases that would wait for running kernels, put off until the device is quiet anyway."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

_MOST_BYTES = 1 << 30
_MOST_JOBS = 4096


class Backlog:
    """Only the thread whose turn it is to build uses it, but for `pending`."""

    def __init__(self, wait_until_quiet: Callable[[], None]) -> None:
        self.wait_until_quiet = wait_until_quiet
        self.pending = threading.Event()
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Callable[[], None], size: int = 0) -> None:
        """`size` is about how much memory stays taken until `job` has run."""
        self._jobs.append((job, size))
        self._bytes += size
        self.pending.set()

    def keep_short(self) -> None:
        """Comes before taking more of what the backlog may end up holding."""
        if self._bytes > _MOST_BYTES or len(self._jobs) > _MOST_JOBS:
            self.clear()

    def clear(self, wait: Callable[[], None] | None = None) -> None:
        while self._jobs:
            (wait or self.wait_until_quiet)()
            if self._jobs:  # Another thread may have had a turn meanwhile.
                job, size = self._jobs.popleft()
                self._bytes -= size
                job()
        self.pending.clear()
