"""Virtual memory: reserved addresses, the pages mapped there, and the tensors carved from those."""

from __future__ import annotations

import ctypes
import mmap
from bisect import bisect_right, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from gpu.driver.free_list import FreeList
from gpu.driver.interface import PAGE
from gpu.driver.status import Status
from gpu.software.handles import Refused, invalid
from gpu.software.memory import RANGES_SIZE, RANGES_START, Memory, address_of, reserve

_JUNK = 0xCD
_JUNK_SIZE = 1 << 16
"""How much of a new tensor is made dirty. Touching it all would make large ones slow."""
_start_of = attrgetter("start")


@dataclass(slots=True)
class _Mapping:
    start: int
    size: int
    pages: mmap.mmap
    host: int
    tensors: set[int] = field(default_factory=set)


class Ranges:
    """Reservations lie end to end, as a GPU's may. One thread at a time calls these."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._space = FreeList(RANGES_START, RANGES_SIZE)
        self._reserved: list[tuple[int, int]] = []
        self._mappings: list[_Mapping] = []
        self._carved_from: dict[int, _Mapping] = {}

    def reserve(self, size: int) -> int:
        _require_pages(0, size)
        if (start := self._space.take(size)) is None:
            raise Refused(Status.OUT_OF_MEMORY, "no addresses are left")
        insort(self._reserved, (start, size))
        return start

    def unreserve(self, start: int, size: int) -> None:
        if self._reservation_of(start) != (start, size) or self._overlapping(start, size):
            raise invalid("only a whole reservation with nothing mapped can be freed")
        self._reserved.remove((start, size))
        self._space.give_back(start, size)

    def map(self, start: int, size: int) -> None:
        _require_pages(start, size)
        if start + size > sum(self._reservation_of(start)) or self._overlapping(start, size):
            raise invalid("pages go where addresses are reserved and nothing is mapped")
        if size > self._memory.capacity - self._memory.used:
            raise Refused(Status.OUT_OF_MEMORY, "")
        try:
            pages = reserve(size)
        except OSError as error:
            raise Refused(Status.OUT_OF_MEMORY, f"mmap: {error.strerror}") from None
        mapping = _Mapping(start, size, pages, address_of(pages))
        insort(self._mappings, mapping, key=_start_of)
        self._memory.add_pages(start, mapping.host, size)

    def unmap(self, start: int, size: int) -> Callable[[], None]:
        """Returns what closes the host's side, for when no kernel can be using that."""
        mapping = self._whole(start, size)
        if mapping.tensors:
            raise invalid("the pages still hold a tensor")
        del self._mappings[bisect_right(self._mappings, start, key=_start_of) - 1]
        self._memory.remove_pages(start, size)
        mapping.pages.madvise(mmap.MADV_DONTNEED)
        return mapping.pages.close

    def protect(self, start: int, size: int) -> None:
        mapping = self._whole(start, size)
        for address in range(start, start + size, PAGE) if self._memory.paged else mapping.tensors:
            self._memory.protect(address)

    def carve(self, address: int, size: int) -> int:
        mapping = self._overlapping(address, 1)
        if size <= 0 or not mapping or address + size > mapping.start + mapping.size:
            raise invalid(f"no mapping holds {size} bytes at {address:#x}")
        host = mapping.host + address - mapping.start
        ctypes.memset(host, _JUNK, min(size, _JUNK_SIZE))
        tensor = address if self._memory.paged else self._memory.map(host, size, "cuMemCreate")
        mapping.tensors.add(tensor)
        self._carved_from[tensor] = mapping
        return tensor

    def discard(self, tensor: int) -> None:
        if tensor not in self._carved_from:
            raise invalid(f"{tensor:#x} is not a tensor")
        self._carved_from.pop(tensor).tensors.remove(tensor)
        if not self._memory.paged:
            self._memory.unmap(tensor)

    def _reservation_of(self, address: int) -> tuple[int, int]:
        before = bisect_right(self._reserved, (address + 1, 0))
        return self._reserved[before - 1] if before else (0, 0)

    def _overlapping(self, start: int, size: int) -> _Mapping | None:
        before = bisect_right(self._mappings, start + size - 1, key=_start_of)
        last = self._mappings[before - 1] if before else None
        return last if last and last.start + last.size > start else None

    def _whole(self, start: int, size: int) -> _Mapping:
        mapping = self._overlapping(start, 1)
        if not mapping or (mapping.start, mapping.size) != (start, size):
            raise invalid("the call takes one whole mapping")
        return mapping


def _require_pages(start: int, size: int) -> None:
    if size <= 0 or (start | size) % PAGE:
        raise invalid("virtual memory comes in whole pages")
