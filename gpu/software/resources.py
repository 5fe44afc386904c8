"""The device's memory and modules, and the check that turns work on them into an op."""

from __future__ import annotations

import math
import mmap
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, le, mod
from pathlib import Path
from typing import NamedTuple

from gpu.driver.interface import (
    DEFAULT_STACK,
    DeviceInfo,
    DriverError,
    Gemm,
    Kernel,
    Matrix,
    Memcpy,
    Memset,
    Work,
)
from gpu.driver.status import Status
from gpu.software import command_buffer, products
from gpu.software.executor import Executor
from gpu.software.handles import Handles, Refused, invalid
from gpu.software.memory import Memory, is_device
from gpu.software.module import Function, Loader, Module
from gpu.software.native import abi
from gpu.software.native.library import routine
from gpu.software.ptx.refusals import explaining
from gpu.software.ptx.syntax import LOAD_CALL
from gpu.software.ranges import Ranges

_PORTABLE_CLUSTER = 8
_RESERVED_SHARED = 1024
"""What the driver keeps of a multiprocessor's shared memory, for each block."""
_start_of = attrgetter("start")


@dataclass(eq=False, slots=True)
class Resource:
    """What an op needs and does not own."""

    name: str
    on_host: bool = False
    live: bool = True


_PAGEABLE = Resource("pageable memory", on_host=True)


