"""Host memory that a server and all its workers map. Only the pages in use are backed."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct

from gpu.driver.faults import STAGES

_FAULT = struct.Struct("<qq")
_STAGE_OFFSETS = {stage: index * _FAULT.size for index, stage in enumerate(STAGES)}
_MAP_FAILED = -1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Arena:
    """The first page holds the faults to inject, so that they outlast any one worker."""

    RESERVED = mmap.PAGESIZE

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, os.fstat(descriptor).st_size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._descriptor = descriptor

    def map_again(self, offset: int, size: int) -> int:
        """A second address for these pages. Python's own `mmap` would cost a descriptor each."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address: int = _libc.mmap(None, size, access, mmap.MAP_SHARED, self._descriptor, offset)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return address

    @staticmethod
    def unmap(address: int, size: int) -> None:
        _libc.munmap(address, size)

    def inject(self, stage: str, status: int, times: int) -> None:
        _FAULT.pack_into(self.memory, _STAGE_OFFSETS[stage], status, times)

    def take_fault(self, stage: str) -> int:
        """The status that this stage's next driver call must return, or 0."""
        status, times = _FAULT.unpack_from(self.memory, _STAGE_OFFSETS[stage])
        if not times:
            return 0
        self.inject(stage, status, times - 1)
        return int(status)


def whole_pages(size: int) -> int:
    """At least one."""
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
