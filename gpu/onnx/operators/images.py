"""Operators that sample an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from gpu.compute import resampling, views
from gpu.compute.shaping import along, positions, swapaxes
from gpu.compute.values import INT64, Position, Value
from gpu.compute.views import axes_of, reshaped
from gpu.onnx.call import Call, Listed, Operators
from gpu.onnx.refusals import Unsupported
from gpu.pipeline.expressions import ZERO, Expression, integer, maximum

_SOURCES = {
    "half_pixel": "(i + 0.5) / scale - 0.5",
    "half_pixel_symmetric": "(i + 0.5) / scale - 0.5 + old / 2 * (1 - new / (scale * old))",
    "pytorch_half_pixel": "where(new > 1, (i + 0.5) / scale - 0.5, 0)",
    "align_corners": "where(new > 1, i * (old - 1) / (new - 1), 0)",
    "asymmetric": "i / scale",
    "tf_crop_and_resize": ("(low + (high - low) * where(new > 1, i / (new - 1), 0.5)) * (old - 1)"),
}
"""Where element `i` of the result lies in the source, by `coordinate_transformation_mode`."""
_NEAREST = {
    "round_prefer_floor": "ceil(at - 0.5 - slack)",
    "round_prefer_ceil": "floor(at + 0.5 + slack)",
    "floor": "floor(at + slack)",
    "ceil": "ceil(at - slack)",
}
_SLACK = 1e-9
"""Keeps a position that should be whole, or a half, from being rounded to the wrong side."""
_WEIGHTS = {
    "linear": "maximum(1 - d, 0)",
    "cubic": (
        "where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, "
        "where(d < 2, ((d - 5) * d + 8) * d * a - 4 * a, 0))"
    ),
}
"""Of a pixel at the distance `d`."""


def _resize(
    call: Call,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    axes: Listed | None = None,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    chosen = axes_of(call.numbers(axes) if axes else range(x.rank), x.rank)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    targets = _targets(call, [x.shape[a] for a in chosen], scales, sizes, keep_aspect_ratio_policy)
    result, inside = x if mode == "nearest" else call.wide(x), call("True")
    for place, (axis, (new, scale)) in enumerate(zip(chosen, targets, strict=True)):
        old = x.shape[axis]
        if new == old and not crops and scale in (None, 1):
            continue
        ratio = call("new / maximum(old, 1)", new=new, old=old) if scale is None else scale
        low, high = (
            call("float64(roi[at])", roi=roi, at=place + n) if crops else 0
            for n in (0, len(chosen))
        )
        formula = _SOURCES[coordinate_transformation_mode]
        at = call(
            formula, i=Position(INT64, (new,)), scale=ratio, old=old, new=new, low=low, high=high
        )
        if crops:
            inside = call(
                "inside & (at >= 0) & (at <= n - 1)",
                inside=inside,
                at=along(at, axis, x.rank),
                n=old,
            )
        if mode == "nearest":
            at = call(_NEAREST[nearest_mode], at=at, slack=_SLACK)
        if mode != "nearest" and (antialias or exclude_outside):
            width = call("minimum(ratio, 1)", ratio=ratio) if antialias else 1
            result = _filtered(
                call, result, axis, at, width, mode, cubic_coeff_a, bool(exclude_outside)
            )
        else:
            result = resampling.resample(call.trace, result, axis, at, mode, cubic_coeff_a)
    if crops:
        result = call(
            "where(inside, y, outside)", inside=inside, y=result, outside=extrapolation_value
        )
    return call.like(result if x.dtype.kind not in "iu" else call("round(y)", y=result), x)


def _targets(
    call: Call, old: Sequence[Expression], scales: Value | None, sizes: Value | None, policy: str
) -> list[tuple[Expression, float | None]]:
    """Each axis's new size, and its scale where that is not the ratio of the sizes."""
    if not sizes or sizes.shape == (ZERO,):
        factors = call.numbers(scales or (), "scales")
        return [(_scaled(size, factor), factor) for size, factor in zip(old, factors, strict=True)]
    new = call.sizes(sizes, "sizes")
    if policy == "stretch":
        return [(size, None) for size in new]
    if any(size.names for size in (*old, *new)):
        raise Unsupported("keep_aspect_ratio_policy over dims")
    ratios = (b.evaluate({}) / a.evaluate({}) for a, b in zip(old, new, strict=True))
    factor = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [(integer(int(size.evaluate({}) * factor + 0.5)), factor) for size in old]


