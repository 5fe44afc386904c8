"""Indexing and rearranging, which change how a value is read and copy nothing."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

from gpu.compute.elementwise import broadcast, fit_size
from gpu.compute.sizes import at_least_zero, elements, is_unit, never_negative
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import BOOL, INT64, Apply, Pick, Reshape, Value, View, count, permuted
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, maximum, minimum
from gpu.pipeline.model import Shape
from gpu.pipeline.types import is_integer


class Slice(NamedTuple):
    start: Expression | None = None
    stop: Expression | None = None
    step: Expression | None = None


Subscript: TypeAlias = Slice | Value | EllipsisType | None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise LoweringError(f"axis {axis} is out of range for a value of {rank} axes")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    found = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise LoweringError("an axis is repeated")
    return found


def reshaped(value: Value, shape: Shape) -> Value:
    """For a shape that is known to have as many elements."""
    source = value.source if isinstance(value, Reshape) else value
    return source if source.shape == shape else Reshape(value.dtype, shape, source)


def mirrored(value: Value) -> Value:
    """With its last two axes swapped."""
    return permuted(value, [*range(value.rank - 2), value.rank - 1, value.rank - 2])


def stretched(trace: Trace, value: Value, shape: Shape) -> Value:
    """Broadcasts to `shape`. As in an assignment, axes of size 1 in front may be left over."""
    if value.shape == shape:
        return value
    picks = []
    for axis in range(-value.rank, 0):
        has_place = -axis <= len(shape)
        fit_size(trace, shape[axis] if has_place else ONE, value, axis)
        moves = has_place and not is_unit(value.shape[axis])
        picks.append(Pick(len(shape) + axis) if moves else Pick())
    return View(value.dtype, shape, value, tuple(picks))


def index(trace: Trace, value: Value, subscripts: Sequence[Subscript]) -> Value:
    """`value[subscripts]`."""
    value = trace.finish_product(value)
    gathers = [s for s in subscripts if isinstance(s, Value) and s.exact is None]
    gathered = broadcast(trace, gathers) if gathers else ()
    # NumPy puts the axes of the ids where they stood if they stood together, else in front.
    places = [place for place, s in enumerate(subscripts) if isinstance(s, Value)]
    together = bool(places) and places[-1] - places[0] == len(places) - 1
    gathered_at: int | None = None if together else 0
    shape: list[Expression] = [] if together else list(gathered)
    picks: list[Pick] = []
    for subscript in _spelt_out(value, subscripts):
        axis = len(picks)
        if subscript is None:
            shape.append(ONE)
        elif isinstance(subscript, Slice):
            start, step, size = _slice(trace, value, axis, subscript)
            picks.append(Pick(len(shape), start, step))
            shape.append(size)
        else:
            if gathered_at is None:
                gathered_at = len(shape)
                shape += gathered
            picks.append(_pick(trace, value, axis, subscript))
    trailing = (ONE,) * (len(shape) - (gathered_at or 0) - len(gathered))
    picks = [p._replace(ids=reshaped(p.ids, p.ids.shape + trailing)) if p.ids else p for p in picks]
    return View(value.dtype, tuple(shape), value, tuple(picks))


def _spelt_out(value: Value, subscripts: Sequence[Subscript]) -> list[Slice | Value | None]:
    """With `...` and missing axes as whole slices."""
    missing = value.rank - sum(isinstance(s, Slice | Value) for s in subscripts)
    if missing < 0:
        raise LoweringError(f"too many indices for {value}")
    ellipses = sum(s is ... for s in subscripts)
    if ellipses > 1:
        raise LoweringError("an index may have only one `...`")
    spelt: list[Slice | Value | None] = []
    for subscript in subscripts if ellipses else (*subscripts, ...):
        spelt += [Slice()] * missing if isinstance(subscript, EllipsisType) else [subscript]
    return spelt


def _pick(trace: Trace, value: Value, axis: int, at: Value) -> Pick:
    """One position that the host knows, or ids that the device checks."""
    size, what = value.shape[axis], f"axis {axis} of {value}"
    if at.exact is not None:
        blame = _blame(trace, at, value)
        trace.require(trace.exact(at), -size, size - 1, f"the index into {what}", blame)
        return Pick(start=_from_start(trace, at.exact, size))
    return Pick(ids=checked_ids(trace, value, axis, at))


def checked_ids(trace: Trace, value: Value, axis: int, ids: Value) -> Value:
    """Positions on an axis of `value`, counted from its start. A bad one raises an alarm."""
    size, what = value.shape[axis], f"axis {axis} of {value}"
    if not is_integer(ids.dtype):
        remedy = "; use `where` to select by a mask" if ids.dtype == BOOL else ""
        raise LoweringError(f"an index must be an integer, not {ids.dtype.name}{remedy}")
    # A kernel reads position 0 in place of a bad id, so there must be one.
    trace.require(size, minimum(elements(ids.shape), 1), None, what, value.name)
    alarm = trace.alarm(ids, f"ids from {-size} to {size - 1} for {what}", "one outside that range")
    template = "checked_id({0}, {1}, {2})"
    return Apply(INT64, ids.shape, template, (ids, count(size)), alarm, "checked_id")


def _blame(trace: Trace, at: Value, value: Value) -> str:
    scalars = at.exact.names & trace.catalogue.scalars.keys() if at.exact else set()
    return min(scalars, default=value.name)


def _from_start(trace: Trace, position: Expression, size: Expression) -> Expression:
    """A negative position counts from the end."""
    if never_negative(position, trace.naturals):
        return position
    return position + size * minimum(maximum(-position, 0), 1)


def _slice(
    trace: Trace, value: Value, axis: int, bounds: Slice
) -> tuple[Expression, Expression, Expression]:
    """The first position, the step and the size."""
    size, step = value.shape[axis], bounds.step or ONE
    if step.constant is not None and step.constant < 0:
        first, last = (
            default
            if bound is None
            else minimum(maximum(_from_start(trace, bound, size), -1), size - 1)
            for bound, default in ((bounds.start, size - 1), (bounds.stop, -ONE))
        )
        span = size if bounds[:2] == (None, None) else at_least_zero(first - last, trace.naturals)
        length = cdiv(span, -step)
    else:
        trace.require(step, ONE, None, "the step of a slice")
        first, span = _forwards(trace, value, axis, bounds.start or ZERO, bounds.stop)
        length = span if step == ONE else cdiv(span, maximum(step, 1))
    if length != size and length.names & trace.variables:
        trace.catalogue.ceilings.setdefault(length, trace.catalogue.ceilings.get(size, size))
    return first, step, length


def _forwards(
    trace: Trace, value: Value, axis: int, start: Expression, stop: Expression | None
) -> tuple[Expression, Expression]:
    """The first position and the size of a slice with a step of 1."""
    size, naturals = value.shape[axis], trace.naturals
    if stop is None and start == ZERO:
        return ZERO, size
    if stop is not None and _is_window(trace, start, stop):
        what = f"a slice of axis {axis} of {value}"
        blame = _blame(trace, count(start), value)
        trace.require(stop - start, ZERO, None, f"the size of {what}", blame)
        trace.require(start, ZERO, size - (stop - start), f"the start of {what}", blame)
        return start, maximum(stop - start, 0)
    first = at_least_zero(_from_start(trace, start, size), naturals)
    if start.constant is not None and start.constant < 0 and stop is None:
        return first, minimum(size, -start)
    rest = size if first == ZERO else at_least_zero(size - first, naturals)
    if stop is None:
        return first, rest
    span = at_least_zero(_from_start(trace, stop, size) - first, naturals)
    from_end = stop.constant is not None and stop.constant < 0
    return first, span if from_end else minimum(span, rest)


def _is_window(trace: Trace, start: Expression, stop: Expression) -> bool:
    """Whether it is like `x[i : i + 4]`. That is never cut short, so one graph serves every `i`."""
    dims, width = trace.catalogue.dims, stop - start
    slides = not start.names <= dims
    return bool(start.names) and (width.names <= dims if slides else not width.names)
