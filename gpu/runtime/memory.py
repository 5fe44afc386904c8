"""A context's device memory: one budget for tensors and stacks, and a name for each tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TypeVar

from gpu.driver.interface import ALIGNMENT, DEFAULT_STACK, PAGE, Driver, DriverError
from gpu.driver.status import Status
from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline.sizes import round_up
from gpu.runtime.backlog import Backlog
from gpu.runtime.heap import GuardedHeap
from gpu.runtime.translate import failing_as, translate

T = TypeVar("T")


class DeviceMemory:
    """Each method that takes `undo` registers there how to give the memory back."""

    def __init__(self, driver: Driver, backlog: Backlog, limit: int | None) -> None:
        self._driver = driver
        self._backlog = backlog
        with failing_as(Code.DeviceInit):
            free = driver.free_memory()
        # Execs, modules and the other workers on this device need memory too.
        self.limit = min(limit or free, free - free // 16)
        self.names: dict[int, str] = {}
        """Each tensor's, by its address."""
        self._places: dict[int, int] = {}
        self._tensor_bytes = 0
        self._stacks_needed: Counter[int] = Counter([DEFAULT_STACK])
        self._stack = DEFAULT_STACK

    @property
    def used(self) -> int:
        return self._tensor_bytes + self._cost_of_stack(max(self._stacks_needed))

    def allocate(
        self,
        heap: GuardedHeap,
        sizes: Mapping[str, int],
        undo: ExitStack,
        fill: Callable[[str, int], None] | None = None,
    ) -> dict[str, int]:
        """The addresses of tensors that share one block. An empty tensor is a null pointer.

        With `fill`, which gets each name and address, they are read-only afterwards.
        """
        addresses = dict.fromkeys(sizes, 0)
        sizes = {name: size for name, size in sizes.items() if size}
        if not sizes:
            return addresses
        total = self._admit(sizes)
        extent = sum(round_up(size, ALIGNMENT) for size in sizes.values())
        largest = max(sizes, key=sizes.__getitem__)
        start = place = self._insist(
            lambda: heap.allocate(extent, alone=bool(fill)), f"'{largest}'", total, field=largest
        )
        undo.callback(heap.free, start, extent)
        self._tensor_bytes += total
        undo.callback(self._uncount, total)
        for name, size in sizes.items():
            address = addresses[name] = self._carve(name, place, size, undo)
            place += round_up(size, ALIGNMENT)
            if fill:
                fill(name, address)
        if fill:
            with failing_as(Code.MemoryAllocation, field=largest):
                self._driver.protect(start, round_up(extent, PAGE))
        return addresses

    def part(self, name: str, whole: int, offset: int, size: int, undo: ExitStack) -> int:
        """A tensor inside the tensor `whole`, but not at its start. Its contents are undefined."""
        return self._carve(name, self._places[whole] + offset, size, undo) if size else 0

    def _carve(self, name: str, place: int, size: int, undo: ExitStack) -> int:
        with failing_as(Code.MemoryAllocation, field=name):
            address = self._driver.carve(place, size)
        self.names[address], self._places[address] = name, place
        undo.callback(self._discard, address)
        return address

    def provide_stack(self, kernel: str, size: int, undo: ExitStack) -> None:
        """The device keeps the largest stack of any kernel for every thread that it can hold."""
        growth = self._cost_of_stack(size) - self._cost_of_stack(max(self._stacks_needed))
        threads = self._driver.info.resident_threads
        what = f"{kernel}, with {in_bytes(size)} of local memory for each of {threads:,} threads,"
        try:
            if growth > self.limit - self.used:
                refusal = DriverError(Status.OUT_OF_MEMORY, "cuCtxSetLimit")
                raise _exhausted(refusal, what, growth, self.limit - self.used)
            self._stacks_needed[size] += 1
            undo.callback(self._release_stack, size)
            if size > self._stack:
                self._insist(self._grow_stack, what, growth)
        except Failure as failure:
            if failure.code is Code.OutOfMemory:
                failure.hint = (
                    "Use smaller local arrays or a smaller `stack`, or keep the data in a buffer."
                )
            raise

    def _grow_stack(self) -> None:
        self._backlog.wait_until_quiet()
        self._fit_stack()

    def _release_stack(self, size: int) -> None:
        self._stacks_needed -= Counter([size])
        if max(self._stacks_needed) < self._stack:
            self._backlog.add(self._shrink_stack)

    def _shrink_stack(self) -> None:
        if max(self._stacks_needed) < self._stack:
            self._fit_stack()

    def _fit_stack(self) -> None:
        self._driver.set_stack(size := max(self._stacks_needed))
        self._stack = size

    def _cost_of_stack(self, size: int) -> int:
        return (size - DEFAULT_STACK) * self._driver.info.resident_threads

    def _admit(self, sizes: Mapping[str, int]) -> int:
        """Their total, if the budget has room for it."""
        total, available = 0, self.limit - self.used
        for name, size in sizes.items():
            if size > available - total:
                refusal = DriverError(Status.OUT_OF_MEMORY, "cuMemCreate")
                raise _exhausted(refusal, f"'{name}'", size, available - total, field=name)
            total += size
        return total

    def _insist(self, take: Callable[[], T], what: str, size: int, **members: str) -> T:
        """If the device lacks the memory, tries again once the backlog has freed what it holds."""
        while True:
            try:
                return take()
            except DriverError as error:
                if error.status != Status.OUT_OF_MEMORY:
                    raise translate(
                        error, Code.MemoryAllocation, faulted=None, **members
                    ) from error
                if not self._backlog:
                    available = min(self.limit - self.used, self._driver.free_memory())
                    raise _exhausted(error, what, size, available, **members) from error
            self._backlog.clear()

    def _uncount(self, size: int) -> None:
        self._tensor_bytes -= size

    def _discard(self, address: int) -> None:
        del self.names[address], self._places[address]
        self._driver.discard(address)


def _exhausted(error: DriverError, what: str, size: int, available: int, **members: str) -> Failure:
    error.detail = f"{what} needs {in_bytes(size)}; {in_bytes(available)} is free"
    return translate(
        error, Code.MemoryAllocation, faulted=None, requested=size, available=available, **members
    )
