"""Finds the gathers that are only slices, because their ids are made of ranges.

Exporters write masks so. As slices they need no check on the device, and rows stay apart.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu.compute.sizes import never_negative, strides
from gpu.compute.trace import Trace
from gpu.compute.values import INT64, Apply, Pick, Position, Reshape, Value, View
from gpu.pipeline.expressions import ONE, ZERO, Expression
from gpu.pipeline.model import Shape


class Ramp(NamedTuple):
    """`start`, plus a step for each move along those axes, which are counted from the last."""

    start: Expression
    steps: Mapping[int, Expression]


def ramp_of(ids: Value) -> Ramp | None:
    """None unless the ids are made of ranges by sums and fixed factors."""
    if ids.dtype != INT64 or ids.reads:
        return None
    match ids:
        case Value(exact=Expression() as start):
            return Ramp(start, {})
        case Position():
            return Ramp(ZERO, {} if ids.shape == (ONE,) else {-1: ONE})
        case Reshape() if (ramp := ramp_of(ids.source)) is not None:
            old, new = _long_axes(ids.source.shape), _long_axes(ids.shape)
            if [*old.values()] == [*new.values()]:
                moved = dict(zip(old, new, strict=True))
                return Ramp(ramp.start, {moved[axis]: step for axis, step in ramp.steps.items()})
        case View() if (ramp := ramp_of(ids.source)) is not None:
            return _viewed(ramp, ids)
        case Apply(operation="add" | "multiply", operands=[left, right]):
            a, b = ramp_of(left), ramp_of(right)
            return a and b and _combined(ids.operation, a, b)
    return None


def _long_axes(shape: Shape) -> dict[int, Expression]:
    return {axis: size for axis, size in enumerate(shape, -len(shape)) if size != ONE}


def _viewed(ramp: Ramp, view: View) -> Ramp | None:
    start, steps = ramp.start, {}
    for axis, step in ramp.steps.items():
        pick = view.picks[axis]
        if pick.ids:
            return None
        start += pick.start * step
        if pick.axis is not None and view.shape[pick.axis] != ONE:
            steps[pick.axis - view.rank] = pick.step * step
    return Ramp(start, steps)


def _combined(operation: str, a: Ramp, b: Ramp) -> Ramp | None:
    if operation == "add":
        both = {
            axis: a.steps.get(axis, ZERO) + b.steps.get(axis, ZERO) for axis in {*a.steps, *b.steps}
        }
        return Ramp(a.start + b.start, both)
    if a.steps and b.steps:
        return None
    a, factor = (a, b.start) if a.steps else (b, a.start)
    return Ramp(a.start * factor, {axis: step * factor for axis, step in a.steps.items()})


def sliced(trace: Trace, x: Value, ids: Sequence[Value], shape: Shape) -> Value | None:
    """`x[*ids]`, where the ids broadcast to `shape`, if each runs along an axis of its own."""
    picks: list[Pick] = []
    for ramp in map(ramp_of, ids):
        if ramp is None or [*ramp.steps.values()] != [ONE]:
            return None
        [axis] = ramp.steps
        if not never_negative(ramp.start, trace.naturals) or len(shape) + axis in (
            p.axis for p in picks
        ):
            return None
        picks.append(Pick(len(shape) + axis, ramp.start))
    for axis, (pick, size) in enumerate(zip(picks, x.shape, strict=False)):
        reach = pick.start + shape[pick.axis or 0]
        trace.require(reach, None, size, f"the range of ids into axis {axis} of {x}", x.name)
    rest = x.shape[len(ids) :]
    picks += [Pick(len(shape) + axis) for axis in range(len(rest))]
    return View(x.dtype, (*shape, *rest), x, tuple(picks))


def unflattened(x: Value, ids: Value) -> Value | None:
    """`ravel(x)[ids]`, if the ids only go through the elements of `x` again, axis by axis."""
    x = x.source if isinstance(x, Reshape) else x
    if (ramp := ramp_of(ids)) is None or ramp.start != ZERO:
        return None
    found = {(step, ids.shape[axis]): ids.rank + axis for axis, step in ramp.steps.items()}
    wanted = list(zip(strides(x.shape), x.shape, strict=True))
    long = [each for each in wanted if each[1] != ONE]
    if len(ramp.steps) != len(long) or found.keys() != set(long):
        return None
    return View(x.dtype, ids.shape, x, tuple(Pick(found.get(each)) for each in wanted))
