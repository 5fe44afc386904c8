"""Random numbers. Each is a hash of a seed and of its own position, so there is no state."""

from __future__ import annotations

from collections.abc import Callable

from gpu.compute.collectives import accumulator
from gpu.compute.elementwise import apply, broadcast, cast
from gpu.compute.operations import held_as
from gpu.compute.shaping import checked_sizes
from gpu.compute.sizes import elements, is_unit
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import FLOAT64, INT64, Apply, Position, Value, number
from gpu.compute.views import reshaped, stretched
from gpu.pipeline.expressions import ONE
from gpu.pipeline.model import Shape
from gpu.pipeline.types import DType, is_float, is_integer

_ZERO, _ONE = number(0), number(1)


def _drawn(
    trace: Trace, kind: str, size: Shape | None, seed: Value, dtype: DType, *others: Value
) -> Value:
    """Elements that share a seed are numbered along the axes that the seed does not have."""
    if not is_integer(seed.dtype) or not is_float(dtype):
        raise LoweringError("the seed must be an integer, and the type a float")
    shape = broadcast(trace, (seed, *others)) if size is None else checked_sizes(trace, size)
    own = (*[ONE] * (len(shape) - seed.rank), *seed.shape)[max(seed.rank - len(shape), 0) :]
    counted = tuple(
        length if is_unit(seeds) else ONE for length, seeds in zip(shape, own, strict=True)
    )
    position = reshaped(Position(INT64, (elements(counted),)), counted)
    template = f"random_{kind}<{held_as(dtype)}>({{0}}, {{1}})"
    return Apply(accumulator(dtype), shape, template, (stretched(trace, seed, shape), position))


def _scaled(trace: Trace, x: Value, start: Value, scale: Value, dtype: DType) -> Value:
    start, scale = (
        stretched(trace, cast(trace, each, x.dtype), x.shape) for each in (start, scale)
    )
    return cast(trace, apply(trace, "add", start, apply(trace, "multiply", scale, x)), dtype)


def uniform(
    trace: Trace,
    low: Value = _ZERO,
    high: Value = _ONE,
    size: Shape | None = None,
    *,
    seed: Value,
    dtype: DType = FLOAT64,
) -> Value:
    x = _drawn(trace, "uniform", size, seed, dtype, low, high)
    return _scaled(
        trace,
        x,
        low,
        apply(trace, "subtract", *(cast(trace, each, x.dtype) for each in (high, low))),
        dtype,
    )


def normal(
    trace: Trace,
    loc: Value = _ZERO,
    scale: Value = _ONE,
    size: Shape | None = None,
    *,
    seed: Value,
    dtype: DType = FLOAT64,
) -> Value:
    return _scaled(trace, _drawn(trace, "normal", size, seed, dtype, loc, scale), loc, scale, dtype)


RANDOM: dict[str, Callable[..., Value]] = {"uniform": uniform, "normal": normal}
