"""Every function that is more than one of `OPERATIONS`.

The annotations of each are also what `arguments` checks and converts a call's arguments by.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gpu.compute.collectives import COLLECTIVES
from gpu.compute.einsum import einsum
from gpu.compute.elementwise import (
    apply,
    cast,
    clip,
    where,
)
from gpu.compute.gathering import GATHERING
from gpu.compute.layers import LAYERS
from gpu.compute.random import RANDOM
from gpu.compute.resampling import RESAMPLING
from gpu.compute.shaping import SHAPING
from gpu.compute.sorting import SORTING
from gpu.compute.trace import Trace
from gpu.compute.values import (
    BOOL,
    Value,
    count,
)
from gpu.compute.views import axis_of
from gpu.pipeline.expressions import Expression, cdiv, clog2
from gpu.pipeline.types import DType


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


def _copy(trace: Trace, x: Value, /) -> Value:
    return x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": where,
    "clip": clip,
    "astype": _astype,
    **{f"logical_{name}": partial(_logical, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "logical_not": _logical_not,
    **COLLECTIVES,
    **SHAPING,
    **LAYERS,
    **RESAMPLING,
    **SORTING,
    **GATHERING,
    **RANDOM,
    "einsum": einsum,
    "copy": _copy,
    "len": _len,
    "cdiv": _cdiv,
    "clog2": _clog2,
}
