"""A body that goes to its handler piece by piece, and is read no faster than that takes it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from gpu.errors import Failure

BACKLOG = 1 << 20
"""What may wait here. The handler holds about twice as much again."""


class Upload:
    def __init__(self, pause: Callable[[], None], resume: Callable[[], None]) -> None:
        self._pause, self._resume = pause, resume
        self._backlog = bytearray()
        self._complete = False
        self._failure: Failure | None = None
        self._news = asyncio.Event()

    def put(self, piece: bytes, *, last: bool) -> None:
        self._backlog += piece
        self._complete = last
        self._news.set()
        if len(self._backlog) >= BACKLOG:
            self._pause()

    def fail(self, failure: Failure) -> None:
        self._failure = failure
        self._news.set()

    async def take(self) -> tuple[bytes, bool]:
        """What has come since the last call, and whether more will."""
        await self._news.wait()
        if self._failure:
            raise self._failure
        self._news.clear()
        piece, self._backlog = bytes(self._backlog), bytearray()
        if not self._complete:
            self._resume()
        return piece, not self._complete
