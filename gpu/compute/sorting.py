"""Sorting, and searching what is sorted. Every sort is stable, and puts NaN past all numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpu.compute.elementwise import broadcast, cast, loop_types
from gpu.compute.shaping import ravel
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import INT64, Apply, Load, Ranking, RowStart, Value, count, gathered
from gpu.compute.views import axis_of
from gpu.pipeline.expressions import ONE, ZERO, Expression


class Top(NamedTuple):
    values: Value
    indices: Value


def _ranked(
    trace: Trace, x: Value, axis: int | None, kept: Expression | None, descending: bool
) -> Top:
    """The first `kept` along an axis, or all. With no axis, of all elements."""
    x = ravel(trace, x) if axis is None else x
    axis = axis_of(axis or 0, x.rank)
    x = trace.settle(x)
    shape = (*x.shape[:axis], kept or x.shape[axis], *x.shape[axis + 1 :])
    order = trace.spill(
        Ranking(INT64, shape, x, (axis,), "Descending" if descending else "Ascending")
    )
    return Top(gathered(x, axis, order, shape), order)


def topk(
    trace: Trace,
    x: Value,
    /,
    k: Expression,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Top:
    trace.require(k, ZERO, x.shape[axis_of(dim, x.rank)], f"k, for topk of {x},")
    return _ranked(trace, x, dim, k, largest)


def sort(
    trace: Trace,
    x: Value,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Value:
    return _ranked(trace, x, axis, None, descending).values


def argsort(
    trace: Trace,
    x: Value,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Value:
    return _ranked(trace, x, axis, None, descending).indices


def searchsorted(trace: Trace, a: Value, v: Value, /, side: str = "left") -> Value:
    """As in PyTorch, each row of an `a` with several axes is searched for that row of `v`."""
    if side not in ("left", "right") or not a.rank:
        raise LoweringError("searchsorted takes a sorted tensor, and a side of 'left' or 'right'")
    dtype = loop_types("searchsorted", np.maximum, (a, v))[-1]
    a = cast(trace, a, dtype)
    stored = a if isinstance(a, Load) else trace.spill(a)
    start = RowStart(dtype, (*a.shape[:-1], ONE) if a.rank > 1 else (), stored)
    operands = start, count(a.shape[-1]), cast(trace, v, dtype)
    template = f"search<{str(side == 'right').lower()}>({{0}}, {{1}}, {{2}})"
    return Apply(INT64, broadcast(trace, operands), template, operands)


SORTING: dict[str, Callable[..., Any]] = {
    "topk": topk,
    "sort": sort,
    "argsort": argsort,
    "searchsorted": searchsorted,
}
