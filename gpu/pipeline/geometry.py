"""The sizes of a launch, held to the limits of its device and its kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from gpu.compiler.binary import Signature
from gpu.driver.interface import DeviceInfo, Dim3
from gpu.errors import Code, Failure
from gpu.pipeline.expressions import Expression, integer, names_in
from gpu.pipeline.model import KernelStep, Shape
from gpu.pipeline.plan import Values
from gpu.pipeline.sizes import round_up, size_of

_DEFAULT_BLOCKS = {1: (256,), 2: (16, 16), 3: (8, 8, 4)}
_WARP = 32
_FIRST_CLUSTER_ARCH = 90
_MAX_CLUSTER = 8
"""The most blocks that every card with clusters takes."""


@dataclass(frozen=True)
class Geometry:
    grid: Shape
    block: Shape
    covers: bool
    shared: Expression
    cluster: Dim3 | None
    cooperative: bool
    signature: Signature = field(hash=False)
    device: DeviceInfo = field(compare=False)
    kernel: str = field(compare=False)
    step: str | None = field(compare=False)

    @classmethod
    def of(cls, step: KernelStep, signature: Signature, device: DeviceInfo) -> Geometry:
        default = signature.block or _DEFAULT_BLOCKS[len(step.grid)]
        return cls(
            step.grid,
            step.block or tuple(map(integer, default)),
            step.covers,
            step.shared,
            step.cluster,
            signature.cooperative if step.cooperative is None else step.cooperative,
            signature,
            device,
            step.kernel,
            step.label,
        )

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in((*self.grid, *self.block, self.shared))

    def check_fixed_sizes(self) -> None:
        """Finds at submit what would fail whatever the request."""
        self._check_cluster()
        if not self.names:
            self.measure({})
        if not names_in(self.block):
            self._check_block(self._dim3(self.block, {}, "block"))
        if self.shared.constant is not None:
            self._check_shared(size_of(self.shared, {}, "shared", self.step))

    def measure(self, values: Values) -> tuple[Dim3, Dim3, int] | None:
        """The grid, the block and the shared bytes; None for a launch of no threads."""
        grid = self._dim3(self.grid, values, "threads" if self.covers else "grid")
        block = self._dim3(self.block, values, "block")
        shared = size_of(self.shared, values, "shared", self.step)
        if 0 in grid or (0 in block and not self.covers):
            return None
        if 0 in block:
            detail = f"an empty block cannot cover the threads of '{self.kernel}'"
            failure = self._failure(Code.InvalidLaunchConfig, detail, 0, 1, field="block")
            failure.hint = "Give `block` a size of at least 1."
            raise failure
        cluster = self.cluster or self.signature.cluster or (1, 1, 1)
        if self.covers:
            x, y, z = (round_up(-(-grid[i] // block[i]), cluster[i]) for i in range(3))
            grid = x, y, z
        self._check_block(block)
        self._check_shared(shared)
        for axis, size, limit in zip("xyz", grid, self.device.limits.grid, strict=True):
            self._hold(size, limit, "grid", f"blocks along {axis}")
        for axis, size, unit in zip("xyz", grid, cluster, strict=True):
            if size % unit:
                detail = f"{size} blocks along {axis}, which its clusters of {unit} do not divide"
                hint = "Make each size of `grid` a multiple of the cluster's, or give `threads`."
                raise self._misfit(detail, hint, size, unit, "grid")
        if self.cooperative:
            self._check_resident(grid, block, shared)
        return grid, block, shared

    def _dim3(self, sizes: Shape, values: Values, what: str) -> Dim3:
        x, y, z, *_ = *[size_of(size, values, what, self.step) for size in sizes], 1, 1
        return x, y, z

    def _check_block(self, block: Dim3) -> None:
        threads = math.prod(block)
        self._hold(threads, self.device.limits.block_threads, "block", "threads a block")
        for axis, size, limit in zip("xyz", block, self.device.limits.block, strict=True):
            self._hold(size, limit, "block", f"threads along {axis}")
        if (required := self.signature.block) and threads and block != required:
            detail = f"a block of {_spell(block)}, but was compiled for {_spell(required)}"
            hint = "Leave `block` out: it defaults to the kernel's .reqntid."
            raise self._misfit(detail, hint, threads, math.prod(required), "block")
        if bound := self.signature.max_threads:
            self._hold(threads, bound, "block", "threads a block, past its __launch_bounds__")
        if registers := self.signature.registers:
            # Hardware hands out registers to a warp by 256, and counts warps by 4.
            needed = round_up(registers * _WARP, 256) * round_up(threads, 4 * _WARP) // _WARP
            if needed > (limit := self.device.limits.block_registers):
                detail = (
                    f"'{self.kernel}' uses {registers} registers a thread, so a block of "
                    f"{threads} needs {needed}; the limit is {limit}"
                )
                raise self._failure(
                    Code.RegisterAllocation, detail, needed, limit, registers=registers
                )

    def _check_shared(self, shared: int) -> None:
        static = self.signature.static_shared
        if static > (limit := self.device.limits.shared):
            detail = (
                f"'{self.kernel}' declares {static} bytes of shared memory; the limit is {limit}"
            )
            failure = self._failure(Code.InvalidLaunchConfig, detail, static, limit, field="shared")
            failure.hint = "Make the array `extern __shared__`, and give its bytes as `shared`."
            raise failure
        total = shared + static
        self._hold(total, self.device.limits.shared_opt_in, "shared", "bytes of shared memory")

    def _check_cluster(self) -> None:
        given, own = self.cluster, self.signature.cluster
        if given and self.device.arch < _FIRST_CLUSTER_ARCH:
            detail = f"clusters need sm_{_FIRST_CLUSTER_ARCH}; the device is sm_{self.device.arch}"
            raise Failure(
                Code.NotSupported, detail, step=self.step, kernel=self.kernel, feature="clusters"
            )
        if given and own and given != own:
            detail = f"clusters of {_spell(given)}, but was compiled for {_spell(own)}"
            hint = "Leave `cluster` out: it defaults to the kernel's __cluster_dims__."
            raise self._misfit(detail, hint, math.prod(given), math.prod(own), "cluster")
        self._hold(math.prod(given or own or ()), _MAX_CLUSTER, "cluster", "blocks a cluster")

    def _check_resident(self, grid: Dim3, block: Dim3, shared: int) -> None:
        """Every block of a cooperative launch must be on the device at once."""
        limits, warps = self.device.limits, -(-math.prod(block) // _WARP)
        # Each quarter of a multiprocessor has its own registers.
        registers = round_up((self.signature.registers or 1) * _WARP, 256)
        reserved = 1024 if self.device.arch >= 80 else 0
        memory = round_up(
            shared + self.signature.static_shared + reserved, 128 if reserved else 256
        )
        limit = self.device.multiprocessors * min(
            limits.multiprocessor_blocks,
            limits.multiprocessor_threads // _WARP // warps,
            limits.block_registers // 4 // registers * 4 // warps,
            limits.multiprocessor_shared // (memory or 1),
        )
        if (blocks := math.prod(grid)) > limit:
            detail = f"{blocks} blocks, but only {limit} fit at once, as a cooperative launch needs"
            hint = (
                "For grid.sync(), launch at most `limit` blocks, and have them loop over the work."
            )
            raise self._misfit(detail, hint, blocks, limit, "grid")

    def _misfit(self, launch: str, hint: str, got: int, limit: int, what: str) -> Failure:
        detail = f"'{self.kernel}' is launched with {launch}"
        failure = self._failure(Code.InvalidLaunchConfig, detail, got, limit, field=what)
        failure.hint = hint
        return failure

    def _hold(self, got: int, limit: int, what: str, unit: str) -> None:
        if got > limit:
            detail = f"'{self.kernel}' is launched with {got} {unit}; the limit is {limit}"
            raise self._failure(Code.InvalidLaunchConfig, detail, got, limit, field=what)

    def _failure(self, code: Code, detail: str, got: int, limit: int, **more: object) -> Failure:
        failure = Failure(code, detail, step=self.step, kernel=self.kernel, limit=limit)
        failure.members |= {"got": got if got.bit_length() < 64 else str(got), **more}
        return failure


def _spell(sizes: Dim3) -> str:
    return " x ".join(map(str, sizes))
