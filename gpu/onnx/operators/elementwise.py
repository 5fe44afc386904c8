"""Operators that work on each element by itself."""

from __future__ import annotations

from functools import partial, reduce

from gpu.compute.elementwise import apply, broadcast, cast, where
from gpu.compute.values import BOOL, FLOAT64, Apply, Value, View
from gpu.onnx.call import Call, Operators
from gpu.onnx.constants import dtype_called
from gpu.onnx.refusals import Unsupported
from gpu.pipeline.expressions import ONE
from gpu.pipeline.types import is_float

_SAME_NAME = (
    "Abs Ceil Cos Cosh Erf Exp Expm1 Floor Log1p Reciprocal Round Sigmoid Sign Sin Sinh Sqrt "
    "Tan Tanh Add Equal Greater Less IsNaN"
)
_OPERATIONS = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{
        f"{kind}{name}": f"bitwise_{name.lower()}"
        for kind in ("", "Bitwise")
        for name in ("And", "Or", "Xor")
    },
    "Not": "invert",
    "BitwiseNot": "invert",
    "Neg": "negative",
    "Sub": "subtract",
    "Mul": "multiply",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
}
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Relu": ("maximum(x, 0)", {}),
    "LeakyRelu": ("where(x < 0, alpha * x, x)", {"alpha": 0.01}),
    "ThresholdedRelu": ("where(x > alpha, x, 0)", {"alpha": 1.0}),
    "Elu": ("where(x < 0, alpha * expm1(x), x)", {"alpha": 1.0}),
    "Celu": ("maximum(x, 0) + minimum(alpha * expm1(x / alpha), 0)", {"alpha": 1.0}),
    "Selu": (
        "gamma * where(x > 0, x, alpha * expm1(x))",
        {"alpha": 1.67326319, "gamma": 1.05070102},
    ),
    "HardSigmoid": ("clip(alpha * x + beta, 0, 1)", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("x * clip(x / 6 + 0.5, 0, 1)", {}),
    "Softplus": ("logaddexp(x, 0)", {}),
    "Softsign": ("x / (1 + abs(x))", {}),
    "Mish": ("x * tanh(logaddexp(x, 0))", {}),
    "Swish": ("x * sigmoid(alpha * x)", {"alpha": 1.0}),
}
"""Each one's formula, and the defaults of its attributes."""


def _bare(*operands: Value) -> list[Value]:
    """With one number in brackets as the number, which is how patterns look for it."""
    is_number = [isinstance(x, View) and not x.picks and set(x.shape) == {ONE} for x in operands]
    rank = max((x.rank for x, flag in zip(operands, is_number, strict=True) if not flag), default=0)
    pairs = zip(operands, is_number, strict=True)
    return [x.children()[0] if flag and x.rank <= rank else x for x, flag in pairs]


def _operation(name: str, call: Call, *operands: Value) -> Value:
    result = apply(call.trace, name, *_bare(*operands))
    return result if result.dtype == BOOL else call.like(result, operands[0])


def _activation(
    name: str,
    call: Call,
    x: Value,
    alpha: float | None = None,
    beta: float | None = None,
    gamma: float | None = None,
) -> Value:
    formula, defaults = ACTIVATIONS[name]
    given = {"alpha": alpha, "beta": beta, "gamma": gamma}
    attributes = defaults | {key: each for key, each in given.items() if each is not None}
    return call.like(call(formula, x=x if name == "Relu" else call.wide(x), **attributes), x)


def _gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    formulas = {
        "none": "x * 0.5 * (1 + erf(x * 0.5 ** 0.5))",
        "tanh": "x * 0.5 * (1 + tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x ** 3)))",
    }
    return call.like(call(formulas[approximate], x=call.wide(x)), x)


def _shrink(call: Call, x: Value, bias: float = 0.0, lambd: float = 0.5) -> Value:
    formula = "where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))"
    return call.like(call(formula, x=x, bias=bias, lambd=lambd), x)


def _over_all(name: str, call: Call, *operands: Value) -> Value:
    return reduce(lambda a, b: call.trace.lighten(apply(call.trace, name, a, b)), operands)


def _mean(call: Call, *operands: Value) -> Value:
    total = _over_all("add", call, *map(call.wide, operands))
    return call.like(call("total / n", total=total, n=len(operands)), operands[0])


def _div(call: Call, a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return apply(call.trace, "divide", a, b)
    template = f"quotient<{a.dtype.name}>({{0}} - truncated_modulo({{0}}, {{1}}), {{1}})"
    return Apply(
        a.dtype, broadcast(call.trace, (a, b)), template, (a, call.like(b, a)), operation="trunc"
    )


def _mod(call: Call, a: Value, b: Value, fmod: int = 0) -> Value:
    return apply(call.trace, "fmod" if fmod else "remainder", a, b)


def _pow(call: Call, x: Value, y: Value) -> Value:
    known = call.known(y) if y.rank <= x.rank else None
    if is_float(x.dtype) and known is not None and known.size == 1 and known.dtype != object:
        return call("x ** y", x=x, y=float(known.item()))  # A square is then a product.
    if is_float(x.dtype) != is_float(y.dtype):
        return call.like(call("x ** y", x=cast(call.trace, x, FLOAT64), y=y), x)
    return call.like(call("x ** y", x=x, y=y if is_float(x.dtype) else call.like(y, x)), x)


def _bit_shift(call: Call, x: Value, y: Value, direction: str) -> Value:
    return apply(call.trace, {"LEFT": "left_shift", "RIGHT": "right_shift"}[direction], x, y)


def _clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return call("clip(x, low, high)", x=x, low=low, high=high)


def _is_inf(call: Call, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    signs = {"below": bool(detect_negative), "above": bool(detect_positive)}
    return call("isinf(x) & where(x < 0, below, above)", x=x, **signs)


def _cast(call: Call, x: Value, to: str, saturate: int = 1, round_mode: str = "up") -> Value:
    """Its other attributes concern only 8-bit floats."""
    return cast(call.trace, x, dtype_called(to))


def _cast_like(
    call: Call, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return call.like(x, like)


def _dropout(
    call: Call, x: Value, ratio: Value | None = None, training: Value | None = None, seed: int = 0
) -> tuple[Value, Value]:
    trains = training and any(call.numbers(training, "training mode"))
    if trains and (not ratio or any(call.numbers(ratio, "ratio"))):
        raise Unsupported("training_mode")
    return x, call("ones_like(x, bool)", x=x)


OPERATORS: Operators = {
    **{name: partial(_operation, operation) for name, operation in _OPERATIONS.items()},
    **{name: partial(_activation, name) for name in ACTIVATIONS},
    "Log": lambda call, x: call.like(call("log(x)", x=call.wide(x)), x),
    "Gelu": _gelu,
    "Shrink": _shrink,
    "PRelu": lambda call, x, slope: call("where(x < 0, slope * x, x)", x=x, slope=slope),
    "Max": partial(_over_all, "maximum"),
    "Min": partial(_over_all, "minimum"),
    "Sum": partial(_over_all, "add"),
    "Mean": _mean,
    "Div": _div,
    "Mod": _mod,
    "Pow": _pow,
    "BitShift": _bit_shift,
    "Clip": _clip,
    "IsInf": _is_inf,
    "Where": lambda call, *operands: where(call.trace, *_bare(*operands)),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Identity": lambda call, x: x,
    "Dropout": _dropout,
}
