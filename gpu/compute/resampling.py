"""Reads an axis at other positions: past its ends, as `pad` does, or between its elements."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import TypeAlias

from gpu.compute.collectives import accumulator
from gpu.compute.elementwise import WHERE, apply, cast
from gpu.compute.shaping import along
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    BOOL,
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
)
from gpu.compute.views import stretched
from gpu.compute.windows import Pads
from gpu.pipeline.expressions import ONE, ZERO, Expression, maximum, minimum
from gpu.pipeline.model import Shape
from gpu.pipeline.types import is_float

Factors: TypeAlias = tuple[float, ...]

_CLAMPED = "minimum<int64>(maximum<int64>({0}, 0), {1} - 1)"
_OUTSIDE = {
    "constant": _CLAMPED,
    "edge": _CLAMPED,
    "wrap": "modulo<int64>({0}, {1})",
    "reflect": "reflected({0}, 2 * {1} - 2, 0)",
    "symmetric": "reflected({0}, 2 * {1}, 1)",
}
"""For each mode, the element that stands at position `{0}` of an axis of `{1}`."""
_MODES = {
    **dict.fromkeys(["nearest", "nearest-exact"], "nearest"),
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "linear"),
    "bicubic": "cubic",
}


def _read_at(trace: Trace, x: Value, axis: int, positions: Value, mode: str = "edge") -> Value:
    """`x` at whole `positions` along an axis, which may lie past its ends."""
    size, [places] = x.shape[axis], positions.shape
    trace.require(size, minimum(places, 1), None, f"axis {axis} of {x}", x.name)
    ids = along(Apply(INT64, (places,), _OUTSIDE[mode], (positions, count(size))), axis, x.rank)
    return gathered(x, axis, ids, (*x.shape[:axis], places, *x.shape[axis + 1 :]))


def pad(
    trace: Trace,
    x: Value,
    /,
    pad_width: Pads,
    mode: str = "constant",
    constant_values: Value | None = None,
) -> Value:
    if mode not in _OUTSIDE:
        raise LoweringError(f"the mode of pad is one of {', '.join(_OUTSIDE)}")
    if len(pad_width) not in (1, x.rank):
        raise LoweringError(f"pad needs one pair of widths, or one for each axis of {x}")
    widths = pad_width * (x.rank // len(pad_width))
    for width in (width for pair in widths for width in pair):
        trace.require(width, ZERO, None, "a width of pad")
    fill = cast(trace, constant_values or number(0), x.dtype)
    if any(size != ONE for size in fill.shape):
        raise LoweringError("pad takes one constant value")
    padded = [axis for axis, pair in enumerate(widths) if pair != (ZERO, ZERO)]
    if mode == "constant" and not all(x.shape[axis].constant for axis in padded):
        return _stored_in_padding(trace, x, widths, fill)
    for axis in padded:
        (before, after), size = widths[axis], x.shape[axis]
        positions = apply(
            trace, "subtract", Position(INT64, (before + size + after,)), count(before)
        )
        x = _read_at(trace, x, axis, positions, mode)
        if mode == "constant":
            inside = Apply(BOOL, positions.shape, "uint64({0}) < {1}", (positions, count(size)))
            x = Apply(
                x.dtype,
                x.shape,
                WHERE,
                (along(inside, axis, x.rank), x, stretched(trace, fill, ())),
            )
    return x


def _stored_in_padding(trace: Trace, x: Value, widths: Pads, fill: Value) -> Value:
    """For a value that may be empty, so that there is no element to read in place of padding."""
    shape = tuple(
        before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)
    )
    whole = trace.catalogue.temporary(x.dtype, shape)
    trace.store(whole.tensor, whole, stretched(trace, fill, shape))
    picks = tuple(Pick(axis, before) for axis, (before, _) in enumerate(widths))
    trace.store(whole.tensor, View(x.dtype, x.shape, whole, picks), x)
    return whole


def resample(
    trace: Trace, x: Value, axis: int, positions: Value, mode: str, a: float = -0.75
) -> Value:
    """`x` at fractional `positions` along an axis. Its ends go on for ever.

    The mode is `nearest`, which rounds down, `linear`, or `cubic` with the coefficient `a`.
    """
    below = apply(trace, "floor", positions)
    first = cast(trace, below, INT64)
    if mode == "nearest":
        return _read_at(trace, x, axis, first)
    real = accumulator(x.dtype if is_float(x.dtype) else FLOAT64)
    past = cast(trace, apply(trace, "subtract", positions, below), real)
    if mode == "linear":
        weights = {0: "1 - {0}", 1: "{0}"}
    else:
        weights = {n: f"cubic_weight({{0}} - ({n}), {float(a)!r})" for n in (-1, 0, 1, 2)}
    terms = []
    for offset, template in weights.items():
        tap = cast(
            trace, _read_at(trace, x, axis, apply(trace, "add", first, number(offset))), real
        )
        weight = along(Apply(real, past.shape, template, (past,)), axis, x.rank)
        terms.append(Apply(real, tap.shape, "{0} * {1}", (tap, weight)))
    total = reduce(lambda a, b: Apply(real, a.shape, "{0} + {1}", (a, b)), terms)
    return trace.lighten(cast(trace, total, x.dtype if is_float(x.dtype) else real))


def _interpolate(
    trace: Trace,
    x: Value,
    /,
    size: Shape | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Value:
    sides = x.rank - 2
    given: tuple[Expression | float, ...] = size or scale_factor or ()
    if mode not in _MODES:
        raise LoweringError(f"the mode of interpolate is one of {', '.join(_MODES)}")
    if sides < 1 or bool(size) == bool(scale_factor) or len(given) not in (1, sides):
        raise LoweringError(
            "interpolate takes [N, C, ...], and a size or a scale_factor for the rest"
        )
    if mode not in ("nearest", "nearest-exact") and not is_float(x.dtype):
        raise LoweringError(f"{mode} interpolation needs floats; cast {x}")
    result = x if _MODES[mode] == "nearest" else cast(trace, x, accumulator(x.dtype))
    for axis, wanted in enumerate(given * (sides // len(given)), 2):
        old = x.shape[axis]
        if isinstance(wanted, Expression):
            new, over, under = wanted, old, wanted
        else:  # As a fraction, so that a position that should be whole is.
            ratio = Fraction(wanted).limit_denominator(1 << 20)
            new, over, under = (
                old * ratio.numerator // ratio.denominator,
                ONE * ratio.denominator,
                ONE * ratio.numerator,
            )
        trace.require(minimum(new, under), ONE, None, "a size or a scale of interpolate")
        template = "double({0} * {1}) / {2}"
        if align_corners and _MODES[mode] != "nearest":
            over, under = old - 1, maximum(new - 1, 1)
        elif mode != "nearest":
            template = "({0} + 0.5) * {1} / {2}" + ("" if mode == "nearest-exact" else " - 0.5")
        positions = Apply(
            FLOAT64, (new,), template, (Position(INT64, (new,)), count(over), count(under))
        )
        result = resample(trace, result, axis, positions, _MODES[mode])
    return cast(trace, result, x.dtype)


RESAMPLING: dict[str, Callable[..., Value]] = {"pad": pad, "interpolate": _interpolate}
