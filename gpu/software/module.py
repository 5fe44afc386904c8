"""Loads PTX as native code, and reads back what its kernels report."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import pickle
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpu.driver.interface import DEFAULT_STACK, Dim3, DriverError, Finding
from gpu.driver.status import Status
from gpu.software import jit, reports
from gpu.software.memory import READ_ONLY, Memory, address_of, is_device, reserve
from gpu.software.native import abi
from gpu.software.native.library import routine, source_digest
from gpu.software.optimizer import PATIENCE_NS, Optimizer
from gpu.software.printf import Printer
from gpu.software.ptx.image import Image, KernelImage
from gpu.software.ptx.lower import lower
from gpu.software.ptx.syntax import LOAD_CALL

_OPTIMIZED_AT_ONCE = 600
"""Lines of IR. A larger module starts with quick code, and the optimizer takes it from there."""


def warm() -> None:
    """Does ahead of time what a first load would. It starts no thread, so a fork may follow."""
    routine("run_blocks")
    routine("sync_threads")


class Scratch:
    """The memory that one executor thread runs its blocks in."""

    def __init__(self) -> None:
        self._pages = reserve(ctypes.sizeof(abi.Block))
        self.address = address_of(self._pages)

    def forget_local_memory(self) -> None:
        start = abi.Block.local.offset + -abi.Block.local.offset % mmap.PAGESIZE
        self._pages.madvise(mmap.MADV_DONTNEED, start, abi.Block.local.size - mmap.PAGESIZE)

    def close(self) -> None:
        self._pages.close()


class Function:
    """A kernel. `entry` is `i32 (ptr launch, ptr scratch, i64 first_block, i64 end_block)`."""

    def __init__(
        self, image: KernelImage, code: jit.Library, program: abi.Program, variables: dict[str, int]
    ) -> None:
        self.variables = variables
        self.image = image
        self.name = image.name
        self.parameter_sizes = tuple(size for _, size in image.parameters)
        self.static_shared = image.static_shared
        self.max_threads = min(image.max_threads or abi.MAX_THREADS, abi.MAX_THREADS)
        self.bounded = image.bounded
        """Whether it has no loop, no call and no printf, and so must end soon."""
        self.cost = image.cost
        self.entry = routine("run_blocks")
        self.sites = (abi.Site * len(image.sites))()
        self._tables = [
            (ctypes.c_uint16 * len(site.wait.table))(*site.wait.table) for site in image.sites
        ]
        for site, info, table in zip(self.sites, image.sites, self._tables, strict=True):
            site.release = info.wait.release and routine(info.wait.release)
            site.act = info.wait.act and routine(info.wait.act)
            site.operation, site.polls, site.table = info.wait.operation, info.wait.polls, table
        checks = [abi.Check(check.status, check.alignment) for check in image.checks]
        self.checks = (abi.Check * len(checks))(*checks)
        self.program = program
        program.sites = self.sites
        if image.copies_async:
            program.start_copy = routine("start_copy")
            program.await_copies = routine("await_copies")
        program.find_culprit = code.address(image.culprit_symbol)
        program.checks, program.check_count = self.checks, len(checks)
        program.static_shared = image.dynamic_start
        program.parameter_size = sum(image.parameters[-1]) if image.parameters else 0
        program.saved_size = image.saved_size
        program.local_size, program.local_stride = image.local_size, image.local_stride
        self.optimized: jit.Library | None = None
        self.use(code)

    def use(self, code: jit.Library) -> None:
        for site, info in zip(self.sites, self.image.sites, strict=True):
            site.region = code.address(info.symbol)

    def pack(
        self,
        grid: Dim3,
        block: Dim3,
        shared: int,
        args: Sequence[bytes],
        read_only: Iterable[tuple[int, int]] = (),
        *,
        programmatic: bool = False,
        cooperative: bool = False,
    ) -> bytes:
        """The launch record, which may be copied anywhere.

        `read_only` gives pointers by their argument and their offset in it.
        """
        fits = (
            tuple(map(len, args)) == self.parameter_sizes
            and 0 < block[0] * block[1] * block[2] <= abi.MAX_THREADS
            and 0 <= shared <= abi.MAX_SHARED - self.image.dynamic_start
            and self.image.required_block in (None, tuple(block))
        )
        if not fits:
            detail = f"the arguments, block or shared memory do not fit {self.name}"
            raise DriverError(Status.INVALID_VALUE, "cuLaunchKernel", detail)
        record = bytearray(abi.LAUNCH.size + self.program.parameter_size)
        program = ctypes.addressof(self.program)
        abi.LAUNCH.pack_into(record, 0, program, *grid, *block, shared, programmatic, cooperative)
        starts = [abi.LAUNCH.size + offset for offset, _ in self.image.parameters]
        for start, argument in zip(starts, args, strict=True):
            record[start : start + len(argument)] = argument
        for index, offset in read_only:
            if is_device(address := int.from_bytes(args[index][offset : offset + 8], "little")):
                start = starts[index] + offset
                record[start : start + 8] = (address | READ_ONLY).to_bytes(8, "little")
        return bytes(record)


class Module:
    def __init__(self, loader: Loader, image: Image, native: bytes, optimized: bool) -> None:
        self.variables: dict[str, int] = {}
        self.kernels: dict[str, Function] = {}
        with contextlib.ExitStack() as undo:
            self._addresses = (ctypes.c_uint64 * len(image.variables))()
            for index, variable in enumerate(image.variables):
                address = self.variables[variable.name] = loader.memory.alloc(
                    variable.size or 1, LOAD_CALL
                )
                undo.callback(loader.memory.free, address)
                self._addresses[index] = address | READ_ONLY * (variable.space == "const")
            self._initialize(loader.memory, image)
            code = undo.enter_context(contextlib.closing(jit.Library(native)))
            improvable = not (optimized or loader.checking)
            for kernel in image.kernels:
                program = abi.Program(
                    extents=loader.memory.table,
                    variables=ctypes.addressof(self._addresses),
                    print=loader.printer.address,
                    checking=loader.checking,
                    stack=loader.stack,
                    optimizer=loader.optimizer.inbox,
                    patience=PATIENCE_NS if improvable and kernel.ir else 0,
                )
                if loader.watch:
                    program.watch = ctypes.pointer(loader.watch)
                    program.watch_access = routine("watch")
                self.kernels[kernel.name] = Function(kernel, code, program, self.variables)
                loader.functions[ctypes.addressof(program)] = self.kernels[kernel.name]
                undo.callback(loader.forget, ctypes.addressof(program))
            self._undo = undo.pop_all()

    def _initialize(self, memory: Memory, image: Image) -> None:
        placed = list(zip(image.variables, self._addresses, strict=True))
        symbols = image.functions | {variable.name: address for variable, address in placed}
        for variable, address in placed:
            data = bytearray(variable.data)
            for offset, size, symbol, addend, shift in variable.relocations:
                value = ((symbols[symbol] + addend) >> shift) % (1 << 8 * size)
                data[offset : offset + size] = value.to_bytes(size, "little")
            host = memory.host(address) or 0
            ctypes.memset(host, 0, variable.size)
            ctypes.memmove(host, bytes(data), len(data))

    def close(self) -> None:
        """None of its kernels may be running."""
        self._undo.close()


class Loader:
    """One device's modules. With `checking`, kernels also look for races and bank conflicts."""

    def __init__(self, memory: Memory, cache_dir: Path | None, checking: bool = False) -> None:
        self.memory = memory
        self.cache_dir = cache_dir
        self.checking = checking
        self.watch = abi.Watch.from_buffer(reserve(ctypes.sizeof(abi.Watch))) if checking else None
        self.stack = DEFAULT_STACK
        self.printer = Printer(memory)
        self.functions: dict[int, Function] = {}
        """By the address of their `Program`."""
        self._findings: list[Finding] = []
        self._unloading = threading.Lock()
        self.optimizer = Optimizer(self.optimize)

    def load(self, ptx: str, cubin: bytes = b"") -> Module:
        paged = self.memory.paged

        def compile() -> bytes:
            ir, image = lower(ptx, cubin, checking=self.checking, paged=paged)
            small = ir.count("\n") < _OPTIMIZED_AT_ONCE
            return pickle.dumps((image, jit.compile_ir(ir, level=2 if small else 0), small))

        key = f"{source_digest()} {self.checking} {paged} {zlib.crc32(cubin)} {ptx}"
        return Module(self, *pickle.loads(jit.cached(self.cache_dir, key, compile)))

    def set_stack(self, size: int) -> None:
        self.stack = size
        for function in list(self.functions.values()):
            function.program.stack = size

    def optimize(self, program: int) -> None:
        function = self.functions.get(program)
        if not function or function.optimized:
            return
        code = jit.load_ir(zlib.decompress(function.image.ir).decode(), self.cache_dir)
        with self._unloading:
            if self.functions.get(program) is function and not function.optimized:
                function.use(code)
                function.optimized, function.program.patience = code, 0
                return
        code.close()

    def forget(self, program: int) -> None:
        with self._unloading:
            function = self.functions.pop(program)
        self._collect(function)
        if function.optimized:
            function.optimized.close()

    def fault(self, scratch: Scratch, call: str) -> DriverError:
        """What stopped the kernel that last ran in `scratch`."""
        block = abi.Block.from_address(scratch.address)
        if block.faulted_peer:
            block = abi.Block.from_address(block.faulted_peer)
        elif block.peers:
            detail = "the software device cannot map memory for all blocks of a cooperative grid"
            return DriverError(Status.LAUNCH_FAILED, call, detail)
        function = self.functions.get(ctypes.addressof(block.program.contents))
        if not function:
            return DriverError(Status.LAUNCH_FAILED, call, "a kernel faulted and was then unloaded")
        return reports.describe_fault(block, function.image, self.memory, function.variables, call)

    def take_stdout(self) -> str:
        return self.printer.take()

    def take_findings(self) -> list[Finding]:
        for function in list(self.functions.values()):
            self._collect(function)
        findings, self._findings = self._findings, []
        return findings

    def _collect(self, function: Function) -> None:
        if self.checking:
            self._findings += reports.take_findings(function.image, function.sites)
            self._findings += reports.take_global_races(function.image, function.checks)
