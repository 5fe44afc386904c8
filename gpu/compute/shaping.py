"""The functions that rearrange, join and create tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from gpu.compute import views
from gpu.compute.elementwise import (
    apply,
    cast,
    loop_types,
    same_size,
    where,
)
from gpu.compute.sizes import at_least_zero, elements, ratio
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    FLOAT64,
    INT64,
    Apply,
    Pick,
    Position,
    Value,
    View,
    count,
    gathered,
    number,
    permuted,
)
from gpu.compute.views import Slice, axes_of, axis_of, reshaped
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, maximum, product
from gpu.pipeline.model import Shape
from gpu.pipeline.types import DType

Axes: TypeAlias = tuple[int, ...]
Values: TypeAlias = tuple[Value, ...]


def chosen_axes(x: Value, axis: Axes | None) -> Axes:
    return tuple(range(x.rank)) if axis is None else tuple(sorted(axes_of(axis, x.rank)))


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector as a value of `rank` axes, of which all but `axis` stretch."""
    return reshaped(vector, tuple(vector.shape[0] if a == axis else ONE for a in range(rank)))


def positions(size: Expression, axis: int, rank: int) -> Value:
    """`arange(size)` along one of `rank` axes."""
    return along(Position(INT64, (size,)), axis, rank)


def _reshape(trace: Trace, x: Value, /, shape: Shape) -> Value:
    given = [size for size in shape if size.constant != -1]
    if len(given) < len(shape) - 1:
        raise LoweringError("only one size of a reshape may be -1")
    total, known = elements(x.shape), product(checked_sizes(trace, tuple(given)))
    if len(given) < len(shape):
        trace.require(known, ONE, None, "the product of the sizes beside -1", x.name)
        # Sizes on both sides cancel, so that the one left over is plain.
        old, new = Counter(x.shape), Counter(given)
        rest = product((old - new).elements()) // maximum(product((new - old).elements()), 1)
        rest = ratio(x.shape, given) or rest
        shape = tuple(rest if size.constant == -1 else size for size in shape)
    wanted = elements(shape)
    trace.require(total, wanted, wanted, f"the number of elements of {x}", x.name)
    trace.note_reshape(x.shape, shape)
    return reshaped(x, shape)


def checked_sizes(trace: Trace, shape: Shape) -> Shape:
    for size in shape:
        trace.require(size, ZERO, None, "a size")
    return shape


def ravel(trace: Trace, x: Value, /) -> Value:
    return reshaped(x, (elements(x.shape),))


def transpose(trace: Trace, x: Value, /, axes: Axes | None = None) -> Value:
    order = range(x.rank)[::-1] if axes is None else axes_of(axes, x.rank)
    if len(order) != x.rank:
        raise LoweringError(f"transpose needs all {x.rank} axes of {x}")
    return permuted(trace.finish_product(x), order)


def swapaxes(trace: Trace, x: Value, /, axis1: int, axis2: int) -> Value:
    first, second = axis_of(axis1, x.rank), axis_of(axis2, x.rank)
    order = [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)]
    return transpose(trace, x, tuple(order))


def expand_dims(trace: Trace, x: Value, /, axis: Axes) -> Value:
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
    axes = chosen_axes(x, axis)
    return views.index(trace, x, [Slice(step=-ONE if a in axes else ONE) for a in range(x.rank)])


def _take(trace: Trace, x: Value, /, indices: Value, axis: int | None = None) -> Value:
    x = ravel(trace, x) if axis is None else x
    return views.index(trace, x, [*[Slice()] * axis_of(axis or 0, x.rank), indices])


def _roll(trace: Trace, x: Value, /, shift: Expression, axis: int | None = None) -> Value:
    if axis is None:
        return reshaped(_roll(trace, ravel(trace, x), shift, 0), x.shape)
    axis = axis_of(axis, x.rank)
    size = x.shape[axis]
    operands = Position(INT64, (size,)), count(-shift % maximum(size, 1)), count(size)
    ids = along(Apply(INT64, (size,), "({0} + {1}) % {2}", operands), 0, x.rank - axis)
    return gathered(x, axis, ids, x.shape)


def _triangle(comparison: str, trace: Trace, x: Value, /, k: Expression = ZERO) -> Value:
    if x.rank < 2:
        raise LoweringError(f"a triangle needs a matrix, not {x}")
    rows = reshaped(_arange(trace, k, k + x.shape[-2]), (x.shape[-2], ONE))
    kept = apply(trace, comparison, rows, _arange(trace, x.shape[-1]))
    return where(trace, kept, x, number(False))


def eye(
    trace: Trace,
    n: Expression,
    m: Expression | None = None,
    /,
    k: Expression = ZERO,
    dtype: DType = FLOAT64,
) -> Value:
    n, m = checked_sizes(trace, (n, m or n))
    rows = apply(trace, "add", positions(n, 0, 2), count(k))
    return cast(trace, apply(trace, "equal", rows, Position(INT64, (m,))), dtype)


def _broadcast_to(trace: Trace, x: Value, /, shape: Shape) -> Value:
    return views.stretched(trace, x, checked_sizes(trace, shape))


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
    return _concatenate(trace, tuple(expand_dims(trace, part, (axis,)) for part in parts), axis)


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


SHAPING: dict[str, Callable[..., Value]] = {
    "reshape": _reshape,
    "ravel": ravel,
    "transpose": transpose,
    "swapaxes": swapaxes,
    "expand_dims": expand_dims,
    "squeeze": _squeeze,
    "flip": _flip,
    "take": _take,
    "roll": _roll,
    "tril": partial(_triangle, "greater_equal"),
    "triu": partial(_triangle, "less_equal"),
    "broadcast_to": _broadcast_to,
    "concatenate": _concatenate,
    "stack": _stack,
    "arange": _arange,
    "eye": eye,
    "full": _full,
    "zeros": partial(_filled, False),
    "ones": partial(_filled, True),
    "full_like": _full_like,
    "zeros_like": partial(_filled_like, False),
    "ones_like": partial(_filled_like, True),
}
