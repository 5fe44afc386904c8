"""PyTorch's convolutions and pools: its arguments, read into those of `windows`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from gpu.compute.shaping import Axes
from gpu.compute.syntax import LoweringError
from gpu.compute.trace import Trace
from gpu.compute.values import (
    Value,
)
from gpu.compute.views import reshaped
from gpu.compute.windows import Pads, adaptive_mean, convolve, convolve_transposed, pool
from gpu.pipeline.expressions import ONE, integer
from gpu.pipeline.model import Shape
from gpu.pipeline.types import is_float


def _for_each_side(sides: int, *arguments: Sequence[int]) -> list[Axes]:
    """PyTorch takes one number for all sides, or one for each."""
    if any(len(each) not in (1, sides) for each in arguments):
        raise LoweringError(f"expected one number, or {sides}, for each size")
    return [tuple(each) * (sides // len(each)) for each in arguments]


def _on_both_ends(padding: Axes) -> Pads:
    if min(padding) < 0:
        raise LoweringError("padding cannot be negative")
    return tuple((integer(each), integer(each)) for each in padding)


def _batched(sides: int, x: Value, work: Callable[[Value], Value]) -> Value:
    """A lone sample is a batch of one."""
    if x.rank != sides + 1:
        return work(x)
    result = work(reshaped(x, (ONE, *x.shape)))
    return reshaped(result, result.shape[1:])


def _conv(
    sides: int,
    trace: Trace,
    x: Value,
    /,
    weight: Value,
    bias: Value | None = None,
    stride: Axes = (1,),
    padding: Axes | str = (0,),
    dilation: Axes = (1,),
    groups: int = 1,
) -> Value:
    stride, dilation = _for_each_side(sides, stride, dilation)
    if padding == "same" and set(stride) == {1} and weight.rank == sides + 2:
        totals = ((size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True))
        pads = tuple((total // 2, total - total // 2) for total in totals)
    elif isinstance(padding, str) and padding != "valid":
        raise LoweringError("padding is numbers, 'valid', or with a stride of 1, 'same'")
    else:
        pads = _on_both_ends(*_for_each_side(sides, (0,) if isinstance(padding, str) else padding))
    return _batched(
        sides, x, lambda x: convolve(trace, x, weight, bias, stride, pads, dilation, groups)
    )


def _conv_transpose(
    sides: int,
    trace: Trace,
    x: Value,
    /,
    weight: Value,
    bias: Value | None = None,
    stride: Axes = (1,),
    padding: Axes = (0,),
    output_padding: Axes = (0,),
    groups: int = 1,
    dilation: Axes = (1,),
) -> Value:
    stride, padding, extra, dilation = _for_each_side(
        sides, stride, padding, output_padding, dilation
    )
    pads = tuple((a, b - more) for (a, b), more in zip(_on_both_ends(padding), extra, strict=True))
    return _batched(
        sides,
        x,
        lambda x: convolve_transposed(trace, x, weight, bias, stride, pads, dilation, groups),
    )


def _max_pool(
    sides: int,
    trace: Trace,
    x: Value,
    /,
    kernel_size: Axes,
    stride: Axes | None = None,
    padding: Axes = (0,),
    dilation: Axes = (1,),
    ceil_mode: bool = False,
) -> Value:
    kernel, stride, padding, dilation = _for_each_side(
        sides, kernel_size, stride or kernel_size, padding, dilation
    )
    return pool(trace, "max", x, kernel, stride, _on_both_ends(padding), dilation, ceil_mode)


def _avg_pool(
    sides: int,
    trace: Trace,
    x: Value,
    /,
    kernel_size: Axes,
    stride: Axes | None = None,
    padding: Axes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    if not is_float(x.dtype):
        raise LoweringError(f"an average needs floats; cast {x}")
    kernel, stride, padding = _for_each_side(sides, kernel_size, stride or kernel_size, padding)
    pads = _on_both_ends(padding)
    return pool(trace, "mean", x, kernel, stride, pads, (1,) * sides, ceil_mode, count_include_pad)


def _adaptive_avg_pool(sides: int, trace: Trace, x: Value, /, output_size: Shape) -> Value:
    if len(output_size) not in (1, sides):
        raise LoweringError(f"expected one size, or {sides}")
    return adaptive_mean(trace, x, output_size * (sides // len(output_size)))


_FOR_ANY_SIDES: dict[str, Callable[..., Value]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": _adaptive_avg_pool,
}
LAYERS: dict[str, Callable[..., Value]] = {
    f"{name}{sides}d": partial(function, sides)
    for name, function in _FOR_ANY_SIDES.items()
    for sides in (1, 2, 3)
}
