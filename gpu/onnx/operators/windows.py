"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu.compute import windows
from gpu.compute.shaping import Axes, along, positions
from gpu.compute.sizes import elements, strides
from gpu.compute.values import FLOAT16, FLOAT32, Value, number, permuted
from gpu.compute.views import reshaped
from gpu.compute.windows import Pads
from gpu.onnx.call import Call, Operators
from gpu.onnx.refusals import Unsupported
from gpu.pipeline.expressions import ONE, ZERO, Expression, cdiv, integer, maximum
from gpu.pipeline.model import Shape


class _Sliding(NamedTuple):
    strides: Axes
    pads: Pads
    dilations: Axes


def _sliding(
    x: Value,
    kernel: Sequence[Expression | int],
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
) -> _Sliding:
    sides = x.rank - 2
    strides, dilations = strides or (1,) * sides, dilations or (1,) * sides
    each = list(zip(x.shape[2:], kernel, strides, dilations, strict=True))
    if auto_pad.startswith("SAME"):
        totals = (
            maximum((cdiv(n, step) - 1) * step + (k - 1) * gap + 1 - n, 0)
            for n, k, step, gap in each
        )
        return _Sliding(strides, _halves(tuple(totals), auto_pad), dilations)
    widths = [*map(integer, pads)] if pads and auto_pad != "VALID" else [ZERO] * 2 * sides
    return _Sliding(strides, tuple(zip(widths[:sides], widths[sides:], strict=True)), dilations)


def _halves(totals: Shape, auto_pad: str) -> Pads:
    pairs = ((total // 2, total - total // 2) for total in totals)
    return tuple(pair if auto_pad == "SAME_UPPER" else pair[::-1] for pair in pairs)


def _channels_last(call: Call, weight: Value) -> Value:
    """Filters are laid out at load as the product reads them."""
    narrows = call.constants.float16 and weight.dtype == FLOAT32
    order = (0, *range(2, weight.rank), 1)
    dtype = FLOAT16 if narrows else weight.dtype
    stored = call.constants.stacked(call.trace, [weight], dtype, (0, *(a + 1 for a in order)))
    if stored is None:
        return call.narrow(weight)
    return permuted(
        reshaped(stored, stored.shape[1:]), [order.index(a) for a in range(weight.rank)]
    )


def _with_bias(call: Call, result: Value, x: Value, bias: Value | None) -> Value:
    result = call.like(result, x)
    return call.rounded(call("y + bias", y=result, bias=along(bias, 1, x.rank))) if bias else result


def conv(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    group: int = 1,
    kernel_shape: Axes = (),
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
) -> Value:
    sliding = _sliding(x, weight.shape[2:], strides, pads, dilations, auto_pad)
    result = windows.convolve(
        call.trace, call.narrow(x), _channels_last(call, weight), None, *sliding, group
    )
    return _with_bias(call, result, x, bias)


def _conv_transpose(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    group: int = 1,
    kernel_shape: Axes = (),
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
    output_padding: Axes = (),
    output_shape: Axes = (),
) -> Value:
    kernel, sides = weight.shape[2:], x.rank - 2
    strides, cuts, dilations = _sliding(x, kernel, strides, pads, dilations)
    extra = output_padding or (0,) * sides
    each = zip(x.shape[2:], kernel, strides, dilations, extra, strict=True)
    full = [(n - 1) * step + (k - 1) * gap + 1 + more for n, k, step, gap, more in each]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = [*map(integer, output_shape[-sides:])] or [
            n * step for n, step in zip(x.shape[2:], strides, strict=True)
        ]
        totals = [size - goal for size, goal in zip(full, wanted, strict=True)]
        halves = _halves(tuple(maximum(total, 0) for total in totals), auto_pad)
        cuts = tuple(
            (before, total - before) for (before, _), total in zip(halves, totals, strict=True)
        )
    cuts = tuple((before, after - more) for (before, after), more in zip(cuts, extra, strict=True))
    operands = call.narrow(x), call.narrow(weight)
    result = windows.convolve_transposed(
        call.trace, *operands, None, strides, cuts, dilations, group
    )
    return _with_bias(call, result, x, bias)


def _average_pool(
    call: Call,
    x: Value,
    kernel_shape: Axes,
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    sliding = _sliding(x, kernel_shape, strides, pads, dilations, auto_pad)
    return windows.pool(
        call.trace, "mean", x, kernel_shape, *sliding, bool(ceil_mode), bool(count_include_pad)
    )


def _lp_pool(
    call: Call,
    x: Value,
    kernel_shape: Axes,
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Value:
    sliding = _sliding(x, kernel_shape, strides, pads, dilations, auto_pad)
    powers = call("abs(x) ** p", x=call.wide(x), p=p)
    total = windows.pool(call.trace, "sum", powers, kernel_shape, *sliding, bool(ceil_mode))
    return call.like(call("total ** (1 / p)", total=total, p=p), x)


def _max_pool(
    call: Call,
    x: Value,
    kernel_shape: Axes,
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Value]:
    sliding = _sliding(x, kernel_shape, strides, pads, dilations, auto_pad)
    top = windows.pool(call.trace, "max", x, kernel_shape, *sliding, bool(ceil_mode))
    if not call.wants(1):
        return [top]
    if ceil_mode:
        raise Unsupported("both ceil_mode and its indices")
    return [top, _places_of(call, x, top, kernel_shape, sliding, bool(storage_order))]


def _places_of(
    call: Call, x: Value, top: Value, kernel: Axes, sliding: _Sliding, by_columns: bool
) -> Value:
    """The flat index in `x` of the first element of each window that equals its `top`."""
    steps = strides(x.shape)
    steps = (*steps[:2], *strides(x.shape[:1:-1])[::-1]) if by_columns else steps
    places = call("int64(0)")
    for axis, (size, step) in enumerate(zip(x.shape, steps, strict=True)):
        at = positions(size, axis, x.rank)
        places = call("places + at * step", places=places, at=at, step=step)
    window, axes = tuple(map(integer, kernel)), tuple(range(2, x.rank))
    shape = (*top.shape, elements(window))
    seen, at = (
        reshaped(windows.windows(call.trace, each, axes, window, *sliding, number(-1)), shape)
        for each in (x, call("broadcast_to(places, shape)", places=places, shape=x.shape))
    )
    first = call(
        "argmax((seen == top[..., None]) & (at >= 0), -1, keepdims=True)", seen=seen, top=top, at=at
    )
    return call("take_along_axis(at, first, -1)[..., 0]", at=at, first=first)


def _lrn(
    call: Call, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    pads = ((integer((size - 1) // 2), integer(size // 2)),)
    near = windows.windows(
        call.trace, call.wide(x), (1,), (ONE * size,), (1,), pads, (1,), number(0)
    )
    formula = "x / (bias + alpha * sum(near * near, -1)) ** beta"
    return call.like(call(formula, x=x, near=near, bias=bias, alpha=alpha / size, beta=beta), x)


OPERATORS: Operators = {
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "LRN": _lrn,
}