def _scaled(size: Expression, factor: float) -> Expression:
    # A scale is a float32, in which 0.7 falls short of seven tenths.
    ratio = Fraction(factor).limit_denominator(1000)
    ratio = ratio if math.isclose(ratio, factor, rel_tol=2**-23) else Fraction(factor)
    return size * ratio.numerator // ratio.denominator


def _filtered(
    call: Call,
    x: Value,
    axis: int,
    at: Value,
    width: Value | int,
    mode: str,
    a: float,
    inside_only: bool,
) -> Value:
    """A product with the weight of every source pixel for every new one."""
    old, [new] = x.shape[axis], at.shape
    margin = ZERO if inside_only else 2 * old // maximum(new, 1) + 3
    widths = tuple((margin, margin) if other == axis else (ZERO, ZERO) for other in range(x.rank))
    rows = swapaxes(call.trace, resampling.pad(call.trace, x, widths, "edge"), axis, -1)
    gaps = call(
        "abs(arange(-m, old + m)[:, None] - at) * width", m=margin, old=old, at=at, width=width
    )
    weights = call("w / sum(w, 0)", w=call(_WEIGHTS[mode], d=gaps, a=a))
    weights = weights if x.dtype.kind in "iu" else call.like(weights, x)
    return swapaxes(call.trace, call("rows @ w", rows=rows, w=call.trace.spill(weights)), axis, -1)


def _grid_sample(
    call: Call,
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    mode, sizes = mode.removeprefix("bi"), x.shape[2:]
    grid = call.wide(grid)
    taps = [
        _taps(
            call,
            call("grid[:, None, ..., at]", grid=grid, at=-1 - axis),
            size,
            mode,
            padding_mode,
            bool(align_corners),
        )
        for axis, size in enumerate(sizes)
    ]
    front = [positions(x.shape[axis], axis, x.rank) for axis in (0, 1)]
    total = call("False")
    for corner in itertools.product(*taps):
        term = call.wide(views.index(call.trace, x, [*front, *(ids for ids, _ in corner)]))
        for _, weight in corner:
            term = call("where(weight == 0, False, term * weight)", term=term, weight=weight)
        total = call("total + term", total=total, term=term)
    return call.like(reshaped(total, (*x.shape[:2], *grid.shape[1:-1])), x)


def _taps(
    call: Call, at: Value, size: Expression, mode: str, padding: str, corners: bool
) -> list[tuple[Value, Value]]:
    """The pixels along one axis that make up each sample, with their weights."""
    at = call("(at + 1) / 2 * (n - 1)" if corners else "((at + 1) * n - 1) / 2", at=at, n=size)
    edge = 0.0 if corners else 0.5

    def inside(at: Value) -> Value:
        if padding == "reflection":
            span = call.like(call("maximum(n - 1 + 2 * edge, 1e-9)", n=size, edge=edge), at)
            at = call(
                "span - abs((at + edge) % (2 * span) - span) - edge", at=at, span=span, edge=edge
            )
        return call("clip(at, 0, n - 1)", at=at, n=size)

    at = call.trace.spill(inside(at) if padding != "zeros" and mode != "cubic" else at)
    taps = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        pixel = call(
            "rint(at)" if mode == "nearest" else "floor(at) + offset", at=at, offset=offset
        )
        gap = call("abs(at - pixel)", at=at, pixel=pixel)
        weight = call("True") if mode == "nearest" else call(_WEIGHTS[mode], d=gap, a=-0.75)
        if padding == "zeros":
            weight = call(
                "where((p >= 0) & (p < n), weight, False)", p=pixel, n=size, weight=weight
            )
        taps.append((call("int64(rint(pixel))", pixel=inside(pixel)), weight))
    return taps


OPERATORS: Operators = {"Resize": _resize, "GridSample": _grid_sample}