class Op(NamedTuple):
    work: Work | Gemm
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
        self.memory = Memory(info.memory, paged=not info.checks_bounds)
        self.ranges = Ranges(self.memory)
        self.loader = Loader(self.memory, cache_dir, checking=checking)
        self.releases = 0
        """Counts what has been freed, so that an exec can tell at a glance that nothing was."""
        self._limits = info.limits
        self._executor = executor
        self._checking = checking
        self._multiprocessors, self._threads = info.multiprocessors, info.resident_threads
        self._products: set[Hashable] | None = None
        """The forms of those that have been used, once cuBLAS is loaded."""
        self._owners: dict[int, Resource] = {}
        self._pins: list[_Pin] = []
        self._modules: Handles[_Module] = Handles("module")
        self._functions: Handles[_Function] = Handles("function")

    # Memory

    def map(self, start: int, size: int) -> None:
        self.ranges.map(start, size)
        self._owners[start] = Resource(f"the pages at {start:#x}")

    def unmap(self, start: int, size: int) -> None:
        close = self.ranges.unmap(start, size)
        self._expire(self._owners.pop(start))
        self._executor.retire(close)

    def carve(self, address: int, size: int) -> int:
        tensor = self.ranges.carve(address, size)
        if not self.memory.paged:
            self._owners[tensor] = Resource(f"the tensor at {tensor:#x}")
        return tensor

    def discard(self, tensor: int) -> None:
        self.ranges.discard(tensor)
        if not self.memory.paged:
            self._expire(self._owners.pop(tensor))

    def set_stack(self, size: int) -> None:
        if not 0 <= size <= abi.MAX_LOCAL:
            raise invalid(f"a thread cannot have {size} bytes of stack")
        growth = (max(size, DEFAULT_STACK) - max(self.loader.stack, DEFAULT_STACK)) * self._threads
        if growth > self.memory.capacity - self.memory.used:
            raise Refused(Status.OUT_OF_MEMORY, "")
        self._executor.when_idle(self._executor.forget_local_memory)
        self.memory.capacity -= growth
        self.loader.set_stack(size)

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

    def load(self, cubin: bytes, ptx: str) -> int:
        if cubin and not ptx:
            feature = "a cubin without its PTX"
            detail = f"the software device does not support {feature}"
            raise DriverError(Status.NOT_SUPPORTED, LOAD_CALL, detail, feature=feature)
        self._executor.when_idle()
        with explaining(ptx, assembled=bool(cubin)):
            module = _Module(self.loader.load(ptx, cubin), Resource("a module"), {})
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

    def load_cublas(self) -> None:
        if self._products is None:
            self._executor.when_idle()
            self._products = set()

    def variable(self, handle: int, name: str) -> int:
        if not (address := self._modules[handle].loaded.variables.get(name)):
            raise Refused(Status.NOT_FOUND, f"the module has no variable {name}")
        return address

    # Work

    def ops(self, work: Work | Gemm) -> list[Op]:
        """Like cuBLAS at times, a product first clears a part of its workspace."""
        if not isinstance(work, Gemm):
            return [self.op(work)]
        return [self._fill_op(Memset(work.workspace, 0, 4, 1)), self._product_op(work)]

    def op(self, work: Work) -> Op:
        if isinstance(work, Kernel):
            return self._kernel_op(work)
        return self._copy_op(work) if isinstance(work, Memcpy) else self._fill_op(work)

    def node_ops(self, work: Work | Gemm) -> list[Op]:
        ops = self.ops(work)
        if any(op.is_pageable for op in ops):
            raise invalid("a graph can use host memory only if it is pinned")
        return ops

    def node_op(self, work: Work, replacing: Work | Gemm | None = None) -> Op:
        """New parameters for a node leave it its attributes."""
        if isinstance(work, Kernel) and isinstance(replacing, Kernel):
            work = work._replace(
                programmatic=replacing.programmatic,
                cooperative=replacing.cooperative,
                cluster=replacing.cluster,
            )
        return self.node_ops(work)[0]

    def _kernel_op(self, work: Kernel) -> Op:
        handle, grid, block, shared, args = work[:5]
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
        if work.has_attributes or code.image.required_cluster:
            self._check_attributes(work, code)
        bounded = code.bounded and not self._checking
        cost = (
            command_buffer.OP_COST + code.cost * blocks * threads
            if bounded
            else command_buffer.UNBOUNDED
        )
        alone = self._checking or work.cooperative
        shared_out = blocks > 1 and cost > command_buffer.WORTH_SHARING and not alone
        if shared_out:
            self._executor.start_helpers()
        read_only = [*((index, 0) for index in work.read_only), *work.read_only_members]
        record = code.pack(
            *(grid, block, shared, args, [] if self.memory.paged else read_only),
            programmatic=work.programmatic,
            cooperative=work.cooperative,
        )
        entry = routine("run_together") if work.cooperative else code.entry
        op = command_buffer.kernel(entry, record, blocks, shared_out=shared_out)
        form = "kernel", work.programmatic, work.cooperative, work.cluster
        return Op(work, op, cost, (function.module,), form)

    def _check_attributes(self, work: Kernel, code: Function) -> None:
        if work.programmatic and not code.image.waits:
            raise invalid(f"{code.name} never waits, so on a GPU it would race with those before")
        required = code.image.required_cluster
        if (cluster := work.cluster or required) and (
            not 1 <= math.prod(cluster) <= _PORTABLE_CLUSTER
            or any(map(mod, work.grid, cluster))
            or required not in (None, cluster)
        ):
            detail = f"{code.name} cannot have clusters of {cluster} in a grid of {work.grid}"
            raise Refused(Status.INVALID_CLUSTER_SIZE, detail)
        if work.cooperative:
            limits, threads = self._limits, math.prod(work.block)
            most = self._multiprocessors * min(
                limits.multiprocessor_blocks,
                limits.multiprocessor_threads // (threads + -threads % abi.WARP),
                limits.multiprocessor_shared
                // (code.static_shared + work.shared + _RESERVED_SHARED),
            )
            if math.prod(work.grid) > most:
                detail = f"the device holds at most {most} blocks of {code.name} at once"
                raise Refused(Status.COOPERATIVE_LAUNCH_TOO_LARGE, detail)

    def _product_op(self, work: Gemm) -> Op:
        if self._products is None:
            raise Refused(Status.NOT_INITIALIZED, "cuBLAS is not loaded")
        matrices: list[Matrix] = []
        uses = [self._locate(work.workspace, work.workspace_size, writes=True)[1]]
        for matrix, rows, columns, dtype in products.operands(work):
            size = products.span(matrix, rows, columns, dtype, work.batch)
            host, owner = self._locate(matrix.address, size, writes=not matrices)
            if owner is _PAGEABLE:
                raise invalid("a product cannot use pageable memory")
            matrices.append(matrix._replace(address=host))
            uses.append(owner)
        if work.form not in self._products:  # cuBLAS loads each of its kernels at first use.
            self._executor.when_idle()
            self._products.add(work.form)
        target, left, right = matrices
        record = products.record(work._replace(target=target, left=left, right=right))
        op = command_buffer.kernel(products.ENTRY, record, 1, shared_out=False)
        cost = command_buffer.OP_COST + work.batch * work.m * work.n * work.k
        return Op(work, op, cost, tuple(uses), "product")

    def _copy_op(self, work: Memcpy) -> Op:
        target, target_owner = self._locate(work.target, work.size, writes=True)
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
        target, owner = self._locate(address, width * elements, writes=True)
        if owner is _PAGEABLE:
            raise invalid("the device cannot fill pageable memory")
        op, cost = (
            command_buffer.fill(target, value, width, elements),
            command_buffer.OP_COST + width * elements,
        )
        return Op(work, op, cost, (owner,), owner.on_host)

    def _locate(self, address: int, size: int, writes: bool = False) -> tuple[int, Resource]:
        """Where the bytes are in this process, and whose they are."""
        if size <= 0 or address <= 0:
            raise invalid(f"there is no such memory as {size} bytes at {address:#x}")
        if not is_device(address):
            if not (pin := self._pin_at(address)):
                return address, _PAGEABLE
            address = pin.address + address - pin.start
        extent, host = self.memory.extent(address), self.memory.host(address, size)
        if not extent or host is None or not (owner := self._owners.get(extent.base)):
            raise invalid(f"no allocation holds {size} bytes at {address:#x}")
        if writes and not extent.writable:
            raise invalid(f"the memory at {address:#x} is read-only")
        return host, owner

    def _pin_at(self, host: int) -> _Pin | None:
        pins = self._pins[:]  # The other thread may be pinning.
        before = bisect_right(pins, host, key=_start_of)
        return pins[before - 1] if before and host < pins[before - 1].end else None

    def _release(self, resource: Resource, release: Callable[[], None]) -> None:
        """New work is refused from now on. Work already queued finishes first, as on a GPU."""
        self._expire(resource)
        self._executor.when_idle(release)

    def _expire(self, resource: Resource) -> None:
        resource.live = False
        self.releases += 1
