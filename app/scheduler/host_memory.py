"""Divides the arena among lanes and sessions."""

from __future__ import annotations

import asyncio
import mmap
import os
import time
from bisect import bisect
from collections.abc import Awaitable, Callable
from typing import Any

from numpy.typing import NDArray

from app.scheduler.tasks import spawn
from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline.plan import Region
from gpu.runtime.arena import Arena, whole_pages

_SLACK = 4
"""Address space is free, and having several times the limit makes fragmentation harmless."""
_RETRY_SECONDS = 0.005


class HostMemory:
    def __init__(self, limit: int, patience: float) -> None:
        self.limit = limit
        self.used = 0
        self.evictors: list[Callable[[], Awaitable[None]]] = []
        """Each closes the idle lanes of one device."""
        size = whole_pages(limit) * _SLACK
        self.descriptor = os.memfd_create("graphreel")
        os.ftruncate(self.descriptor, Arena.RESERVED + size)
        self.arena = Arena(self.descriptor)
        self._patience = patience
        self._holes = [(Arena.RESERVED, size)]
        self._sizes: dict[int, int] = {}
        self._lasting: dict[int, int] = {}
        """The regions that no eviction frees."""

    def close(self) -> None:
        os.close(self.descriptor)

    def allocate(self, field: str, size: int, *, lasting: bool = False) -> int:
        """The offset of zeroed, whole pages."""
        size = whole_pages(size)
        available = self.limit - self.used
        if size <= available:
            for index, (start, length) in enumerate(self._holes):
                if length >= size:
                    rest = [(start + size, length - size)] if length > size else []
                    self._holes[index : index + 1] = rest
                    self._sizes[start] = size
                    if lasting:
                        self._lasting[start] = size
                    self.used += size
                    return start
        raise Failure(
            Code.OutOfMemory,
            f"{field} needs {in_bytes(size)} of host memory; {in_bytes(available)} is free",
            hint="Use smaller tensors, end sessions that are done, or raise --pinned-limit.",
            stage="allocate",
            field=field,
            requested=size,
            available=available,
        )

    async def relieve(self, size: int, since: float) -> bool:
        """Evicts, and gives busy lanes a moment. Says whether to try the allocation again."""
        hopeless = size > self.limit - sum(self._lasting.values())
        if hopeless or time.monotonic() - since > self._patience:
            return False
        await asyncio.gather(*(evict() for evict in self.evictors))
        if size > self.limit - self.used:
            await asyncio.sleep(_RETRY_SECONDS)
        return True

    def free_after(self, unpinning: Awaitable[object], start: int) -> asyncio.Task[None]:
        async def finish() -> None:
            await unpinning
            self.free(start)

        self._lasting.pop(start, None)
        return spawn(finish())

    def free(self, start: int) -> None:
        """No living worker may still have these pages pinned."""
        size = self._sizes.pop(start)
        self.used -= size
        self.arena.memory.madvise(mmap.MADV_REMOVE, start, size)
        end = start + size
        first = last = bisect(self._holes, (start, 0))
        if first and sum(self._holes[first - 1]) == start:
            first -= 1
            start = self._holes[first][0]
        if last < len(self._holes) and self._holes[last][0] == end:
            end += self._holes[last][1]
            last += 1
        self._holes[first:last] = [(start, end - start)]

    def bytes_at(self, start: int, size: int) -> memoryview:
        return memoryview(self.arena.memory)[start : start + size]

    def array_at(self, start: int, region: Region) -> NDArray[Any]:
        return region.view(self.arena.memory, start)
