"""Reads and writes by ids along an axis.

A scatter sorts its ids, and each element of the result then looks up its own updates. Unlike
atomics, that adds them in the same order every time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gpu.compute.collectives import accumulator
from gpu.compute.elementwise import apply, cast, fit_size, same_size, where
from gpu.compute.shaping import ravel, swapaxes
from gpu.compute.sizes import elements, is_unit
from gpu.compute.sorting import argsort, searchsorted, sort
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    FLOAT64,
    INT64,
    Apply,
    KeyedScan,
    Pick,
    Position,
    Value,
    View,
    count,
    gathered,
    number,
    permuted,
)
from gpu.compute.views import axis_of, checked_ids, reshaped, stretched
from gpu.pipeline.expressions import ONE, ZERO, Expression, minimum
from gpu.pipeline.types import is_integer

_REDUCTIONS = {
    "sum": ("Sum", "add"),
    "prod": ("Product", "multiply"),
    "max": ("Max", "maximum"),
    "min": ("Min", "minimum"),
}


def take_along_axis(trace: Trace, x: Value, indices: Value, /, axis: int | None = -1) -> Value:
    x = ravel(trace, x) if axis is None else x
    axis = axis_of(axis or 0, x.rank)
    if indices.rank != x.rank:
        raise LoweringError(f"{indices} must have as many axes as {x}")
    shape, picks = list(indices.shape), []
    for other, size in enumerate(x.shape):
        if other == axis:
            picks.append(Pick(ids=checked_ids(trace, x, axis, indices)))
        elif is_unit(size) and not is_unit(shape[other]):
            fit_size(trace, shape[other], x, other)
            picks.append(Pick())
        else:
            shape[other] = fit_size(trace, size, indices, other)
            picks.append(Pick(other))
    return View(x.dtype, tuple(shape), x, tuple(picks))


def scatter_slices(
    trace: Trace, x: Value, ids: Value, updates: Value, reduce: str | None = None
) -> Value:
    """`x` [..., R, W] with `updates` [..., M, W] at its rows `ids` [..., M]. The last one wins."""
    if reduce is not None and reduce not in _REDUCTIONS:
        raise LoweringError(f"a scatter reduces by one of {', '.join(_REDUCTIONS)}")
    batch, (rows, width), many = x.shape[:-2], x.shape[-2:], ids.shape[-1]
    ids = trace.spill(stretched(trace, checked_ids(trace, x, x.rank - 2, ids), (*batch, many)))
    updates = stretched(trace, cast(trace, updates, x.dtype), (*batch, many, width))
    order = argsort(trace, ids)
    keys = trace.spill(_rows_at(reshaped(ids, (*ids.shape, ONE)), order))
    updates = _rows_at(updates, order)
    if reduce is not None:
        fold, operation = _REDUCTIONS[reduce]
        if reduce in ("sum", "prod"):
            updates = cast(trace, updates, accumulator(x.dtype))
        scan = KeyedScan(updates.dtype, updates.shape, updates, (x.rank - 2,), fold, keys)
        updates = trace.spill(scan)
    # One row more, so that there is a row to read even where there are no updates.
    stored = trace.catalogue.temporary(updates.dtype, (*batch, many + 1, width))
    first = tuple(Pick(axis, ONE if axis == len(batch) else ZERO) for axis in range(x.rank))
    trace.store(stored.tensor, View(stored.dtype, updates.shape, stored, first), updates)
    keys, wanted = reshaped(keys, (*batch, many)), Position(INT64, (rows,))
    starts, ends = (searchsorted(trace, keys, wanted, side) for side in ("left", "right"))
    found = Apply(INT64, ends.shape, "{0} < {1} ? {1} : 0", (starts, ends))
    last = stretched(trace, found, (*batch, rows))
    last = last if width == ONE else trace.spill(last)
    new = _rows_at(stored, last)
    if reduce is not None:
        new = apply(trace, operation, cast(trace, x, new.dtype), new)
    return where(trace, reshaped(last, (*last.shape, ONE)), cast(trace, new, x.dtype), x)


def _rows_at(x: Value, ids: Value) -> Value:
    """The rows of `x` [..., R, W] at `ids` [..., M], which are known to be in range."""
    return gathered(x, x.rank - 2, reshaped(ids, (*ids.shape, ONE)), (*ids.shape, x.shape[-1]))


def scatter(
    trace: Trace, x: Value, /, dim: int, index: Value, src: Value, reduce: str | None = None
) -> Value:
    """PyTorch's, but that `index` and `src` have the size of `x` along the other axes."""
    dim = axis_of(dim, x.rank)
    if index.rank != x.rank:
        raise LoweringError(f"{index} must have as many axes as {x}")
    for axis in range(x.rank):
        if axis != dim:
            same_size(trace, x.shape[axis], index, axis)
    src = stretched(trace, cast(trace, src, x.dtype), index.shape)
    x, index, src = (swapaxes(trace, each, dim, -1) for each in (x, index, src))
    columns = [reshaped(each, (*each.shape, ONE)) for each in (x, src)]
    result = scatter_slices(trace, columns[0], index, columns[1], reduce)
    return swapaxes(trace, reshaped(result, x.shape), dim, -1)


