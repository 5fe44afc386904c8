"""Products and norms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu.compute.einsum import einsum
from gpu.compute.elementwise import apply, where
from gpu.compute.shaping import along
from gpu.compute.sizes import elements
from gpu.compute.values import FLOAT16, FLOAT32, Apply, Reshape, Value, View
from gpu.compute.views import axis_of, mirrored, reshaped
from gpu.onnx.call import Call, Operators
from gpu.onnx.operators.shapes import part
from gpu.onnx.rewrites import LINEAR, MASKED
from gpu.pipeline.expressions import ONE, Expression
from gpu.pipeline.types import is_float


def _without_scale(value: Value) -> tuple[Value, Value | None]:
    """Takes out a factor that is one number, from below any views."""
    match value:
        case View() | Reshape():
            source, scale = _without_scale(value.source)
            return (replace(value, source=source), scale) if scale else (value, None)
        case Apply(operation="multiply", operands=[source, scale]):
            if source.shape == value.shape and elements(scale.shape) == ONE:
                return (source, reshaped(scale, ())) if not scale.reads else (value, None)
    return value, None


def _matmul(call: Call, a: Value, b: Value) -> Value:
    # Exporters scale the keys of an attention, which would then have to be stored again.
    if b.rank > 2 and b.dtype.itemsize > 2 and is_float(b.dtype):
        b, scale = _without_scale(b)
        if scale:
            return apply(call.trace, "multiply", call.product(a, b), scale)
    return call.product(a, b)


def _masked_matmul(call: Call, hidden: Value, fill: Value, a: Value, b: Value) -> Value:
    """`Attention` clears whole rows of its softmax. Clearing the result's lets the rest fuse."""
    zero = call.known(fill) if fill.shape in ((), (ONE,)) else None
    if zero == 0 and hidden.shape[-1:] == (ONE,) and min(a.rank, b.rank) > 1:
        return where(call.trace, hidden, fill, _matmul(call, a, b))
    return _matmul(call, where(call.trace, hidden, fill, a), b)


def _linear(call: Call, x: Value, *layers: Value | None) -> Sequence[Value]:
    matrices = [matrix for matrix in layers[::2] if matrix]
    biases, (depth, width), many = layers[1::2], matrices[0].shape, len(matrices)
    narrows = call.constants.float16 and x.dtype == FLOAT32
    dtype = FLOAT16 if narrows else matrices[0].dtype
    joined = call.constants.stacked(call.trace, matrices, dtype, (1, 0, 2)) if many > 1 else None
    bias = _side_by_side(call, biases, width * many) if joined and any(biases) else None
    if joined is None or (any(biases) and bias is None):
        return [_affine(call, x, *layer) for layer in zip(matrices, biases, strict=True)]
    whole = call.trace.finish_product(
        _affine(call, x, reshaped(joined, (depth, width * many)), bias)
    )
    return [part(whole, whole.rank - 1, width * at, width) for at in range(many)]


