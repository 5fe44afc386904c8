"""Evaluates sizes and requirements, and says which one was wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpu.compiler.binary import Signature
from gpu.driver.interface import Dim3, LaunchLimits
from gpu.errors import Code, Failure, in_bytes
from gpu.pipeline.expressions import Expression, ExpressionError, names_in
from gpu.pipeline.model import Requirement, Shape
from gpu.pipeline.plan import Values
from gpu.pipeline.types import DType

MAX_TENSOR = 1 << 48
_MAX_PRODUCT_SIZE = 2**31 - 1
_WARP = 32


def value_of(expression: Expression, values: Values, what: str, step: str | None = None) -> int:
    if expression.constant is not None:
        return expression.constant
    try:
        return expression.evaluate(values)
    except ExpressionError as error:
        detail = f"{expression} has no value{_where([expression], values)}: {error}"
        raise _invalid(detail, what, "an integer", str(error), step) from None


def size_of(expression: Expression, values: Values, what: str, step: str | None = None) -> int:
    size = value_of(expression, values, what, step)
    if size < 0:
        detail = f"a size of '{what}' is {size}{_where([expression], values)}"
        raise _invalid(detail, what, "at least 0", str(size), step)
    return size


def byte_size(name: str, dtype: DType, shape: tuple[int, ...]) -> int:
    # NumPy refuses an empty array too, if its other axes are too long together.
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR:
        detail = f"'{name}' is larger than {in_bytes(MAX_TENSOR)}"
        hint = "Use a smaller shape."
        raise Failure(Code.TooLarge, detail, hint=hint, limit=MAX_TENSOR, field=name)
    return math.prod(shape) * dtype.itemsize


def too_many_nodes(limit: int, step: str | None = None) -> Failure:
    return Failure(
        Code.TooLarge,
        f"the graph would have more than {limit} nodes after unrolling",
        hint="Loop on the device with `while`, or raise --max-nodes.",
        step=step,
        limit=limit,
    )


def _invalid(detail: str, what: str, expected: str, got: str, step: str | None) -> Failure:
    return Failure(Code.InvalidParameter, detail, step=step, field=what, expected=expected, got=got)


def _where(expressions: Iterable[Expression], values: Values) -> str:
    names = [name for name in sorted(names_in(expressions)) if not name.startswith("$")]
    return f", where {', '.join(f'{name} = {values[name]}' for name in names)}" if names else ""


@dataclass(frozen=True)
class Check:
    """A requirement, and the step that has it."""

    requirement: Requirement
    step: str | None = field(compare=False)

    @cached_property
    def expressions(self) -> tuple[Expression, ...]:
        value, low, high, *_ = self.requirement
        return tuple(e for e in (value, low, high) if e is not None)

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in(self.expressions)

    def verify(self, values: Values) -> None:
        value, low, high, name, what, _ = self.requirement
        got = value_of(value, values, name, self.step)
        least = None if low is None else value_of(low, values, name, self.step)
        most = None if high is None else value_of(high, values, name, self.step)
        if (least is None or least <= got) and (most is None or got <= most):
            return
        if least is None or most is None:
            expected = f"at least {least}" if most is None else f"at most {most}"
        else:
            expected = str(least) if least == most else f"from {least} to {most}"
        detail = f"{what} must be {expected}, but is {got}{_where(self.expressions, values)}"
        raise _invalid(detail, name, expected, str(got), self.step)


def open_checks(requirements: Iterable[Requirement], step: str | None) -> tuple[Check, ...]:
    """Those that depend on the request. One that no request can meet fails here."""
    checks = []
    for requirement in requirements:
        check = Check(requirement._replace(step=None), requirement.step or step)
        value, low, high, *_ = requirement
        if not check.names:
            check.verify({})
        elif not (_is_ordered(low, value) and _is_ordered(value, high)):
            checks.append(check)
    return tuple(checks)


def _is_ordered(low: Expression | None, high: Expression | None) -> bool:
    if low is None or high is None:
        return True
    gap = (high - low).constant
    return gap is not None and gap >= 0


@dataclass(frozen=True)
class Count:
    """A size that a graph is captured for: the bytes of a copy or a fill, or rounds to unroll."""

    expression: Expression
    what: str = field(compare=False)
    step: str | None = field(compare=False)

    @property
    def names(self) -> frozenset[str]:
        return self.expression.names

    def measure(self, values: Values) -> int:
        return size_of(self.expression, values, self.what, self.step)


class ProductShape(NamedTuple):
    extents: tuple[int, ...]
    leading: tuple[int, ...]
    strides: tuple[int, ...]
    scalars: tuple[int, ...]


@dataclass(frozen=True)
class ProductSizes:
    """All that a cuBLAS call is captured for."""

    extents: Shape
    """m, n, k and the batch."""
    leading: Shape
    strides: Shape
    scalars: frozenset[str]
    """Others that the call depends on. They are part of the key, as its nodes take no patches."""
    step: str | None = field(compare=False)

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in((*self.extents, *self.leading, *self.strides)) | self.scalars

    def measure(self, values: Values) -> ProductShape | None:
        """None for an empty product."""
        extents, leading, strides = (
            tuple([size_of(size, values, "product", self.step) for size in sizes])
            for sizes in (self.extents, self.leading, self.strides)
        )
        if not all(extents):
            return None
        if (largest := max(*extents, *leading)) > _MAX_PRODUCT_SIZE:
            detail = f"a product has a size of {largest}; the limit is {_MAX_PRODUCT_SIZE}"
            hint = "Use a smaller shape."
            raise Failure(Code.TooLarge, detail, hint=hint, step=self.step, limit=_MAX_PRODUCT_SIZE)
        scalars = tuple(int(values[name]) for name in sorted(self.scalars))
        return ProductShape(extents, leading, strides, scalars)


@dataclass(frozen=True)
class Geometry:
    """The sizes of a launch, held to the limits of its device and its kernel."""

    grid: Shape
    block: Shape
    covers: bool
    shared: Expression
    signature: Signature = field(hash=False)
    limits: LaunchLimits = field(compare=False)
    kernel: str = field(compare=False)
    step: str | None = field(compare=False)

    @cached_property
    def names(self) -> frozenset[str]:
        return names_in((*self.grid, *self.block, self.shared))

    def check_fixed_sizes(self) -> None:
        """Finds at submit what would fail whatever the request."""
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
        if self.covers:
            grid = -(-grid[0] // block[0]), -(-grid[1] // block[1]), -(-grid[2] // block[2])
        self._check_block(block)
        self._check_shared(shared)
        for axis, size, limit in zip("xyz", grid, self.limits.grid, strict=True):
            self._hold(size, limit, "grid", f"blocks along {axis}")
        return grid, block, shared

    def _dim3(self, sizes: Shape, values: Values, what: str) -> Dim3:
        x, y, z, *_ = *[size_of(size, values, what, self.step) for size in sizes], 1, 1
        return x, y, z

    def _check_block(self, block: Dim3) -> None:
        threads = math.prod(block)
        self._hold(threads, self.limits.block_threads, "block", "threads a block")
        for axis, size, limit in zip("xyz", block, self.limits.block, strict=True):
            self._hold(size, limit, "block", f"threads along {axis}")
        if bound := self.signature.max_threads:
            self._hold(threads, bound, "block", "threads a block, past its __launch_bounds__")
        if registers := self.signature.registers:
            # Hardware hands out registers to a warp by 256, and counts warps by 4.
            needed = round_up(registers * _WARP, 256) * round_up(threads, 4 * _WARP) // _WARP
            if needed > (limit := self.limits.block_registers):
                detail = (
                    f"'{self.kernel}' uses {registers} registers a thread, so a block of "
                    f"{threads} needs {needed}; the limit is {limit}"
                )
                raise self._failure(
                    Code.RegisterAllocation, detail, needed, limit, registers=registers
                )

    def _check_shared(self, shared: int) -> None:
        static = self.signature.static_shared
        if static > (limit := self.limits.shared):
            detail = (
                f"'{self.kernel}' declares {static} bytes of shared memory; the limit is {limit}"
            )
            failure = self._failure(Code.InvalidLaunchConfig, detail, static, limit, field="shared")
            failure.hint = "Make the array `extern __shared__`, and give its bytes as `shared`."
            raise failure
        total = shared + static
        self._hold(total, self.limits.shared_opt_in, "shared", "bytes of shared memory")

    def _hold(self, got: int, limit: int, what: str, unit: str) -> None:
        if got > limit:
            detail = f"'{self.kernel}' is launched with {got} {unit}; the limit is {limit}"
            raise self._failure(Code.InvalidLaunchConfig, detail, got, limit, field=what)

    def _failure(self, code: Code, detail: str, got: int, limit: int, **more: object) -> Failure:
        failure = Failure(code, detail, step=self.step, kernel=self.kernel, limit=limit)
        failure.members |= {"got": got if got.bit_length() < 64 else str(got), **more}
        return failure


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
