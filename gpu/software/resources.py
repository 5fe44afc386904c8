"""The device's memory and modules, and the check that turns work on them into an op."""

from __future__ import annotations

import ctypes
import math
import mmap
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, le
from pathlib import Path
from typing import NamedTuple

from gpu.driver.interface import DeviceInfo, Kernel, Memcpy, Memset, Work
from gpu.driver.status import Status
from gpu.software import command_buffer
from gpu.software.executor import Executor
from gpu.software.handles import Handles, Refused, invalid
from gpu.software.memory import Memory, base_of, is_device, slot_of
from gpu.software.module import Function, Loader, Module

_JUNK = 0xCD
_JUNK_SIZE = 1 << 16
"""How much of a new allocation is made dirty. Touching it all would make large ones slow."""
_start_of = attrgetter("start")


@dataclass(eq=False, slots=True)
class Resource:
    """What an op needs and does not own."""

    name: str
    on_host: bool = False
    live: bool = True


_PAGEABLE = Resource("pageable memory", on_host=True)


class Op(NamedTuple):
    work: Work
    code: bytes
    cost: int
    uses: tuple[Resource, ...]
    form: Hashable
    """What a graph update may not change."""

    @property
    def is_pageable(self) -> bool:
        return _PAGEABLE in self.uses


class _Pin(NamedTuple):
    start: int
    end: int
    address: int


class _Module(NamedTuple):
    loaded: Module
    resource: Resource
    functions: dict[str, int]


@dataclass(slots=True)
class _Function:
    code: Function
    module: Resource
    dynamic_shared: int


