"""Moments with nothing running, in which memory can be freed and code loaded.

On a GPU those calls wait for every running kernel, and until they return no other thread can
launch. Made beside one long replay, they would stall all the short ones for as long as it lasts.
So the building thread waits until the device is quiet, which the replaying thread arranges.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from gpu.driver.interface import Driver

_LENGTH_NS = 3_000_000
"""A call that takes longer is past its wait for the device, so replays need not wait for it."""
_FIRST_PATIENCE_NS = 2_000_000
_PATIENCE_GROWTH = 16
"""Long replays that always overlap must not keep the builder waiting for ever."""
_WAITING_CALLS = {"free", "unpin", "load_module", "unload_module", "function"}


class Quiescer:
    def __init__(self) -> None:
        self.wanted = False
        self.wakeup = os.eventfd(0)
        """Readable while one is wanted, to wake the replaying thread."""
        self._begun = threading.Semaphore(0)
        self._over = threading.Event()
        self._began = self._gave_up = 0
        self._patience = _FIRST_PATIENCE_NS

    # The building thread

    def wait(self) -> None:
        """Returns at once if the last one has time left."""
        if perf_counter_ns() - self._began > _LENGTH_NS // 2:
            self.end()
            self._patience, self.wanted = _FIRST_PATIENCE_NS, True
            os.eventfd_write(self.wakeup, 1)
            self._begun.acquire()

    def end(self) -> None:
        self._began = 0
        self._over.set()

    # The replaying thread

    def offer(self, oldest_start: int | None, drain: Callable[[int], bool]) -> None:
        """`drain` starts nothing for up to so many nanoseconds, and says if all replays ended."""
        if oldest_start is not None and oldest_start < self._gave_up:
            return  # That one has outlasted a try already.
        if not drain(self._patience):
            self._gave_up = perf_counter_ns()
            self._patience *= _PATIENCE_GROWTH
            return
        os.eventfd_read(self.wakeup)
        self._over.clear()
        self._began, self.wanted = perf_counter_ns(), False
        self._begun.release()
        self._over.wait(_LENGTH_NS / 1e9)


class QuiescingDriver:
    """A driver whose calls that wait for the whole device first wait until it is quiet."""

    def __init__(self, driver: Driver, quiescer: Quiescer) -> None:
        self._driver = driver
        self._quiescer = quiescer

    def __getattr__(self, name: str) -> Any:
        """Runs once a name: any other call becomes the driver's own bound method."""
        member = getattr(self._driver, name)

        def when_quiet(*args: Any) -> Any:
            self._quiescer.wait()
            return member(*args)

        setattr(self, name, when_quiet if name in _WAITING_CALLS else member)
        return getattr(self, name)