def _scatter_add(trace: Trace, x: Value, /, dim: int, index: Value, src: Value) -> Value:
    return scatter(trace, x, dim, index, src, "sum")


def _scatter_reduce(
    trace: Trace, x: Value, /, dim: int, index: Value, src: Value, reduce: str
) -> Value:
    return scatter(trace, x, dim, index, src, reduce.removeprefix("a"))


def _by_index(
    reduce: str | None, trace: Trace, x: Value, /, dim: int, index: Value, source: Value
) -> Value:
    if index.rank != 1 or source.rank != x.rank:
        raise LoweringError(f"expected an index of one axis, and a source with the axes of {x}")
    dim = axis_of(dim, x.rank)
    before, after = x.shape[:dim], elements(x.shape[dim + 1 :])
    source = stretched(trace, source, (*before, index.shape[0], *x.shape[dim + 1 :]))
    # With the axis in front, the ids are sorted once for all.
    order = [dim, *(axis for axis in range(x.rank) if axis != dim)]
    x, source = permuted(x, order), permuted(source, order)
    width = elements(before) * after
    rows = [reshaped(each, (each.shape[0], width)) for each in (x, source)]
    result = reshaped(scatter_slices(trace, rows[0], index, rows[1], reduce), x.shape)
    return permuted(result, [order.index(axis) for axis in range(x.rank)])


def bincount(
    trace: Trace, x: Value, /, weights: Value | None = None, minlength: Expression | None = None
) -> Value:
    """The result has exactly `minlength` bins, since its size cannot depend on the numbers."""
    if minlength is None or x.rank != 1 or not is_integer(x.dtype):
        raise LoweringError("bincount takes a vector of integers, and `minlength` for the bins")
    trace.require(minlength, minimum(x.shape[0], 1), None, "the minlength of bincount")
    alarm = trace.alarm(x, f"numbers from 0 to {minlength - 1}", "one outside that range")
    ids = Apply(INT64, x.shape, "checked_id(uint64({0}), {1}, {2})", (x, count(minlength)), alarm)
    if weights is None:
        keys, bins = trace.spill(sort(trace, ids)), Position(INT64, (minlength,))
        return apply(
            trace, "subtract", *(searchsorted(trace, keys, bins, s) for s in ("right", "left"))
        )
    zeros = stretched(trace, cast(trace, number(0), FLOAT64), (minlength,))
    return scatter(trace, zeros, 0, ids, weights, "sum")


GATHERING: dict[str, Callable[..., Value]] = {
    "take_along_axis": take_along_axis,
    "scatter": scatter,
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
    "index_copy": partial(_by_index, None),
    "index_add": partial(_by_index, "sum"),
    "bincount": bincount,
}
