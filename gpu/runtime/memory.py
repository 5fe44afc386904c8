"""A context's device memory: a budget, a name for each allocation, and first values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from gpu.driver.interface import Driver, DriverError, Memcpy
from gpu.driver.status import Status
from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline.plan import Contents, Extent, Repeated
from gpu.runtime.arena import whole_pages
from gpu.runtime.translate import failing_as, translate

_CHUNK = 8 << 20


class Allocation(NamedTuple):
    field: str
    size: int


def chunks(contents: Contents) -> Iterator[bytes]:
    """In pieces, so that a large tensor never stands whole in host memory."""
    if isinstance(contents, bytes):
        yield contents
    elif isinstance(contents, Repeated):
        element, size = contents
        for start in range(0, size, _CHUNK):
            yield element * (min(_CHUNK, size - start) // len(element))
    else:
        for extent in contents:
            yield from _read(extent)


def size_of(contents: Contents) -> int:
    if isinstance(contents, bytes):
        return len(contents)
    if isinstance(contents, Repeated):
        return contents.size
    return sum(extent.size for extent in contents)


def _read(extent: Extent) -> Iterator[bytes]:
    try:
        with extent.path.open("rb") as file:
            file.seek(extent.offset)
            for start in range(0, extent.size, _CHUNK):
                wanted = min(_CHUNK, extent.size - start)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise Failure(Code.Io, f"blob {extent.path.name} has been cut short")
                yield chunk
    except OSError as error:
        raise Failure(Code.Io, f"cannot read blob {extent.path.name}: {error.strerror}") from error


class DeviceMemory:
    """Each method that takes `undo` registers there how to give the memory back."""

    def __init__(self, driver: Driver, limit: int | None) -> None:
        self._driver = driver
        with failing_as(Code.DeviceInit):
            free = driver.free_memory()
            self.stream = driver.create_stream()
        # Execs, modules and the other workers on this device need memory too.
        self.limit = min(limit or free, free - free // 16)
        self.used = 0
        self.allocations: dict[int, Allocation] = {}
        self._pinned: dict[int, int] = {}
        self._blob_tensors: dict[Contents, int] = {}
        self._users: Counter[Contents] = Counter()

    def allocate(self, field: str, size: int, undo: ExitStack) -> int:
        """An empty tensor is a null pointer."""
        address = self._allocate(field, size)
        undo.callback(self._free, address)
        return address

    def constant(self, field: str, contents: Contents, undo: ExitStack) -> int:
        """A tensor that holds `contents`. All users of the same bytes of a blob get one copy."""
        if isinstance(contents, bytes | Repeated):
            address = self.allocate(field, size_of(contents), undo)
            self._fill(field, address, contents)
            return address
        is_new = contents not in self._blob_tensors
        if is_new:
            self._blob_tensors[contents] = self._allocate(field, size_of(contents))
        self._users[contents] += 1
        undo.callback(self._release, contents)
        if is_new:
            self._fill(field, self._blob_tensors[contents], contents)
        return self._blob_tensors[contents]

    def pin(self, field: str, address: int, size: int) -> int:
        """Host memory, from a page's start and maybe pinned already. Returns its device address."""
        if address not in self._pinned:
            with failing_as(Code.MemoryAllocation, field=field):
                self._pinned[address] = self._driver.pin(address, whole_pages(size))
        return self._pinned[address]

    def unpin(self, address: int) -> None:
        if self._pinned.pop(address, None):
            self._driver.unpin(address)

    def copy(self, work: Memcpy) -> None:
        """Returns when it is done."""
        self._driver.enqueue(self.stream, work)
        self._driver.synchronize(self.stream)

    def _fill(self, field: str, address: int, contents: Contents) -> None:
        with failing_as(Code.HostToDevice, field=field):
            for chunk in filter(None, chunks(contents)):
                self.copy(Memcpy(address, np.frombuffer(chunk, np.uint8).ctypes.data, len(chunk)))
                address += len(chunk)

    def _allocate(self, field: str, size: int) -> int:
        if not size:
            return 0
        if self.used + size > self.limit:
            refusal = DriverError(Status.OUT_OF_MEMORY, "cuMemAlloc")
            raise self._exhausted(refusal, field, size, self.limit - self.used)
        try:
            address = self._driver.alloc(size)
        except DriverError as error:
            if error.status != Status.OUT_OF_MEMORY:
                raise translate(error, Code.MemoryAllocation, field=field) from error
            available = min(self.limit - self.used, self._driver.free_memory())
            raise self._exhausted(error, field, size, available) from error
        self.allocations[address] = Allocation(field, size)
        self.used += size
        return address

    @staticmethod
    def _exhausted(error: DriverError, field: str, size: int, available: int) -> Failure:
        error.detail = f"'{field}' needs {in_bytes(size)}; {in_bytes(available)} is free"
        return translate(
            error, Code.MemoryAllocation, field=field, requested=size, available=available
        )

    def _release(self, contents: Contents) -> None:
        self._users[contents] -= 1
        if not self._users[contents]:
            del self._users[contents]
            self._free(self._blob_tensors.pop(contents))

    def _free(self, address: int) -> None:
        if address:
            self.used -= self.allocations.pop(address).size
            self._driver.free(address)
