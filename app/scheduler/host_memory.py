"""Divides the arena among lanes and sessions."""

from __future__ import annotations

import asyncio
import errno
import mmap
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from numpy.typing import NDArray

from app.scheduler.tasks import spawn
from gpu.driver.free_list import FreeList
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
        try:
            os.ftruncate(self.descriptor, Arena.RESERVED + size)
            self.arena = Arena(self.descriptor)
        except OSError as error:
            self.close()
            option = "-f" if error.errno == errno.EFBIG else "-v"
            raise Failure(
                Code.MemoryAllocation,
                f"could not map {in_bytes(size)} of shared memory: {error.strerror}",
                hint=f"Raise `ulimit {option}`, or lower --pinned-limit: {_SLACK}x that is mapped.",
            ) from None
        self._patience = patience
        self._free = FreeList(Arena.RESERVED, size)
        self._sizes: dict[int, int] = {}
        self._lasting: dict[int, int] = {}
        """The regions that no eviction frees."""

    def close(self) -> None:
        os.close(self.descriptor)

    def allocate(self, field: str, size: int, *, lasting: bool = False) -> int:
        """The offset of zeroed, whole pages."""
        size = whole_pages(size)
        available = self.limit - self.used
        if size <= available and (start := self._free.take(size)) is not None:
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
        self._free.give_back(start, size)

    def bytes_at(self, start: int, size: int) -> memoryview:
        return memoryview(self.arena.memory)[start : start + size]

    def array_at(self, start: int, region: Region) -> NDArray[Any]:
        return region.view(self.arena.memory, start)
