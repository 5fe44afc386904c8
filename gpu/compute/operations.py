"""Every elementwise function: the NumPy ufunc whose types it has, and its C++.

In a template, `{T}` is the type that the operands are held in, `{U}` is an unsigned type to wrap
around in, and `{f}` is the suffix of a math function. `device/scalars.cuh` has the helpers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpu.compute.syntax import LoweringError
from gpu.compute.values import BOOL, FLOAT32, FLOAT64, INT64, UINT64
from gpu.pipeline.types import INTEGER_RANGES, DType, is_float


class Operation(NamedTuple):
    ufunc: np.ufunc
    real: str | None
    integer: str | None = None
    boolean: str | None = None
    rounds: bool = True
    """False if a result of 16-bit floats is already one."""


def _everywhere(ufunc: np.ufunc, template: str) -> Operation:
    return Operation(ufunc, template, template, template, rounds=False)


def _to_whole(function: str) -> Operation:
    return Operation(np.absolute, f"{function}{{f}}({{0}})", "{0}", "{0}", rounds=False)


def _wrapping(sign: str) -> str:
    return f"{{T}}({{U}}({{0}}) {sign} {{U}}({{1}}))"


COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_MATH = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh"
_INVERSES = "sin cos tan sinh cosh tanh"
_BITWISE = {"and": "&", "or": "|", "xor": "^"}

OPERATIONS: dict[str, Operation] = {
    "add": Operation(np.add, "{0} + {1}", _wrapping("+"), "{0} || {1}"),
    "subtract": Operation(np.subtract, "{0} - {1}", _wrapping("-")),
    "multiply": Operation(np.multiply, "{0} * {1}", _wrapping("*"), "{0} && {1}"),
    "divide": Operation(np.divide, "{0} / {1}"),
    "floor_divide": Operation(np.floor_divide, "real_quotient({0}, {1})", "quotient({0}, {1})"),
    "remainder": Operation(np.remainder, "real_modulo({0}, {1})", "modulo({0}, {1})"),
    "fmod": Operation(np.fmod, "fmod{f}({0}, {1})", "truncated_modulo({0}, {1})"),
    "power": Operation(np.power, "pow{f}({0}, {1})", "power({0}, {1})"),
    "negative": Operation(np.negative, "-{0}", "{T}(-{U}({0}))", rounds=False),
    "positive": Operation(np.positive, "{0}", "{0}", rounds=False),
    "abs": Operation(np.absolute, "fabs{f}({0})", "magnitude({0})", "{0}", rounds=False),
    "sign": _everywhere(np.sign, "sign({0})"),
    "square": Operation(np.square, "{0} * {0}", "{T}({U}({0}) * {U}({0}))"),
    "reciprocal": Operation(np.reciprocal, "1 / {0}"),
    "minimum": _everywhere(np.minimum, "minimum({0}, {1})"),
    "maximum": _everywhere(np.maximum, "maximum({0}, {1})"),
    "fmin": Operation(np.fmin, "fmin{f}({0}, {1})", "minimum({0}, {1})", "{0} && {1}"),
    "fmax": Operation(np.fmax, "fmax{f}({0}, {1})", "maximum({0}, {1})", "{0} || {1}"),
    **{name: Operation(np.exp, f"{name}{{f}}({{0}})") for name in _MATH.split()},
    **{f"arc{name}": Operation(np.exp, f"a{name}{{f}}({{0}})") for name in _INVERSES.split()},
    **{name: Operation(np.exp, f"{name}{{f}}({{0}})") for name in ("rsqrt", "erf", "erfc", "rint")},
    "sigmoid": Operation(np.exp, "1 / (1 + exp{f}(-{0}))"),
    "arctan2": Operation(np.arctan2, "atan2{f}({0}, {1})"),
    "hypot": Operation(np.hypot, "hypot{f}({0}, {1})"),
    "copysign": Operation(np.copysign, "copysign{f}({0}, {1})", rounds=False),
    "logaddexp": Operation(np.logaddexp, "log_add_exp({0}, {1})"),
    **{name: _to_whole(name) for name in ("floor", "ceil", "trunc")},
    "round": _to_whole("rint"),
    "isnan": Operation(np.isnan, "{0} != {0}", "false", "false"),
    "isinf": Operation(np.isinf, "fabs{f}({0}) == infinity<{T}>()", "false", "false"),
    "isfinite": Operation(np.isfinite, "fabs{f}({0}) < infinity<{T}>()", "true", "true"),
    "signbit": Operation(np.signbit, "copysign{f}({T}(1), {0}) < 0"),
    **{
        name: _everywhere(getattr(np, name), f"{{0}} {sign} {{1}}")
        for name, sign in COMPARISONS.items()
    },
    **{
        f"bitwise_{name}": _everywhere(getattr(np, f"bitwise_{name}"), f"{{0}} {sign} {{1}}")
        for name, sign in _BITWISE.items()
    },
    "invert": Operation(np.invert, None, "{T}(~{0})", "!{0}"),
    "left_shift": Operation(np.left_shift, None, "shift_left({0}, {1})"),
    "right_shift": Operation(np.right_shift, None, "shift_right({0}, {1})"),
}


def is_half(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def stored_as(dtype: DType) -> str:
    """The C++ type of an element in memory."""
    return {FLOAT32: "float", FLOAT64: "double"}.get(dtype, dtype.name)


def held_as(dtype: DType) -> str:
    """The C++ type of a variable: 16-bit floats are held in floats, already rounded."""
    return "float" if is_half(dtype) else stored_as(dtype)


def template_for(operation: Operation, operand: DType, result: DType) -> str | None:
    """The C++ for operands of one type, with only `{0}` and `{1}` left to fill."""
    if is_float(operand):
        template = operation.real
    else:
        template = operation.boolean if operand == BOOL else operation.integer
    if template is None:
        return None
    unsigned = "uint64" if operand.itemsize == 8 else "uint32"
    suffix = "" if operand == FLOAT64 else "f"
    template = template.format("{0}", "{1}", T=held_as(operand), U=unsigned, f=suffix)
    return rounded(template, result) if operation.rounds else template


def rounded(template: str, dtype: DType) -> str:
    return f"float({dtype.name}::nearest({template}))" if is_half(dtype) else template


def unrounded(template: str, dtype: DType) -> str | None:
    """Undoes `rounded`, if that made the template."""
    start, end = rounded("{}", dtype).split("{}")
    return template[len(start) : -len(end)] if end and template.startswith(start) else None


def cast_template(source: DType, target: DType) -> str:
    if target == BOOL:
        return "{0} != 0"
    if is_half(target):
        return rounded("{0}" if is_float(source) else "float({0})", target)
    if is_float(source) and not is_float(target):
        return f"saturate<{target.name}>({{0}})"
    return "{0}" if held_as(source) == held_as(target) else f"{held_as(target)}({{0}})"


def spell_literal(number: bool | int | float, dtype: DType) -> str:
    """C++ for a number that `dtype` can hold exactly."""
    if dtype == BOOL:
        return "true" if number else "false"
    if not is_float(dtype):
        low, high = INTEGER_RANGES[dtype]
        if not low <= number <= high:
            raise LoweringError(f"{number} is past the range of {dtype.name}")
        if number == INTEGER_RANGES[INT64][0]:
            return "int64(1ULL << 63)"
        digits = f"{number}{'ULL' if dtype == UINT64 else ''}"
        return digits if dtype.name == "int32" and number >= 0 else f"{dtype.name}({digits})"
    if math.isnan(number):
        return f"not_a_number<{held_as(dtype)}>()"
    if math.isinf(number):
        text = f"{'-' * (number < 0)}infinity<{held_as(dtype)}>()"
    else:
        text = repr(float(number)) if dtype == FLOAT64 else f"{np.float32(number)!s}f"
    return f"({text})" if text.startswith("-") else text
