"""The functions that combine many elements: reductions, scans and products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpu.compute.elementwise import (
    apply,
    broadcast,
    cast,
    loop_types,
    same_size,
    where,
)
from gpu.compute.operations import is_half
from gpu.compute.shaping import Axes, chosen_axes, ravel
from gpu.compute.sizes import elements
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT32,
    UINT64,
    Apply,
    MatrixProduct,
    Pick,
    Reduction,
    Scan,
    Value,
    View,
    count,
    number,
)
from gpu.compute.views import axis_of, reshaped
from gpu.pipeline.expressions import ONE, maximum, names_in, product
from gpu.pipeline.types import DType, is_float


def accumulator(dtype: DType) -> DType:
    """Integers add up unsigned, where C++ defines the overflow."""
    if is_float(dtype):
        return FLOAT32 if is_half(dtype) else dtype
    return UINT64 if dtype.itemsize == 8 else UINT32


def _total_type(x: Value, dtype: DType | None) -> DType:
    if dtype is not None:
        return dtype
    return x.dtype if is_float(x.dtype) else UINT64 if x.dtype.kind == "u" else INT64


def _real_type(x: Value) -> DType:
    return x.dtype if is_float(x.dtype) else FLOAT64


def _widened(trace: Trace, x: Value, dtype: DType) -> Value:
    """`x` as a `dtype`, held in the type that those add up in."""
    return cast(trace, cast(trace, x, dtype), accumulator(dtype))


def reduced(trace: Trace, fold: str, x: Value, axis: Axes | None, keepdims: bool) -> Value:
    axes = chosen_axes(x, axis)
    kept = tuple(size for place, size in enumerate(x.shape) if place not in axes)
    dtype = INT64 if fold.startswith("Arg") else x.dtype
    result = trace.spill(Reduction(dtype, kept, x, axes, fold))
    if keepdims:
        kept = tuple(ONE if place in axes else size for place, size in enumerate(x.shape))
    return reshaped(result, kept or (ONE,))


def _total(
    fold: str,
    trace: Trace,
    x: Value,
    /,
    axis: Axes | None = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
) -> Value:
    dtype = _total_type(x, dtype)
    total = reduced(trace, fold, _widened(trace, x, dtype), axis, keepdims)
    return cast(trace, total, dtype)


_sum = partial(_total, "Sum")


def _extreme(
    fold: str, trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    if fold.startswith("Arg") and axis is not None and len(axis) != 1:
        raise LoweringError(f"{fold.lower()} takes one axis or none")
    for place in chosen_axes(x, axis):
        what = f"axis {place} of {x}, for {fold.lower()},"
        trace.require(x.shape[place], ONE, None, what, x.name)
    return reduced(trace, fold, x, axis, keepdims)


def _truth(
    fold: str, trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    return reduced(trace, fold, cast(trace, x, BOOL), axis, keepdims)


def _count_nonzero(
    trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    return _sum(trace, cast(trace, x, BOOL), axis, keepdims=keepdims)


def _average(trace: Trace, x: Value, axis: Axes | None, keepdims: bool, lost: int = 0) -> Value:
    size = product(x.shape[place] for place in chosen_axes(x, axis))
    divisor = count(maximum(size - lost, 0) if lost else size)
    return apply(trace, "divide", _sum(trace, x, axis, keepdims=keepdims), divisor)


def _mean(
    trace: Trace,
    x: Value,
    /,
    axis: Axes | None = None,
    *,
    dtype: DType | None = None,
    keepdims: bool = False,
) -> Value:
    dtype = _real_type(x) if dtype is None else dtype
    wide = _widened(trace, x, dtype if is_float(dtype) else FLOAT64)
    return cast(trace, _average(trace, wide, axis, keepdims), dtype)


def _spread(
    root: bool,
    trace: Trace,
    x: Value,
    /,
    axis: Axes | None = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Value:
    wide = _widened(trace, x, _real_type(x))
    gaps = apply(trace, "subtract", wide, _average(trace, wide, axis, keepdims=True))
    variance = _average(trace, apply(trace, "square", gaps), axis, keepdims, ddof)
    return cast(trace, apply(trace, "sqrt", variance) if root else variance, _real_type(x))


def _softmax(logarithm: bool, trace: Trace, x: Value, /, axis: Axes | None = (-1,)) -> Value:
    wide = _widened(trace, x, _real_type(x))
    shifted = apply(trace, "subtract", wide, reduced(trace, "Max", wide, axis, True))
    powers = apply(trace, "exp", shifted)
    total = _sum(trace, powers, axis, keepdims=True)
    if logarithm:
        result = apply(trace, "subtract", shifted, apply(trace, "log", total))
    else:
        result = apply(trace, "divide", powers, total)
        if is_half(x.dtype) and isinstance(result, Apply):  # Rounding to 16 bits hides the change.
            result = replace(result, template="{0} * (1 / {1})")
    return cast(trace, result, _real_type(x))


def _logsumexp(
    trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    wide = _widened(trace, x, _real_type(x))
    top = reduced(trace, "Max", wide, axis, keepdims=True)
    top = where(trace, apply(trace, "isfinite", top), top, number(0))
    powers = apply(trace, "exp", apply(trace, "subtract", wide, top))
    logarithm = apply(trace, "log", _sum(trace, powers, axis, keepdims=keepdims))
    result = apply(trace, "add", logarithm, reshaped(top, logarithm.shape))
    return cast(trace, result, _real_type(x))


def _scan(
    fold: str, trace: Trace, x: Value, /, axis: int | None = None, *, dtype: DType | None = None
) -> Value:
    dtype = _total_type(x, dtype)
    wide = _widened(trace, ravel(trace, x) if axis is None else x, dtype)
    axes = (axis_of(axis or 0, wide.rank),)
    scan = Scan(wide.dtype, wide.shape, wide, axes, fold)
    return cast(trace, trace.spill(scan), dtype)


def as_factor(trace: Trace, x: Value, dtype: DType) -> Value:
    """`x` as one side of a product of `dtype`. Only integers are widened first."""
    return cast(trace, x, dtype) if is_float(dtype) else _widened(trace, x, dtype)


def matmul(trace: Trace, a: Value, b: Value, /) -> Value:
    if not a.rank or not b.rank:
        raise LoweringError("a matrix product needs tensors; use * for a scalar")
    dtype = loop_types("matmul", np.matmul, (a, b))[-1]
    depth = same_size(trace, a.shape[-1], b, -min(b.rank, 2))
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    batch = broadcast(trace, (a, b), skip=2)
    shape = (*batch, *rows, *columns) or (ONE,)
    height, width, left_batch = product(rows), product(columns), a.shape[:-2]
    # One tall product is the quicker, unless the rows of each matrix lie across memory.
    transposed = (
        isinstance(a, View) and a.is_view and a.rank > 2 and a.picks[-1:] == (Pick(a.rank - 2),)
    )
    if b.rank <= 2 and not transposed and not names_in(shape) & trace.variables:
        height, batch, left_batch = product((*batch, height)), (), ()
    # An operand is read once for each row or column of the other.
    a = a if width == ONE else trace.settle(a)
    b = b if height == ONE else trace.settle(b)
    a, b = as_factor(trace, a, dtype), as_factor(trace, b, dtype)
    left = reshaped(a, (*left_batch, height, depth))
    right = reshaped(b, (*b.shape[:-2], depth, width))
    result = trace.spill(MatrixProduct(left.dtype, (*batch, height, width), left, right))
    trace.products |= result.reads
    return cast(trace, reshaped(result, shape), dtype)


def _dot(trace: Trace, a: Value, b: Value, /) -> Value:
    if b.rank > 2:
        raise LoweringError("dot takes a vector or a matrix on the right; use @ for batches")
    return matmul(trace, a, b) if a.rank and b.rank else apply(trace, "multiply", a, b)


def _outer(trace: Trace, a: Value, b: Value, /) -> Value:
    return apply(trace, "multiply", reshaped(a, (elements(a.shape), ONE)), ravel(trace, b))


COLLECTIVES: dict[str, Callable[..., Value]] = {
    "sum": _sum,
    "prod": partial(_total, "Product"),
    **{fold.lower(): partial(_extreme, fold) for fold in ("Max", "Min", "ArgMax", "ArgMin")},
    "any": partial(_truth, "Max"),
    "all": partial(_truth, "Min"),
    "count_nonzero": _count_nonzero,
    "mean": _mean,
    "var": partial(_spread, False),
    "std": partial(_spread, True),
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
    "logsumexp": _logsumexp,
    "cumsum": partial(_scan, "Sum"),
    "cumprod": partial(_scan, "Product"),
    "matmul": matmul,
    "dot": _dot,
    "outer": _outer,
}
