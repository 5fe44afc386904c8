"""A chore that repeats in the background and outlasts the database's outages."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from gpu.errors import Failure

_log = logging.getLogger("graphreel.store")


class Chore:
    """Runs `step`, rests for `interval` seconds, and so on for as long as `wanted()` is true."""

    def __init__(
        self, step: Callable[[], Awaitable[None]], interval: float, wanted: Callable[[], bool]
    ) -> None:
        self._step = step
        self._interval = interval
        self._wanted = wanted
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self.failing = False
        """Whether the last step failed."""

    def wake(self) -> None:
        """Call when `wanted()` may have become true. With nothing to do there is no timer."""
        if not self._closed and (self._task is None or self._task.done()) and self._wanted():
            self._task = asyncio.create_task(self._repeat())

    async def close(self) -> None:
        self._closed = True
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _repeat(self) -> None:
        while self._wanted() and not self._closed:
            try:
                await self._step()
                self.failing = False
            except Exception as error:
                if not self.failing:
                    unexpected = not isinstance(error, Failure)
                    _log.warning("%s; trying again in the background", error, exc_info=unexpected)
                self.failing = True
            await asyncio.sleep(max(self._interval, 0.25) if self.failing else self._interval)