def _side_by_side(call: Call, biases: Sequence[Value | None], size: Expression) -> Value | None:
    """One bias for layers that are joined, with zeros for those that have none."""
    dtype = next(bias.dtype for bias in biases if bias)
    zeros = np.zeros(size.evaluate({}) // len(biases), dtype)
    arrays = [call.known(bias) if bias else zeros for bias in biases]
    found = [array for array in arrays if array is not None]
    if len(found) < len(biases):
        return None
    return call.constants.of_array(call.trace, np.concatenate(found), dtype, call.node.name)


def _affine(call: Call, x: Value, matrix: Value, bias: Value | None) -> Value:
    product = call.product(x, matrix)
    return call.rounded(apply(call.trace, "add", product, bias)) if bias else product


def _gemm(
    call: Call,
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    result = call.product(mirrored(a) if trans_a else a, mirrored(b) if trans_b else b)
    result = result if alpha == 1 else call("alpha * y", alpha=alpha, y=call.wide(result))
    if c and beta:
        result = call(
            "y + c" if beta == 1 else "y + beta * c",
            y=result,
            beta=beta,
            c=c if beta == 1 else call.wide(c),
        )
    return call.rounded(call.like(result, a))


def _einsum(call: Call, *operands: Value, equation: str) -> Value:
    narrow = map(call.narrow, operands) if len(operands) > 1 else operands
    result = call.like(einsum(call.trace, equation, *narrow), operands[0])
    ranks = (each.rank for each in operands)
    return reshaped(result, ()) if _is_scalar(equation.replace(" ", ""), *ranks) else result


def _is_scalar(equation: str, *ranks: int) -> bool:
    given, arrow, made = equation.partition("->")
    terms = zip(given.split(","), ranks, strict=True)
    batched = any(rank > len(term.replace(".", "")) for term, rank in terms)
    if arrow:
        return not made or (made == "..." and not batched)
    return not batched and all(given.count(letter) > 1 for letter in given if letter.isalpha())


def _standardized(call: Call, x: Value, axes: Sequence[int], epsilon: float) -> list[Value]:
    """The result in at least float32, the mean, and the reciprocal of the deviation."""
    wide = call.wide(x)
    mean = call("mean(x, axes, keepdims=True)", x=wide, axes=axes)
    gaps = apply(call.trace, "subtract", wide, mean)
    scale = call(
        "rsqrt(mean(square(gaps), axes, keepdims=True) + epsilon)",
        gaps=gaps,
        axes=axes,
        epsilon=epsilon,
    )
    return [apply(call.trace, "multiply", gaps, scale), mean, scale]


def _scaled(call: Call, normal: Value, like: Value, scale: Value, bias: Value | None) -> Value:
    return call.like(
        call("x * scale + bias" if bias else "x * scale", x=normal, scale=scale, bias=bias), like
    )


def _layer_normalization(
    call: Call,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: str = "float32",
) -> list[Value]:
    normal, *statistics = _standardized(call, x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return [
        _scaled(call, normal, x, scale, bias),
        *(call(f"{stash_type}(x)", x=each) for each in statistics),
    ]


def _rms_normalization(
    call: Call,
    x: Value,
    scale: Value,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: str = "float32",
) -> Value:
    axes = range(axis_of(axis, x.rank), x.rank)
    normal = call(
        "x * rsqrt(mean(x * x, axes, keepdims=True) + epsilon)",
        x=call.wide(x),
        axes=axes,
        epsilon=epsilon,
    )
    return _scaled(call, normal, scale, scale, None)


def _instance_normalization(
    call: Call, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5
) -> Value:
    normal, *_ = _standardized(call, x, range(2, x.rank), epsilon)
    return _scaled(call, normal, x, along(scale, 1, x.rank), along(bias, 1, x.rank))


def _batch_normalization(
    call: Call,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    running, used = [], [call.wide(mean), call.wide(variance)]
    if training_mode:
        axes = [axis for axis in range(x.rank) if axis != 1]
        used = [call(f"{name}(x, axes)", x=call.wide(x), axes=axes) for name in ("mean", "var")]
        for old, new in zip((mean, variance), used, strict=True):
            running.append(
                call.like(call("old * m + new * (1 - m)", old=old, new=new, m=momentum), old)
            )
    rank = max(x.rank, 2)
    centre, spread, scale, bias = (along(each, 1, rank) for each in (*used, scale, bias))
    normal = call(
        "(x - centre) * rsqrt(spread + epsilon)",
        x=call.wide(x),
        centre=centre,
        spread=spread,
        epsilon=epsilon,
    )
    return [reshaped(_scaled(call, normal, x, scale, bias), x.shape), *running]


OPERATORS: Operators = {
    "MatMul": _matmul,
    LINEAR: _linear,
    MASKED: _masked_matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "InstanceNormalization": _instance_normalization,
    "BatchNormalization": _batch_normalization,
}
