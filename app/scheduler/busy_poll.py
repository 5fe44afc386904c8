"""Keeps the event loop from sleeping for a moment. Waking a core costs more than a small replay."""

from __future__ import annotations

import asyncio
import os
from time import perf_counter_ns

_LENGTH_NS = 250_000
"""Enough for a small replay's result, and then for its client's next request."""
_FEWEST_CORES = 4
"""With fewer, the worker or the client needs the core that we would be holding."""


class BusyPoll:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until = 0

    @classmethod
    def if_affordable(cls) -> BusyPoll | None:
        return cls() if len(os.sched_getaffinity(0)) >= _FEWEST_CORES else None

    def keep(self) -> None:
        if not self._until:
            self._loop.call_soon(self._turn)
        self._until = perf_counter_ns() + _LENGTH_NS

    def _turn(self) -> None:
        """A loop with a callback ready polls its sockets without waiting."""
        if perf_counter_ns() < self._until:
            self._loop.call_soon(self._turn)
        else:
            self._until = 0
