"""The parts of the arena that the device can reach.

Unpinning waits for every running kernel, so it is left to the backlog, while the server at once
gives the same part of the arena to something else. That is safe since each pin is of a mapping of
its own: an old pin keeps only pages that the arena has dropped, at addresses that nothing uses.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpu.driver.interface import Driver
from gpu.errors import Code
from gpu.runtime.arena import Arena, whole_pages
from gpu.runtime.backlog import Backlog
from gpu.runtime.translate import failing_as
from gpu.runtime.undo import transaction


class _Pin(NamedTuple):
    host: int
    size: int
    device: int


class Pins:
    def __init__(self, driver: Driver, arena: Arena, backlog: Backlog) -> None:
        self._driver = driver
        self._arena = arena
        self._backlog = backlog
        self._pins: dict[int, _Pin] = {}

    def pin(self, field: str, offset: int, size: int) -> int:
        """The device's address for pages of the arena, which may be pinned already."""
        if offset not in self._pins:
            size = whole_pages(size)
            with transaction() as undo, failing_as(Code.MemoryAllocation, field=field):
                host = self._arena.map_again(offset, size)
                undo.callback(self._arena.unmap, host, size)
                self._pins[offset] = _Pin(host, size, self._driver.pin(host, size))
        return self._pins[offset].device

    def unpin(self, offset: int) -> None:
        if pin := self._pins.pop(offset, None):
            self._backlog.add(partial(self._release, pin), pin.size)

    def _release(self, pin: _Pin) -> None:
        self._driver.unpin(pin.host)
        self._arena.unmap(pin.host, pin.size)