class Resources:
    def __init__(
        self, info: DeviceInfo, executor: Executor, cache_dir: Path, checking: bool
    ) -> None:
        self.memory = Memory(info.memory)
        self.loader = Loader(self.memory, cache_dir, checking=checking)
        self.releases = 0
        """Counts what has been freed, so that an exec can tell at a glance that nothing was."""
        self._limits = info.limits
        self._executor = executor
        self._checking = checking
        self._allocations: set[int] = set()
        self._owners: dict[int, Resource] = {}
        self._pins: list[_Pin] = []
        self._modules: Handles[_Module] = Handles("module")
        self._functions: Handles[_Function] = Handles("function")

    # Memory

    def alloc(self, size: int) -> int:
        if size <= 0:
            raise invalid("an allocation cannot be empty")
        address = self.memory.alloc(size)
        ctypes.memset(self.memory.host(address) or 0, _JUNK, min(size, _JUNK_SIZE))
        self._allocations.add(address)
        self._owners[address] = Resource(f"the allocation at {address:#x}")
        return address

    def free(self, address: int) -> None:
        if address not in self._allocations:
            raise invalid(f"{address:#x} is not an allocation")
        self._allocations.remove(address)
        self._release(self._owners.pop(address), partial(self.memory.free, address))

    def pin(self, start: int, size: int) -> int:
        if size <= 0 or start <= 0 or is_device(start) or (start | size) % mmap.PAGESIZE:
            raise invalid("only whole pages of host memory can be registered")
        before = bisect_left(self._pins, start + size, key=_start_of)
        if before and self._pins[before - 1].end > start:
            raise Refused(Status.HOST_MEMORY_ALREADY_REGISTERED, "part of the range is registered")
        address = self.memory.map(start, size)
        self._owners[address] = Resource(f"the pinned memory at {start:#x}", on_host=True)
        insort(self._pins, _Pin(start, start + size, address))
        return address

    def unpin(self, start: int) -> None:
        pin = self._pin_at(start)
        if pin is None or pin.start != start:
            raise Refused(Status.HOST_MEMORY_NOT_REGISTERED, f"no range starts at {start:#x}")
        del self._pins[bisect_left(self._pins, pin)]
        self._release(self._owners.pop(pin.address), partial(self.memory.unmap, pin.address))

    # Modules

    def load(self, ptx: str) -> int:
        self._executor.when_idle()
        module = _Module(self.loader.load(ptx), Resource("a module"), {})
        self._owners.update(dict.fromkeys(module.loaded.variables.values(), module.resource))
        return self._modules.add(module)

    def unload(self, handle: int) -> None:
        module = self._modules.take(handle)
        for function in module.functions.values():
            del self._functions[function]
        for address in module.loaded.variables.values():
            self._owners.pop(address, None)
        self._release(module.resource, module.loaded.close)

    def function(self, handle: int, name: str) -> int:
        module = self._modules[handle]
        if name not in module.functions:
            if not (code := module.loaded.kernels.get(name)):
                raise Refused(Status.NOT_FOUND, f"the module has no kernel {name}")
            self._executor.when_idle()
            allowed = self._limits.shared - code.static_shared
            module.functions[name] = self._functions.add(_Function(code, module.resource, allowed))
        return module.functions[name]

    def parameter_sizes(self, function: int) -> tuple[int, ...]:
        return self._functions[function].code.parameter_sizes

    def allow_shared(self, handle: int, size: int) -> None:
        function = self._functions[handle]
        if not 0 <= size <= self._limits.shared_opt_in - function.code.static_shared:
            raise invalid(f"a block cannot have {size} bytes of dynamic shared memory")
        function.dynamic_shared = size

    def variable(self, handle: int, name: str) -> int:
        if not (address := self._modules[handle].loaded.variables.get(name)):
            raise Refused(Status.NOT_FOUND, f"the module has no variable {name}")
        return address

    # Work

    def op(self, work: Work) -> Op:
        if isinstance(work, Kernel):
            return self._kernel_op(work)
        return self._copy_op(work) if isinstance(work, Memcpy) else self._fill_op(work)

    def node_op(self, work: Work) -> Op:
        op = self.op(work)
        if op.is_pageable:
            raise invalid("a graph can use host memory only if it is pinned")
        return op

    def _kernel_op(self, work: Kernel) -> Op:
        handle, grid, block, shared, args, read_only = work
        function, limits = self._functions[handle], self._limits
        code = function.code
        blocks, threads = math.prod(grid), math.prod(block)
        extents = grid + block
        if min(extents) < 1 or not all(map(le, extents, limits.grid + limits.block)):
            raise invalid(f"the device cannot launch a grid of {grid} blocks of {block} threads")
        if threads > min(code.max_threads, limits.block_threads):
            raise invalid(f"{code.name} cannot have {threads} threads in a block")
        if not 0 <= shared <= function.dynamic_shared:
            raise invalid(f"{code.name} may have {function.dynamic_shared} bytes of dynamic shared")
        bounded = code.bounded and not self._checking
        cost = (
            command_buffer.OP_COST + code.cost * blocks * threads
            if bounded
            else command_buffer.UNBOUNDED
        )
        shared_out = blocks > 1 and cost > command_buffer.WORTH_SHARING and not self._checking
        if shared_out:
            self._executor.start_helpers()
        record = code.pack(grid, block, shared, args, read_only)
        op = command_buffer.kernel(code.entry, record, blocks, shared_out=shared_out)
        return Op(work, op, cost, (function.module,), "kernel")

    def _copy_op(self, work: Memcpy) -> Op:
        target, target_owner = self._locate(work.target, work.size)
        source, source_owner = self._locate(work.source, work.size)
        if 0 < abs(target - source) < work.size:
            raise invalid("the two ends of a copy overlap, which a GPU leaves undefined")
        op, cost = (
            command_buffer.copy(target, source, work.size),
            command_buffer.OP_COST + work.size,
        )
        form = target_owner.on_host, source_owner.on_host
        return Op(work, op, cost, (target_owner, source_owner), form)

    def _fill_op(self, work: Memset) -> Op:
        address, value, width, elements = work
        if width not in (1, 2, 4) or address % width or not 0 <= value < 1 << 8 * width:
            raise invalid(f"cannot fill {address:#x} with {value} in elements of {width} bytes")
        target, owner = self._locate(address, width * elements)
        if owner is _PAGEABLE:
            raise invalid("the device cannot fill pageable memory")
        op, cost = (
            command_buffer.fill(target, value, width, elements),
            command_buffer.OP_COST + width * elements,
        )
        return Op(work, op, cost, (owner,), owner.on_host)

    def _locate(self, address: int, size: int) -> tuple[int, Resource]:
        """Where the bytes are in this process, and whose they are."""
        if size <= 0 or address <= 0:
            raise invalid(f"there is no such memory as {size} bytes at {address:#x}")
        if not is_device(address):
            if not (pin := self._pin_at(address)):
                return address, _PAGEABLE
            address = pin.address + address - pin.start
        owner = self._owners.get(base_of(slot_of(address)))
        host = self.memory.host(address, size)
        if owner is None or host is None:
            raise invalid(f"no allocation holds {size} bytes at {address:#x}")
        return host, owner

    def _pin_at(self, host: int) -> _Pin | None:
        pins = self._pins[:]  # The other thread may be pinning.
        before = bisect_right(pins, host, key=_start_of)
        return pins[before - 1] if before and host < pins[before - 1].end else None

    def _release(self, resource: Resource, release: Callable[[], None]) -> None:
        """New work is refused from now on. Work already queued finishes first, as on a GPU."""
        resource.live = False
        self.releases += 1
        self._executor.when_idle(release)
