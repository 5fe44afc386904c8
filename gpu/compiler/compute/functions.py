"""The functions that are not elementwise: reductions, scans, products, shapes and creation.

Annotations here are also what `evaluate` checks and converts a call's arguments by.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from gpu.compiler.compute import views
from gpu.compiler.compute.elementwise import (
    apply,
    broadcast,
    cast,
    clip,
    loop_types,
    same_size,
    where,
)
from gpu.compiler.compute.operations import is_half
from gpu.compiler.compute.sizes import at_least_zero, elements
from gpu.compiler.compute.syntax import LoweringError
from gpu.compiler.compute.trace import Trace
from gpu.compiler.compute.values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT32,
    UINT64,
    MatrixProduct,
    Pick,
    Position,
    Reduction,
    Scan,
    Value,
    View,
    count,
    number,
)
from gpu.compiler.compute.views import Slice, axes_of, axis_of, permuted, reshaped
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, clog2, maximum, product
from gpu.pipeline.model import Shape
from gpu.pipeline.types import DType, is_float

Axes: TypeAlias = tuple[int, ...]
Values: TypeAlias = tuple[Value, ...]

_NARROW = 4
"""A product with no more rows or columns than this is a reduction: tiles would be mostly empty."""


def _accumulator(dtype: DType) -> DType:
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
    return cast(trace, cast(trace, x, dtype), _accumulator(dtype))


def _chosen(x: Value, axis: Axes | None) -> Axes:
    return tuple(range(x.rank)) if axis is None else tuple(sorted(axes_of(axis, x.rank)))


def _reduce(trace: Trace, fold: str, x: Value, axis: Axes | None, keepdims: bool) -> Value:
    axes = _chosen(x, axis)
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
    total = _reduce(trace, fold, _widened(trace, x, dtype), axis, keepdims)
    return cast(trace, total, dtype)


_sum = partial(_total, "Sum")


def _extreme(
    fold: str, trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    if fold.startswith("Arg") and axis is not None and len(axis) != 1:
        raise LoweringError(f"{fold.lower()} takes one axis or none")
    for place in _chosen(x, axis):
        what = f"axis {place} of {x}, for {fold.lower()},"
        trace.require(x.shape[place], ONE, None, what, x.name)
    return _reduce(trace, fold, x, axis, keepdims)


def _truth(
    fold: str, trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    return _reduce(trace, fold, cast(trace, x, BOOL), axis, keepdims)


def _count_nonzero(
    trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    return _sum(trace, cast(trace, x, BOOL), axis, keepdims=keepdims)


def _average(trace: Trace, x: Value, axis: Axes | None, keepdims: bool, lost: int = 0) -> Value:
    size = product(x.shape[place] for place in _chosen(x, axis))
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
    shifted = apply(trace, "subtract", wide, _reduce(trace, "Max", wide, axis, True))
    powers = apply(trace, "exp", shifted)
    total = _sum(trace, powers, axis, keepdims=True)
    if logarithm:
        result = apply(trace, "subtract", shifted, apply(trace, "log", total))
    else:
        result = apply(trace, "divide", powers, total)
    return cast(trace, result, _real_type(x))


def _logsumexp(
    trace: Trace, x: Value, /, axis: Axes | None = None, *, keepdims: bool = False
) -> Value:
    wide = _widened(trace, x, _real_type(x))
    top = _reduce(trace, "Max", wide, axis, keepdims=True)
    top = where(trace, apply(trace, "isfinite", top), top, number(0))
    powers = apply(trace, "exp", apply(trace, "subtract", wide, top))
    logarithm = apply(trace, "log", _sum(trace, powers, axis, keepdims=keepdims))
    result = apply(trace, "add", logarithm, reshaped(top, logarithm.shape))
    return cast(trace, result, _real_type(x))


def _scan(
    fold: str, trace: Trace, x: Value, /, axis: int | None = None, *, dtype: DType | None = None
) -> Value:
    dtype = _total_type(x, dtype)
    wide = _widened(trace, _ravel(trace, x) if axis is None else x, dtype)
    axes = (axis_of(axis or 0, wide.rank),)
    scan = Scan(wide.dtype, wide.shape, wide, axes, fold)
    return cast(trace, trace.spill(scan), dtype)


def matmul(trace: Trace, a: Value, b: Value, /) -> Value:
    if not a.rank or not b.rank:
        raise LoweringError("a matrix product needs tensors; use * for a scalar")
    dtype = loop_types("matmul", np.matmul, (a, b))[-1]
    depth = same_size(trace, a.shape[-1], b, -min(b.rank, 2))
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    batch = broadcast(trace, (a, b), skip=2)
    height, width = product(rows), product(columns)
    # An operand is read once for each row or column of the other.
    a = a if width == ONE else trace.settle(a)
    b = b if height == ONE else trace.settle(b)
    left = reshaped(_widened(trace, a, dtype), (*a.shape[:-2], height, depth))
    right = reshaped(_widened(trace, b, dtype), (*b.shape[:-2], depth, width))
    if any(size.constant is not None and size.constant <= _NARROW for size in (height, width)):
        left = _expand_dims(trace, left, (-2,))
        right = _expand_dims(trace, _swapaxes(trace, right, -1, -2), (-3,))
        result = _reduce(trace, "Sum", apply(trace, "multiply", left, right), (-1,), False)
    else:
        result = trace.spill(MatrixProduct(left.dtype, (*batch, height, width), left, right))
    return cast(trace, reshaped(result, (*batch, *rows, *columns) or (ONE,)), dtype)


def _dot(trace: Trace, a: Value, b: Value, /) -> Value:
    if b.rank > 2:
        raise LoweringError("dot takes a vector or a matrix on the right; use @ for batches")
    return matmul(trace, a, b) if a.rank and b.rank else apply(trace, "multiply", a, b)


def _outer(trace: Trace, a: Value, b: Value, /) -> Value:
    return apply(trace, "multiply", reshaped(a, (elements(a.shape), ONE)), _ravel(trace, b))


def _reshape(trace: Trace, x: Value, /, shape: Shape) -> Value:
    given = [size for size in shape if size.constant != -1]
    if len(given) < len(shape) - 1:
        raise LoweringError("only one size of a reshape may be -1")
    total, known = elements(x.shape), product(_sizes(trace, tuple(given)))
    if len(given) < len(shape):
        trace.require(known, ONE, None, "the product of the sizes beside -1", x.name)
        # Sizes on both sides cancel, so that the one left over is plain.
        old, new = Counter(x.shape), Counter(given)
        rest = product((old - new).elements()) // maximum(product((new - old).elements()), 1)
        shape = tuple(rest if size.constant == -1 else size for size in shape)
    wanted = elements(shape)
    trace.require(total, wanted, wanted, f"the number of elements of {x}", x.name)
    return reshaped(x, shape)


def _sizes(trace: Trace, shape: Shape) -> Shape:
    for size in shape:
        trace.require(size, ZERO, None, "a size")
    return shape


def _ravel(trace: Trace, x: Value, /) -> Value:
    return reshaped(x, (elements(x.shape),))


def transpose(trace: Trace, x: Value, /, axes: Axes | None = None) -> Value:
    order = range(x.rank)[::-1] if axes is None else axes_of(axes, x.rank)
    if len(order) != x.rank:
        raise LoweringError(f"transpose needs all {x.rank} axes of {x}")
    return permuted(x, order)


def _swapaxes(trace: Trace, x: Value, /, axis1: int, axis2: int) -> Value:
    first, second = axis_of(axis1, x.rank), axis_of(axis2, x.rank)
    return permuted(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


def _expand_dims(trace: Trace, x: Value, /, axis: Axes) -> Value:
    shape = list(x.shape)
    for place in sorted(axes_of(axis, x.rank + len(axis))):
        shape.insert(place, ONE)
    return reshaped(x, tuple(shape))


def _squeeze(trace: Trace, x: Value, /, axis: Axes | None = None) -> Value:
    ones = [place for place, size in enumerate(x.shape) if size == ONE]
    gone = ones if axis is None else axes_of(axis, x.rank)
    for place in gone:
        same_size(trace, ONE, x, place)
    return reshaped(x, tuple(size for place, size in enumerate(x.shape) if place not in gone))


def _flip(trace: Trace, x: Value, /, axis: Axes | None = None) -> Value:
    axes = _chosen(x, axis)
    return views.index(trace, x, [Slice(step=-ONE if a in axes else ONE) for a in range(x.rank)])


def _broadcast_to(trace: Trace, x: Value, /, shape: Shape) -> Value:
    return views.stretched(trace, x, _sizes(trace, shape))


def _concatenate(trace: Trace, parts: Values, /, axis: int = 0) -> Value:
    first = parts[0]
    if any(part.rank != first.rank for part in parts):
        raise LoweringError("the parts must have the same number of axes")
    axis, dtype = axis_of(axis, first.rank), first.dtype
    for part in parts:
        dtype = loop_types("concatenate", np.maximum, (Value(dtype, ()), part))[-1]
        for other in range(first.rank):
            if other != axis:
                same_size(trace, first.shape[other], part, other)
    length = sum((part.shape[axis] for part in parts), ZERO)
    whole = trace.catalogue.temporary(
        dtype, (*first.shape[:axis], length, *first.shape[axis + 1 :])
    )
    start = ZERO
    for part in parts:
        picks = tuple(Pick(a, start if a == axis else ZERO) for a in range(first.rank))
        trace.store(whole.tensor, View(dtype, part.shape, whole, picks), cast(trace, part, dtype))
        start += part.shape[axis]
    return whole


def _stack(trace: Trace, parts: Values, /, axis: int = 0) -> Value:
    return _concatenate(trace, tuple(_expand_dims(trace, part, (axis,)) for part in parts), axis)


def _arange(
    trace: Trace,
    start: Expression,
    stop: Expression | None = None,
    step: int = 1,
    *,
    dtype: DType = INT64,
) -> Value:
    if not step:
        raise LoweringError("the step of arange cannot be 0")
    start, stop = (ZERO, start) if stop is None else (start, stop)
    result: Value = Position(INT64, (at_least_zero(cdiv(stop - start, step), trace.naturals),))
    result = result if step == 1 else apply(trace, "multiply", result, number(step))
    result = result if start == ZERO else apply(trace, "add", result, count(start))
    return cast(trace, result, dtype)


def _full(trace: Trace, shape: Shape, fill_value: Value, dtype: DType | None = None) -> Value:
    filler = cast(trace, fill_value, fill_value.dtype if dtype is None else dtype)
    return _broadcast_to(trace, filler, shape)


def _filled(filler: bool, trace: Trace, shape: Shape, dtype: DType = FLOAT64) -> Value:
    return _full(trace, shape, number(filler), dtype)


def _full_like(trace: Trace, x: Value, fill_value: Value, dtype: DType | None = None) -> Value:
    return _full(trace, x.shape, fill_value, x.dtype if dtype is None else dtype)


def _filled_like(filler: bool, trace: Trace, x: Value, dtype: DType | None = None) -> Value:
    return _full_like(trace, x, number(filler), dtype)


def _astype(trace: Trace, x: Value, dtype: DType, /) -> Value:
    return cast(trace, x, dtype)


def _logical(name: str, trace: Trace, a: Value, b: Value, /) -> Value:
    return apply(trace, name, cast(trace, a, BOOL), cast(trace, b, BOOL))


def _logical_not(trace: Trace, x: Value, /) -> Value:
    return apply(trace, "invert", cast(trace, x, BOOL))


def _len(trace: Trace, x: Value, /) -> Value:
    return count(x.shape[axis_of(0, x.rank)])


def _cdiv(trace: Trace, dividend: Expression, divisor: Expression, /) -> Value:
    return count(cdiv(dividend, divisor))


def _clog2(trace: Trace, size: Expression, /) -> Value:
    return count(clog2(size))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "where": where,
    "clip": clip,
    "astype": _astype,
    **{f"logical_{name}": partial(_logical, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "logical_not": _logical_not,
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
    "reshape": _reshape,
    "ravel": _ravel,
    "transpose": transpose,
    "swapaxes": _swapaxes,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "flip": _flip,
    "broadcast_to": _broadcast_to,
    "concatenate": _concatenate,
    "stack": _stack,
    "arange": _arange,
    "full": _full,
    "zeros": partial(_filled, False),
    "ones": partial(_filled, True),
    "full_like": _full_like,
    "zeros_like": partial(_filled_like, False),
    "ones_like": partial(_filled_like, True),
    "len": _len,
    "cdiv": _cdiv,
    "clog2": _clog2,
}
