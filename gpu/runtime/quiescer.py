"""Moments with nothing running, in which code can be loaded and host memory unpinned.

On a GPU those calls wait for every running kernel, and until they return no other thread can
launch. Made beside one long replay, they would stall all the short ones for as long as it lasts.
So a command waits until the device is quiet, while other commands go on. The replaying thread
brings that about as a batch scheduler backfills: it holds a replay back only if that would outlast
all that are running, and so never for much longer than the replay itself takes.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter_ns

_SHORT_NS = 2_000_000
"""A replay of up to this long is held only just before a quiet moment, and no longer than this."""
_LENGTH_NS = 3_000_000
"""A call that takes longer is past its wait for the device, so replays need not wait for it."""


def remaining(expected: int, elapsed: int) -> int:
    """A guess at how much longer a replay runs. One that is late is taken to go on for a while."""
    return max(expected - elapsed, (elapsed - expected) // 2)


class Quiescer:
    def __init__(self) -> None:
        self.wanted = False
        """Whether any command waits for a quiet moment, or has had one and may need more."""
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        """Readable when the replaying thread should make an offer."""
        self._turn = threading.Lock()
        self._waiting: list[tuple[bool, threading.Semaphore]] = []
        """Each with whether it is patient."""
        self._urgent: set[int] = set()
        """The threads whose commands have waited, and not patiently."""
        self._awake = threading.Semaphore(0)
        self._over = threading.Event()
        self._began = 0
        """When the command whose turn it is got a quiet moment, if it has."""

    # The building threads

    def take_turn(self) -> None:
        """One command runs at a time. Any thread may go on with it, within `command`."""
        self._turn.acquire()

    @contextmanager
    def command(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._urgent.discard(threading.get_ident())
            self._give_up_turn()

    def wait(self, *, patient: bool = False) -> None:
        """Lets other commands run until the device is quiet. A `patient` wait holds back no long
        replay. Returns at once if the last quiet moment has time left."""
        if perf_counter_ns() - self._began > _LENGTH_NS // 2:
            if not patient:
                self._urgent.add(threading.get_ident())
            self._waiting.append((patient, begun := threading.Semaphore(0)))
            self._give_up_turn()
            begun.acquire()
            self._began, self.wanted = perf_counter_ns(), True
            self._awake.release()

    def _give_up_turn(self) -> None:
        self._began, self.wanted = 0, bool(self._waiting or self._urgent)
        self._over.set()
        self._turn.release()
        if self.wanted:
            os.eventfd_write(self.wakeup, 1)

    # The replaying thread

    def holds(self, expected: int, held_for: int, busy_for: int) -> bool:
        """Whether a replay should wait. The device is expected to stay `busy_for` without it."""
        if not self.wanted or expected <= busy_for or held_for > expected + _SHORT_NS:
            return False
        if expected > _SHORT_NS:
            return bool(self._urgent or self._began)
        return bool(self._waiting) and not self._turn.locked()

    def offer(self) -> None:
        """Comes while nothing runs. Returns when a waiting command has used the moment."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)
        if self._waiting and self._turn.acquire(blocking=False):
            waiter = min(self._waiting, key=lambda each: each[0])
            self._waiting.remove(waiter)
            self._over.clear()
            waiter[1].release()
            self._awake.acquire()
            self._over.wait(_LENGTH_NS / 1e9)
