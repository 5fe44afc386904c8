"""The few ways in which the client waits: on an event loop, or by blocking the thread.

All else is written once, as coroutines over this interface. BlockingIO never suspends, so the
blocking client can run those coroutines to their end with no event loop.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing
from typing import Protocol, TypeVar

import httpx

T = TypeVar("T")


class IO(Protocol):
    async def send(self, request: httpx.Request) -> httpx.Response:
        """Returns once the reply's headers are in. The caller must go on to `read` it."""

    def read(self, response: httpx.Response) -> AsyncGenerator[bytes, None]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """Runs slow file work where it keeps nobody else waiting."""

    async def close(self) -> None: ...


class LoopIO:
    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self._transport.handle_async_request(request)

    async def read(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        async with aclosing(response.stream) as chunks:
            async for chunk in chunks:
                yield chunk

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def close(self) -> None:
        await self._transport.aclose()


class BlockingIO:
    def __init__(self, transport: httpx.BaseTransport) -> None:
        self._transport = transport

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self._transport.handle_request(request)

    async def read(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        assert isinstance(response.stream, httpx.SyncByteStream)
        with closing(response.stream) as chunks:
            for chunk in chunks:
                yield chunk

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def close(self) -> None:
        self._transport.close()
