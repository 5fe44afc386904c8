"""The few ways in which the client waits: on an event loop, or by blocking the thread.

All else is written once, as coroutines over these interfaces. BlockingIO never suspends, so the
blocking client can run those coroutines to their end with no event loop.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import pycurl

from graphreel.transfer import Transfer

T = TypeVar("T")

_LONGEST_SELECT = 0.02
_LONGEST_NAP = 0.001


class Pool(Protocol):
    """Connections, and the transfers that run on them side by side."""

    turns: asyncio.Semaphore | None
    """Keeps a crowd of tasks from each holding a handle while it waits for a connection."""

    def start(self, transfer: Transfer) -> None: ...

    async def wait(self, transfer: Transfer, seconds: float) -> None:
        """Returns when `transfer` has news, or after `seconds`."""

    def abandon(self, transfer: Transfer) -> None:
        """Stops a transfer that is not done."""


class IO(Protocol):
    def __init__(self, max_connections: int) -> None: ...

    def acquire(self) -> Pool: ...

    def release(self, pool: Any) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Runs slow file work where it keeps nobody else waiting."""

    async def close(self) -> None: ...


class LoopIO:
    """All the tasks of an event loop share one pool."""

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self._pool: _LoopPool | None = None

    def acquire(self) -> Pool:
        if self._pool is None or self._pool.loop is not asyncio.get_running_loop():
            self._pool = _LoopPool(self._max_connections)
        return self._pool

    def release(self, pool: Pool) -> None:
        pass

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            await pool.multi.aclose()


class _LoopPool:
    def __init__(self, max_connections: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.turns: asyncio.Semaphore | None = asyncio.Semaphore(max_connections)
        self.multi = pycurl.AsyncCurlMulti()
        _limit(self.multi, max_connections)

    def start(self, transfer: Transfer) -> None:
        if self.multi.closed:
            transfer.end(_closed())
        else:
            self.multi.add_handle(transfer.curl).add_done_callback(partial(self._end, transfer))

    async def wait(self, transfer: Transfer, seconds: float) -> None:
        if transfer.has_news:
            return
        news = self.loop.create_future()
        transfer.wake = lambda: None if news.done() else news.set_result(None)
        timer = self.loop.call_later(seconds, transfer.wake)
        try:
            await news
        finally:
            timer.cancel()

    def abandon(self, transfer: Transfer) -> None:
        if transfer.curl.multi() is not None:
            self.multi.remove_handle(transfer.curl)

    @staticmethod
    def _end(transfer: Transfer, outcome: asyncio.Future[Any]) -> None:
        transfer.end(_closed() if outcome.cancelled() else outcome.exception())


class BlockingIO:
    """A call has a pool to itself, so threads need no lock."""

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        # By process: a forked child would read its parent's replies from a shared connection.
        self._idle: defaultdict[int, list[_BlockingPool]] = defaultdict(list)

    def acquire(self) -> Pool:
        try:
            return self._idle[os.getpid()].pop()
        except IndexError:
            return _BlockingPool(self._max_connections)

    def release(self, pool: _BlockingPool) -> None:
        self._idle[pool.process].append(pool)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def close(self) -> None:
        for pool in self._idle.pop(os.getpid(), ()):
            pool.multi.close()


class _BlockingPool:
    """Waits in Python, where Ctrl-C is heard at once."""

    turns: asyncio.Semaphore | None = None

    def __init__(self, max_connections: int) -> None:
        self.process = os.getpid()
        self.multi = pycurl.CurlMulti()
        self._running: dict[pycurl.Curl, Transfer] = {}
        self._advanced = 0.0
        _limit(self.multi, max_connections)

    def start(self, transfer: Transfer) -> None:
        self._running[transfer.curl] = transfer
        self.multi.add_handle(transfer.curl)

    async def wait(self, transfer: Transfer, seconds: float) -> None:
        start = time.monotonic()
        # Advancing visits every transfer, so a run of finished ones is handed out without it.
        if not transfer.has_news or start - self._advanced > _LONGEST_NAP:
            self._advanced = start
            self._advance()
        while not transfer.has_news and (waited := time.monotonic() - start) < seconds:
            # It has nothing to wait on during a name's lookup, or for a descriptor past 1,023.
            if not self.multi.select(min(seconds - waited, _LONGEST_SELECT)):
                time.sleep(min(waited / 8, _LONGEST_NAP))
            self._advance()

    def abandon(self, transfer: Transfer) -> None:
        self._running.pop(transfer.curl, None)
        if transfer.curl.multi() is not None:
            self.multi.remove_handle(transfer.curl)

    def _advance(self) -> None:
        if self.multi.perform()[1] < len(self._running):
            _, succeeded, failed = self.multi.info_read()
            for curl in succeeded:
                self._end(curl, None)
            for curl, code, message in failed:
                self._end(curl, pycurl.error(code, message))

    def _end(self, curl: pycurl.Curl, error: Exception | None) -> None:
        self.multi.remove_handle(curl)
        self._running.pop(curl).end(error)


def _limit(multi: Any, connections: int) -> None:
    multi.setopt(pycurl.M_MAX_HOST_CONNECTIONS, connections)
    multi.setopt(pycurl.M_MAXCONNECTS, connections)  # How many stay open while idle.


def _closed() -> Exception:
    error: Exception = pycurl.error(pycurl.E_ABORTED_BY_CALLBACK, "the client was closed")
    return error
