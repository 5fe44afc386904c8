"""Operators that read or write at the positions that a tensor holds."""

from __future__ import annotations

from gpu.compute import gathering, sorting, views
from gpu.compute.elementwise import same_size
from gpu.compute.shaping import along, expand_dims, positions
from gpu.compute.sizes import elements
from gpu.compute.values import INT64, Apply, KeyedScan, Load, Value, count
from gpu.compute.views import Slice, axis_of, checked_ids, reshaped
from gpu.onnx.bags import BAGS
from gpu.onnx.call import Call, Operators
from gpu.onnx.operators.shapes import JOINED, part
from gpu.onnx.ranges import ramp_of, sliced, unflattened
from gpu.pipeline.expressions import ONE, ZERO

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _gather(call: Call, x: Value, ids: Value, axis: int = 0) -> Value:
    is_table = isinstance(x, Load) and x.tensor in call.constants.added and x.rank == 2
    source = call.narrow(x) if is_table else x
    axis = axis_of(axis, x.rank)
    if not ids.rank and call.known(ids) is not None:
        ids = count(*call.sizes(ids))
    elif axis == 0 and elements(x.shape[1:]) == ONE and (view := unflattened(x, ids)):
        return reshaped(view, (*ids.shape, *x.shape[1:]))
    view = sliced(call.trace, source, [ids], ids.shape) if axis == 0 else None
    return call.like(view or views.index(call.trace, source, [*[Slice()] * axis, ids]), x)


def _within(call: Call, x: Value, ids: Value, axis: int) -> Value:
    """The corner of `x` that `ids` reaches along the other axes."""
    for other, (size, reach) in enumerate(zip(x.shape, ids.shape, strict=True)):
        if other != axis and size != reach:
            call.trace.require(size, reach, None, f"axis {other} of {x}", x.name)
            x = part(x, other, ZERO, reach)
    return x


def _gather_elements(call: Call, x: Value, ids: Value, axis: int = 0) -> Value:
    axis = axis_of(axis, x.rank)
    return gathering.take_along_axis(call.trace, _within(call, x, ids, axis), ids, axis)


def _coordinates(call: Call, ids: Value) -> list[Value]:
    if (
        isinstance(ids, Apply)
        and ids.operation == JOINED
        and ids.operands[0].shape == ids.shape[-1:]
    ):
        return [reshaped(each, ids.shape[:-1]) for each in ids.operands[1:]]
    [depth] = call.numbers([size.constant or size for size in ids.shape[-1:]], "depth")
    return [call("ids[..., at]", ids=ids, at=at) for at in range(min(depth, 32))]


def _gather_nd(call: Call, x: Value, ids: Value, batch_dims: int = 0) -> Value:
    batch = [positions(ids.shape[a], a, ids.rank - 1) for a in range(batch_dims)]
    places = [*batch, *_coordinates(call, ids)]
    return sliced(call.trace, x, places, ids.shape[:-1]) or views.index(call.trace, x, places)


