"""Device memory whose overruns cannot reach anything outside it."""

from __future__ import annotations

from gpu.driver.free_list import FreeList
from gpu.driver.interface import PAGE, Driver
from gpu.pipeline.sizes import round_up
from gpu.runtime.undo import transaction

GUARD = 16 << 30
"""Unmapped on each side of a range: as far as a 32-bit index can reach with 8-byte elements."""
_RANGE = 4 << 30
_SMALL = PAGE // 2


class GuardedHeap:
    """Small blocks share pages, and pages share ranges. Either goes back once it is unused."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._ranges: list[FreeList] = []
        self._shared_pages: dict[int, FreeList] = {}

    def allocate(self, size: int, *, alone: bool = False) -> int:
        """A block that is large or `alone` is a whole mapping, and can be made read-only."""
        if alone or size > _SMALL:
            return self._map(round_up(size, PAGE))
        for page in self._shared_pages.values():
            if (address := page.take(size)) is not None:
                return address
        address = self._map(PAGE)
        self._shared_pages[address] = FreeList(address, PAGE)
        return self._shared_pages[address].take(size) or 0

    def free(self, address: int, size: int) -> None:
        page = self._shared_pages.get(address - address % PAGE)
        if page is None:
            self._unmap(address, round_up(size, PAGE))
            return
        page.give_back(address, size)
        if page.is_unused:
            del self._shared_pages[page.start]
            self._unmap(page.start, PAGE)

    def _map(self, size: int) -> int:
        address = self._place(size)
        with transaction() as undo:
            undo.callback(self._vacate, address, size)
            self._driver.map(address, size)
        return address

    def _unmap(self, address: int, size: int) -> None:
        self._driver.unmap(address, size)
        self._vacate(address, size)

    def _place(self, size: int) -> int:
        for addresses in self._ranges:
            if (address := addresses.take(size)) is not None:
                return address
        usable = max(size, _RANGE)
        self._ranges.append(FreeList(self._driver.reserve(usable + 2 * GUARD) + GUARD, usable))
        return self._ranges[-1].take(size) or 0

    def _vacate(self, address: int, size: int) -> None:
        addresses = next(each for each in self._ranges if 0 <= address - each.start < each.size)
        addresses.give_back(address, size)
        if addresses.is_unused:
            self._ranges.remove(addresses)
            self._driver.unreserve(addresses.start - GUARD, addresses.size + 2 * GUARD)
