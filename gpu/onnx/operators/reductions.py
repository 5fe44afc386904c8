"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from gpu.compute import resampling
from gpu.compute.shaping import positions
from gpu.compute.values import BOOL, Apply, Value
from gpu.compute.views import axes_of, axis_of, reshaped
from gpu.onnx.call import ROUNDED, Call, Listed, Operators
from gpu.onnx.operators.shapes import part
from gpu.pipeline.expressions import ONE, ZERO
from gpu.pipeline.types import INTEGER_RANGES, is_float

_FORMULAS = {
    "Sum": "sum(x, axes, keepdims=True)",
    "Mean": "mean(x, axes, keepdims=True)",
    "Prod": "prod(x, axes, keepdims=True)",
    "Max": "amax(x, axes, keepdims=True)",
    "Min": "amin(x, axes, keepdims=True)",
    "L1": "sum(abs(x), axes, keepdims=True)",
    "L2": "sqrt(sum(x * x, axes, keepdims=True))",
    "SumSquare": "sum(x * x, axes, keepdims=True)",
    "LogSum": "log(sum(x, axes, keepdims=True))",
    "LogSumExp": "logsumexp(x, axes, keepdims=True)",
}


def _reduce(
    kind: str,
    call: Call,
    x: Value,
    axes: Listed | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    given = call.numbers(axes) if axes else ()
    chosen = axes_of(given or ([] if noop_with_empty_axes else range(x.rank)), x.rank)
    kept = tuple(ONE if axis in chosen else size for axis, size in enumerate(x.shape))
    shape = kept if keepdims else tuple(n for axis, n in enumerate(kept) if axis not in chosen)
    if kind in ("Max", "Min") and any(x.shape[axis] == ZERO for axis in chosen):
        ends = (-math.inf, math.inf) if is_float(x.dtype) else INTEGER_RANGES[x.dtype]
        end = ends[kind == "Min"]
        return call(
            "full(shape, end, t)", shape=shape, end=bool(end) if x.dtype == BOOL else end, t=x.dtype
        )
    source = x if kind in ("Max", "Min") else call.wide(x)
    if not chosen:  # Each element is a row of its own.
        source, chosen = reshaped(source, (*x.shape, ONE)), (x.rank,)
    total = reshaped(call(_FORMULAS[kind], x=source, axes=chosen), shape)
    result = call.like(total, x)
    return (
        replace(result, operation=ROUNDED)
        if source.dtype != x.dtype and isinstance(result, Apply)
        else result
    )


def _arg(
    function: str,
    call: Call,
    x: Value,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    axis = axis_of(axis, x.rank)
    formula = (
        f"n - 1 - {function}(flip(x, axis), axis)" if select_last_index else f"{function}(x, axis)"
    )
    found = call(formula, x=x, axis=axis, n=x.shape[axis])
    return reshaped(found, (*x.shape[:axis], *[ONE] * bool(keepdims), *x.shape[axis + 1 :]))


def _hardmax(call: Call, x: Value, axis: int = -1) -> Value:
    places = positions(x.shape[axis], axis_of(axis, x.rank), x.rank)
    return call.like(call("places == top", places=places, top=_arg("argmax", call, x, axis)), x)


def _log_softmax(call: Call, x: Value, axis: int = -1) -> Value:
    """The largest element's 1 stays out of the sum, or a logarithm near 0 would round to it."""
    gaps = call("x - amax(x, axis, keepdims=True)", x=call.wide(x), axis=axis)
    ties = call.like(
        call("sum(int32(gaps == 0), axis, keepdims=True) - 1", gaps=gaps, axis=axis), gaps
    )
    formula = "gaps - log1p(sum(where(gaps == 0, 0, exp(gaps)), axis, keepdims=True) + ties)"
    return call.like(call(formula, gaps=gaps, axis=axis, ties=ties), x)


def _cumulative(
    function: str, call: Call, x: Value, axis: Value, exclusive: int = 0, reverse: int = 0
) -> Value:
    at = axis_of(call.numbers(axis)[0], x.rank)
    source = call("flip(x, at)", x=x, at=at) if reverse else x
    if exclusive:
        widths = tuple((ONE if other == at else ZERO, ZERO) for other in range(x.rank))
        padded = resampling.pad(
            call.trace, source, widths, "constant", call("first", first=int(function == "cumprod"))
        )
        source = part(padded, at, ZERO, x.shape[at])
    result = call.like(call(f"{function}(x, at)", x=source, at=at), x)
    return call("flip(x, at)", x=result, at=at) if reverse else result


def _global(kind: str, call: Call, x: Value) -> Value:
    return _reduce(kind, call, x, range(2, x.rank), noop_with_empty_axes=1)


def _global_lp_pool(call: Call, x: Value, p: int = 2) -> Value:
    total = _global("Sum", call, call("abs(x) ** p", x=call.wide(x), p=p))
    return call.like(call("total ** (1 / p)", total=total, p=p), x)


def _lp_normalization(call: Call, x: Value, axis: int = -1, p: int = 2) -> Value:
    norm = _reduce({1: "L1", 2: "L2"}[p], call, call.wide(x), [axis])
    return call.like(call("where(norm == 0, 0, x / norm)", x=x, norm=norm), x)


OPERATORS: Operators = {
    **{f"Reduce{kind}": partial(_reduce, kind) for kind in _FORMULAS},
    "ArgMax": partial(_arg, "argmax"),
    "ArgMin": partial(_arg, "argmin"),
    "Hardmax": _hardmax,
    "Softmax": lambda call, x, axis=-1: call("softmax(x, axis)", x=x, axis=axis),
    "LogSoftmax": _log_softmax,
    "CumSum": partial(_cumulative, "cumsum"),
    "CumProd": partial(_cumulative, "cumprod"),
    "GlobalAveragePool": partial(_global, "Mean"),
    "GlobalMaxPool": partial(_global, "Max"),
    "GlobalLpPool": _global_lp_pool,
    "LpNormalization": _lp_normalization,
}