def _scatter_elements(
    call: Call, x: Value, ids: Value, updates: Value, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = axis_of(axis, x.rank)
    if _within(call, x, ids, axis) is x:
        return gathering.scatter(call.trace, x, axis, ids, updates, _REDUCTIONS[reduction])
    places = [ids if a == axis else positions(n, a, x.rank) for a, n in enumerate(ids.shape)]
    return _scattered(call, x, places, updates, reduction)


def _scatter_nd(call: Call, x: Value, ids: Value, updates: Value, reduction: str = "none") -> Value:
    return _scattered(call, x, _coordinates(call, ids), updates, reduction)


def _scattered(call: Call, x: Value, places: list[Value], updates: Value, reduction: str) -> Value:
    """`x[*places] = updates`."""
    flat = call("int64(0)")
    for axis, ids in enumerate(places):
        checked = checked_ids(call.trace, x, axis, ids)
        flat = call("flat * n + ids", flat=flat, n=x.shape[axis], ids=checked)
    many, width = elements(flat.shape), elements(x.shape[len(places) :])
    rows = reshaped(x, (elements(x.shape[: len(places)]), width))
    updates = call("reshape(updates, shape)", updates=updates, shape=(many, width))
    result = gathering.scatter_slices(
        call.trace, rows, reshaped(flat, (many,)), updates, _REDUCTIONS[reduction]
    )
    return reshaped(result, x.shape)


def _tensor_scatter(
    call: Call,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = axis_of(axis, cache.rank)
    size, length = cache.shape[axis], update.shape[axis]
    at = positions(size, axis, cache.rank)
    at = call("at - starts", at=at, starts=along(starts, 0, cache.rank)) if starts else at
    at = call({"linear": "at", "circular": "at % size"}[mode], at=at, size=size)
    new = call(
        "take_along_axis(update, clip(at, 0, n - 1), axis)",
        update=update,
        at=at,
        n=length,
        axis=axis,
    )
    return call("where((at >= 0) & (at < n), new, cache)", at=at, n=length, new=new, cache=cache)


def _one_hot(call: Call, ids: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    [size] = call.sizes(call("int64(depth)", depth=depth), "depth")
    axis = axis_of(axis, ids.rank + 1)
    ids = call("int64(ids)", ids=expand_dims(call.trace, ids, (axis,)))
    classes = positions(size, axis, ids.rank)
    formula = "where((ids == classes) | (ids == classes - n), values[1], values[0])"
    return call(formula, ids=ids, classes=classes, n=size, values=values)


def reversed_up_to(
    call: Call, x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    times = positions(x.shape[time_axis], time_axis, x.rank)
    at = call("where(t < n, n - 1 - t, t)", t=times, n=along(lengths, batch_axis, x.rank))
    return gathering.take_along_axis(call.trace, x, at, time_axis)


def _bags(call: Call, rows: Value, offsets: Value, *ids: Value, mean: bool) -> Value:
    trace, (many, width), [bags] = call.trace, rows.shape, offsets.shape
    for each in ids:
        same_size(trace, many, each, 0)
    ramp = ramp_of(offsets)
    size = ramp.steps.get(-1, many) if ramp and ramp.start == ZERO else None
    if size and size * bags == many:  # As for ids of two axes.
        even = reshaped(rows, (bags, size, width))
        return call("mean(x, 1)" if mean else "sum(x, 1)", x=even)
    bounds = call("concatenate((int64(offsets), full(1, n)))", offsets=offsets, n=many)
    alarm = trace.alarm(offsets, "offsets that rise from 0 to the number of ids", "others")
    misplaced = call("int64((at[:-1] < 0) | (at[:-1] > at[1:]))", at=bounds)
    operands = misplaced, call("at[1:]", at=bounds)
    ends = Apply(INT64, (bags,), "checked_id({0}, int64(1), {2}) + {1}", operands, alarm)
    # Each row gets the total of its bag so far, and a row in front stands in for empty bags.
    keys = trace.spill(call("searchsorted(at, arange(n), 'right')[:, None]", at=bounds, n=many))
    wide = call.wide(rows)
    totals = trace.spill(KeyedScan(wide.dtype, wide.shape, wide, (0,), "Sum", keys))
    last = call("pad(x, ((1, 0), (0, 0)))[clip(ends, 0, n)]", x=totals, ends=ends, n=many)
    sizes = call("(ends - at[:-1])[:, None]", ends=ends, at=bounds)
    divisor = call.like(call("maximum(sizes, 1)", sizes=sizes), last) if mean else 1
    return call.like(call("where(sizes > 0, last / n, 0)", sizes=sizes, last=last, n=divisor), rows)


def _top_k(
    call: Call, x: Value, k: Value, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, ...]:
    [kept] = call.sizes(k, "k")
    return tuple(sorting.topk(call.trace, x, kept, axis, bool(largest)))


OPERATORS: Operators = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "OneHot": _one_hot,
    "ReverseSequence": reversed_up_to,
    "TopK": _top_k,
    BAGS: _bags,
}
