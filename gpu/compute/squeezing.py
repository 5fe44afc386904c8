"""Refuses a request in which `squeeze` would have dropped an axis that it kept, if that matters.

The rank of a value cannot depend on the request, so `squeeze(x)` keeps an axis whose size is a dim.
Where that dim is 1, NumPy goes on with one axis fewer. Most work gives the same numbers anyway.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gpu.compute.trace import KeptAxis, Trace
from gpu.compute.values import Value
from gpu.pipeline.expressions import ONE, maximum

_ELEMENTWISE = {"where", "clip", "astype", "copy", "logical_and", "logical_or", "logical_xor"}
_ELEMENTWISE |= {"logical_not", "zeros_like", "ones_like", "full_like"}
_FLATTENING = {"reshape", "ravel", "outer"}
_WHOLE = {"sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"}
_WHOLE |= {"count_nonzero", "logsumexp", "cumsum", "cumprod"}
"""With no `axis`, these flatten too."""


def require_kept(trace: Trace, *values: Value) -> None:
    """For work that depends on which axis is which."""
    _require(trace, _kept(trace, values))


def after_elementwise(trace: Trace, result: Value, *operands: Value) -> Value:
    """Broadcasting counts axes from the end, so only a leading one may go missing."""
    kept = _kept(trace, operands)
    if sum(operand.rank > 0 for operand in operands) > 1:
        _require(trace, (axis for axis in kept if not axis.leads))
    return _marked(trace, result, kept)


def after_product(trace: Trace, result: Value, left: Value, right: Value) -> Value:
    require_kept(trace, right, *[left] * (right.rank > 2))
    return _from_the_end(trace, result, left, 1)


def after_function(trace: Trace, name: str, result: Any, given: Mapping[str, object]) -> Any:
    values = [each for argument in given.values() for each in _values_in(argument)]
    axis = given.get("axis", (-1,) if name.endswith("softmax") else None)
    axes = (axis,) if isinstance(axis, int) else axis
    if name == "squeeze" and axis is None:
        sizes = ((at, size) for at, size in enumerate(result.shape) if size.constant is None)
        what = f"squeeze needs `axis` to drop a dim of {values[0]}; without it, its distance from 1"
        kept = tuple(KeptAxis(size, at == 0, what, values[0].name) for at, size in sizes)
        return _marked(trace, result, kept)
    if name in _ELEMENTWISE:
        return after_elementwise(trace, result, *values)
    if name in ("matmul", "dot"):
        return after_product(trace, result, *values)
    if name in _FLATTENING or (name in _WHOLE and axis is None and not given.get("keepdims")):
        return replace(result) if _kept(trace, values) else result
    if len(values) == 1 and isinstance(axes, tuple) and axes and max(axes) < 0:
        return _from_the_end(trace, result, values[0], -min(axes))
    require_kept(trace, *values)
    return result


def _from_the_end(trace: Trace, result: Value, source: Value, axes: int) -> Value:
    """For work on the last few axes, which leaves the first as it is."""
    kept = _kept(trace, [source])
    _require(trace, (axis for axis in kept if not axis.leads or source.rank <= axes))
    return _marked(trace, result, kept)


def _values_in(argument: object) -> list[Value]:
    items = argument if isinstance(argument, tuple) else [argument]
    return [item for item in items if isinstance(item, Value)]


def _kept(trace: Trace, values: Iterable[Value]) -> tuple[KeptAxis, ...]:
    known = trace.catalogue.kept_axes
    return tuple(dict.fromkeys(axis for value in values for axis in known.get(value, ())))


def _marked(trace: Trace, value: Value, kept: tuple[KeptAxis, ...]) -> Value:
    if kept:
        value = replace(value)  # It may be the very value of another name.
        trace.catalogue.kept_axes[value] = kept
    return value


def _require(trace: Trace, kept: Iterable[KeptAxis]) -> None:
    for size, _, what, blame in kept:
        trace.require(maximum(size - 1, 1 - size), ONE, None, what, blame)
