"""NumPy 2's broadcasting, type promotion and casts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpu.compute import operations
from gpu.compute.operations import COMPARISONS, OPERATIONS
from gpu.compute.sizes import is_unit, may_be_huge
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    Apply,
    Literal,
    RoundedCount,
    Value,
)
from gpu.pipeline.expressions import ONE, Expression, integer, minimum
from gpu.pipeline.model import Shape
from gpu.pipeline.types import BFLOAT16, DTYPES, INTEGER_RANGES, DType, is_float, is_integer

WHERE = "{0} ? {1} : {2}"


def same_size(trace: Trace, size: Expression, value: Value, axis: int) -> Expression:
    """Requires `size` of an axis of `value`, and returns the plainer way to spell it."""
    other = value.shape[axis]
    if other == size:
        return size
    what = f"axis {axis % value.rank} of {value}"
    trace.require(other, size, size, what, value.name)
    return min(size, other, key=lambda e: (e.constant is None, len(str(e))))


def fit_size(trace: Trace, size: Expression, value: Value, axis: int) -> Expression:
    """As `same_size`, but the axis of `value` may stretch.

    Only a size that is written as 1 does. A dim that happens to be 1 is refused, which keeps the
    indexing of every kernel independent of the request.
    """
    other = value.shape[axis]
    if other == size or not is_unit(other):
        return same_size(trace, size, value, axis)
    if other != ONE:
        what = f"axis {axis % value.rank} of {value}"
        trace.require(other, minimum(size, 1), None, what, value.name)
    return size


def broadcast(trace: Trace, values: Sequence[Value], *, skip: int = 0) -> Shape:
    """The shape that `values` broadcast to, leaving out their last `skip` axes."""
    shape = []
    for axis in range(-max(value.rank for value in values), -skip):
        having = [value for value in values if value.rank >= -axis]
        sizes = (value.shape[axis] for value in having)
        size = min(sizes, key=lambda e: (e == ONE, is_unit(e)))
        for value in having:
            size = fit_size(trace, size, value, axis)
        shape.append(size)
    return tuple(shape)


def cast(trace: Trace, value: Value, dtype: DType) -> Value:
    """A weak integer must fit; all else converts as `astype` does, but saturating."""
    if value.weak and value.exact is not None and is_integer(dtype):
        low, high = map(integer, INTEGER_RANGES[dtype])
        trace.require(value.exact, low, high, f"the integer {value.exact}, as {dtype.name},")
    if isinstance(value, Literal) and (value.weak or value.dtype == BOOL):
        return Literal(dtype, (), _convert(value.number, dtype))
    if value.weak and value.exact is not None and is_float(dtype) and may_be_huge(value.exact):
        value = RoundedCount(FLOAT64, (), value.exact)
    if value.dtype == dtype:
        return replace(value, weak=False) if value.weak else value
    return converted(value, dtype)


def converted(value: Value, dtype: DType) -> Value:
    """The cast of a tensor, which needs no check."""
    template = operations.cast_template(value.dtype, dtype)
    return Apply(dtype, value.shape, template, (value,), operation="cast")


def _convert(number: bool | int | float, dtype: DType) -> bool | int | float:
    if dtype == BOOL:
        return bool(number)
    if is_float(dtype):
        with np.errstate(all="ignore"):
            return float(np.float64(number).astype(dtype))
    low, high = INTEGER_RANGES[dtype]
    return 0 if math.isnan(number) else int(min(max(number, low), high))


def loop_types(name: str, ufunc: np.ufunc, values: Sequence[Value]) -> list[DType]:
    """The types that NumPy casts each operand to, and then that of the result.

    bfloat16 promotes as float16 does, and the two meet in float32.
    """
    strong = {value.dtype for value in values if not value.weak}
    half = FLOAT32 if {BFLOAT16, FLOAT16} <= strong else FLOAT16

    def stand_in(value: Value) -> Any:
        if value.weak and strong:
            return float if is_float(value.dtype) else int
        return half if operations.is_half(value.dtype) else value.dtype

    try:
        found = ufunc.resolve_dtypes((*map(stand_in, values), None))
    except TypeError:
        raise _no_loop(name, values) from None
    return [BFLOAT16 if d == FLOAT16 and BFLOAT16 in strong else DTYPES[d.name] for d in found]


def _no_loop(name: str, values: Sequence[Value]) -> LoweringError:
    return LoweringError(f"{name} does not take {' and '.join(v.dtype.name for v in values)}")


def apply(trace: Trace, name: str, *values: Value) -> Value:
    """One of `OPERATIONS`."""
    if name in COMPARISONS and not any(is_float(value.dtype) for value in values):
        values = tuple(_comparable(trace, value, values) for value in values)
    operation = OPERATIONS[name]
    *types, result = loop_types(name, operation.ufunc, values)
    template = operations.template_for(operation, types[0], result)
    if template is None:
        raise _no_loop(name, values)
    shape = broadcast(trace, values)
    operands = tuple(cast(trace, value, dtype) for value, dtype in zip(values, types, strict=True))
    alarm = None
    if set(types) == {INT64, UINT64}:
        template = f"compare({{0}}, {{1}}) {COMPARISONS[name]} 0"
    elif name == "power":
        template, alarm = _power(trace, template, operands[1])
    return trace.lighten(Apply(result, shape, template, operands, alarm, name))


def _comparable(trace: Trace, value: Value, both: Sequence[Value]) -> Value:
    """Any integer may be compared with a tensor, even one past the range of its type."""
    if not value.weak:
        return value
    if not isinstance(value, Literal):
        return cast(trace, value, INT64)
    ranges = [INTEGER_RANGES[other.dtype] for other in both if not other.weak]
    if any(low <= value.number <= high for low, high in ranges):
        return value
    return cast(trace, value, UINT64 if value.number > INTEGER_RANGES[INT64][1] else INT64)


_SHORT_POWERS = {2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1 / {0}", 0.5: "sqrt({0})"}


def _power(trace: Trace, template: str, exponent: Value) -> tuple[str, int | None]:
    known = exponent.number if isinstance(exponent, Literal) else None
    if is_float(exponent.dtype):
        if known is not None and known in _SHORT_POWERS:
            return operations.rounded(_SHORT_POWERS[known], exponent.dtype), None
    elif known is not None and known < 0:
        raise LoweringError("an integer cannot be raised to a negative power; cast it to a float")
    elif known is None and exponent.dtype.kind == "i":
        alarm = trace.alarm(exponent, "integer exponents of at least 0", "a negative one")
        return "power({0}, checked_exponent({1}, {2}))", alarm
    return template, None


def where(trace: Trace, condition: Value, x: Value, y: Value, /) -> Value:
    dtype = loop_types("where", np.maximum, (x, y))[-1]
    operands = cast(trace, condition, BOOL), cast(trace, x, dtype), cast(trace, y, dtype)
    return Apply(dtype, broadcast(trace, operands), WHERE, operands, operation="where")


def clip(trace: Trace, x: Value, /, min: Value | None = None, max: Value | None = None) -> Value:
    if is_integer(x.dtype):  # A literal bound past the range of the type clips nothing.
        low, high = INTEGER_RANGES[x.dtype]
        if isinstance(min, Literal) and min.exact and min.number < low:
            min = None
        if isinstance(max, Literal) and max.exact and max.number > high:
            max = None
    x = apply(trace, "maximum", x, min) if min else x
    return apply(trace, "minimum", x, max) if max else x
