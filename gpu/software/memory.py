"""The software device's address space. A pointer's high bits name its allocation.

    63  62      61         60..41  40..0
    0   device  read-only  slot    offset, from the middle of the range

No host address has bit 62, so the two kinds never collide. Kernels look a slot up in `table` and
can reach nothing that is not listed there.

The last slots are one flat space for reserved ranges. Each tensor there gets a slot of its own,
unless memory is `paged`: then the table has a row for each page, and an overrun goes through to
whatever is mapped, as it does on a GPU.
"""

from __future__ import annotations

import ctypes
import mmap
import threading
from collections import deque

from gpu.driver.interface import PAGE, DriverError
from gpu.driver.status import Status

DEVICE = 1 << 62
READ_ONLY = 1 << 61
CONDITION = 1 << 63
"""A conditional node's handle is this bit and the address of the uint32 that holds its value."""
SLOT_SHIFT = 41
SLOTS = 1 << 20
MIDDLE = 1 << (SLOT_SHIFT - 1)
"""Allocations start here in their slot, so that an underrun still names its own."""

SHARED_SLOT, LOCAL_SLOT, PARAMETER_SLOT, GRID_SLOT = 1, 2, 3, 4
FIRST_SLOT = 5
"""Those below are the null pointer's, and windows onto what a grid, block or thread has."""
RANGES_SLOT = SLOTS - 64
RANGES_START = DEVICE | RANGES_SLOT << SLOT_SHIFT
RANGES_SIZE = SLOTS - RANGES_SLOT << SLOT_SHIFT
PAGES = RANGES_SIZE // PAGE

# Python names the last from 3.13.
SPARSE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)

_ALIGNMENT = 256
_QUARANTINE = 1024
"""A freed slot rests until this many more are freed, so that a stale pointer faults."""

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.free.argtypes = [ctypes.c_void_p]


class Extent(ctypes.Structure):
    """A row of the table. All zeros while its slot is free."""

    _fields_ = [
        ("base", ctypes.c_uint64),
        ("host", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("writable", ctypes.c_uint64),  # its size for a write: 0 in read-only pages
    ]


def slot_of(address: int) -> int:
    return (address >> SLOT_SHIFT) % SLOTS


def base_of(slot: int) -> int:
    return DEVICE | slot << SLOT_SHIFT | MIDDLE


def is_device(address: int) -> bool:
    return bool(address & DEVICE)


def reserve(size: int) -> mmap.mmap:
    """Zeroed private memory that costs nothing until it is touched."""
    return mmap.mmap(-1, size, flags=SPARSE)


def address_of(pages: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


class Memory:
    """One device's allocations. Thread-safe; free only what no running kernel uses."""

    def __init__(self, capacity: int, paged: bool = False) -> None:
        self.capacity = capacity
        self.used = 0
        self.paged = paged
        table = Extent * (SLOTS + PAGES * paged)
        self._rows = table.from_buffer(reserve(ctypes.sizeof(table)))
        self.table = ctypes.pointer(self._rows[0])
        self._owned: set[int] = set()
        self._next_slot = FIRST_SLOT
        self._freed: deque[int] = deque()
        self._lock = threading.RLock()

    def alloc(self, size: int, call: str) -> int:
        """Like the driver's, the memory is not cleared."""
        with self._lock:
            fits = size <= min(self.capacity - self.used, MIDDLE)
            host = fits and _libc.aligned_alloc(_ALIGNMENT, size + -size % _ALIGNMENT)
            if not host:
                raise DriverError(Status.OUT_OF_MEMORY, call)
            try:
                address = self.map(host, size, call)
            except DriverError:
                _libc.free(host)
                raise
            self._owned.add(address)
            self.used += size
            return address

    def free(self, address: int) -> None:
        with self._lock:
            if address not in self._owned:
                raise DriverError(Status.INVALID_VALUE, "free", "not an allocation")
            self._owned.remove(address)
            host, size = self.host(address), self._rows[slot_of(address)].size
            self.unmap(address)
            self.used -= size
        _libc.free(host)

    def map(self, host: int, size: int, call: str = "cuMemHostRegister") -> int:
        """Gives kernels an address for host memory, which stays the caller's."""
        with self._lock:
            exhausted = self._next_slot == RANGES_SLOT
            if len(self._freed) > (0 if exhausted else _QUARANTINE):
                slot = self._freed.popleft()
            elif exhausted:
                raise DriverError(Status.OUT_OF_MEMORY, call, "too many allocations")
            else:
                slot, self._next_slot = self._next_slot, self._next_slot + 1
            self._rows[slot] = Extent(base_of(slot), host, size, size)
            return base_of(slot)

    def unmap(self, address: int) -> None:
        with self._lock:
            self._rows[slot_of(address)] = Extent()
            self._freed.append(slot_of(address))

    def add_pages(self, start: int, host: int, size: int) -> None:
        self._set_pages(start, size, Extent(start, host, size, size), size)

    def remove_pages(self, start: int, size: int) -> None:
        self._set_pages(start, size, Extent(), -size)

    def _set_pages(self, start: int, size: int, row: Extent, growth: int) -> None:
        with self._lock:
            self.used += growth
            for page in range(start, start + size, PAGE) if self.paged else ():
                self._rows[self._row_of(page)] = row

    def protect(self, address: int) -> None:
        self._rows[self._row_of(address)].writable = 0

    def _row_of(self, address: int) -> int:
        slot = slot_of(address)
        return SLOTS + address // PAGE % PAGES if self.paged and slot >= RANGES_SLOT else slot

    def extent(self, address: int) -> Extent | None:
        """The live allocation that `address` was derived from, even if it points outside it."""
        row: Extent = self._rows[self._row_of(address)]
        return row if row.base and is_device(address) else None

    def host(self, address: int, size: int = 0) -> int | None:
        """Where the bytes at `address` are, or None unless one allocation holds `size` of them."""
        row = self._rows[self._row_of(address)]
        offset = (address & ~READ_ONLY) - row.base
        return row.host + offset if row.base and 0 <= offset <= row.size - size else None

    def close(self) -> None:
        for address in list(self._owned):
            self.free(address)
