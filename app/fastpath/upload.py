"""A body on its way to the application, read no faster than that takes it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

_BACKLOG = 1 << 20


class Upload:
    def __init__(self, pause: Callable[[], None], resume: Callable[[], None]) -> None:
        self._pause, self._resume = pause, resume
        self._pieces: list[bytes] = []
        self._size = 0
        self._complete = False
        self._error: Exception | None = None
        self._news = asyncio.Event()

    def put(self, piece: bytes, *, last: bool) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        self._complete = last
        self._news.set()
        if self._size >= _BACKLOG:
            self._pause()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._news.set()

    async def take(self) -> tuple[bytes, bool]:
        """What has come since the last call, and whether more will."""
        await self._news.wait()
        if self._error:
            raise self._error
        self._news.clear()
        piece, self._pieces, self._size = b"".join(self._pieces), [], 0
        if not self._complete:
            self._resume()
        return piece, not self._complete
