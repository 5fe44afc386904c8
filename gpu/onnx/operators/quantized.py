"""Operators on quantized integers. Their products run on plain integer tiles."""

from __future__ import annotations

from gpu.compute.elementwise import cast
from gpu.compute.shaping import Axes, along
from gpu.compute.sizes import elements
from gpu.compute.values import Value
from gpu.compute.views import axis_of, reshaped
from gpu.onnx.call import Call, Operators
from gpu.onnx.constants import dtype_called
from gpu.onnx.operators.windows import conv
from gpu.pipeline.expressions import ONE


def _for_each(call: Call, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, which is for the tensor, for each place on an axis, or by blocks."""
    if elements(parameter.shape) == ONE:
        return reshaped(parameter, ())
    axis = axis_of(axis, x.rank)
    if block_size:
        return call(
            "take(p, arange(n) // size, axis)",
            p=parameter,
            n=x.shape[axis],
            size=block_size,
            axis=axis,
        )
    return along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


def _centred(call: Call, x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    offset = _for_each(call, zero, x, axis, block_size) if zero else 0
    return call("int32(x) - int32(zero)", x=x, zero=offset)


def _dequantize_linear(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: str | None = None,
) -> Value:
    centred = _centred(call, x, zero, axis, block_size)
    result = call(
        "float32(x) * scale", x=centred, scale=_for_each(call, scale, x, axis, block_size)
    )
    return cast(call.trace, result, dtype_called(output_dtype) if output_dtype else scale.dtype)


def _quantize_linear(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: str | None = None,
    precision: str | None = None,
    saturate: int = 1,
) -> Value:
    kind = dtype_called(precision) if precision else scale.dtype
    divisor = _for_each(call, scale, x, axis, block_size)
    offset = _for_each(call, zero, x, axis, block_size) if zero else 0
    formula = "float32(rint(astype(x, kind) / astype(scale, kind))) + float32(zero)"
    whole = call(formula, x=x, scale=divisor, zero=offset, kind=kind)
    return cast(call.trace, whole, zero.dtype if zero else dtype_called(output_dtype or "uint8"))


def _matmul_integer(
    call: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return call.product(_centred(call, a, a_zero, -2), _centred(call, b, b_zero, -1))


def _conv_integer(
    call: Call,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    group: int = 1,
    kernel_shape: Axes = (),
    strides: Axes = (),
    pads: Axes = (),
    dilations: Axes = (),
    auto_pad: str = "NOTSET",
) -> Value:
    operands = _centred(call, x, x_zero, 1), _centred(call, weight, weight_zero, 0)
    return conv(call, *operands, None, group, kernel_shape, strides, pads, dilations, auto_pad)


def _qlinear_matmul(call: Call, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    product = _matmul_integer(call, a, b, a_zero, b_zero)
    scales = {"sa": _for_each(call, a_scale, a, -2), "sb": _for_each(call, b_scale, b, -1)}
    formula = "rint(y * float64(sa * sb / scale)) + zero"
    return call.like(call(formula, y=product, scale=scale, zero=zero, **scales), zero)


OPERATORS: Operators = {
    "QuantizeLinear": _quantize_linear,
    "DequantizeLinear": _dequantize_linear,
    "MatMulInteger": _matmul_integer,
    "ConvInteger": _conv_integer,
    "QLinearMatMul": _qlinear_matmul,
}
