"""Floating-point arithmetic, in every format and rounding mode."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpu.software.ir import F32, F64, S32, Value, join
from gpu.software.ptx import formats
from gpu.software.ptx.formats import DOUBLE, ROUNDINGS, Format, decode, encode, flush
from gpu.software.ptx.step import FLOATS, Step, handles, type_named


class Floats:
    """An instruction's float type, and the modifiers that apply to each of its lanes."""

    def __init__(self, step: Step, name: str | None = None) -> None:
        self.step = step
        self.name = name or step.need(*FLOATS)
        self.format, self.lanes = formats.format_named(self.name)
        self.flushes = bool(step.take("ftz"))

    def unpack(self, packed: Value) -> list[Value]:
        stored = packed.split(self.format.storage) if self.lanes > 1 else [packed]
        numbers = [decode(each, self.format) for each in stored]
        return [flush(each, self.format) for each in numbers] if self.flushes else numbers

    def read(self, position: int) -> list[Value]:
        return self.unpack(self.step.read(position, type_named(self.name)))

    def apply(self, arity: int, compute: Callable[..., Value], mode: str = "rn") -> None:
        """`compute` may return a wider float, which is then rounded."""
        limit = self.step.take("sat", "relu")
        operands = [self.read(position) for position in range(1, arity + 1)]
        results = [
            finish(each, self.format, mode, limit, self.flushes) for each in map(compute, *operands)
        ]
        self.step.write(join(results) if self.lanes > 1 else results[0])


def finish(number: Value, format: Format, mode: str, limit: str | None, flushes: bool) -> Value:
    if limit:
        number = formats.saturate(number) if limit == "sat" else number.where(number <= 0, 0)
    stored = encode(number, format, mode)
    return encode(flush(decode(stored, format), format), format) if flushes else stored


def rounded(operation: str, format: Format, mode: str, *operands: Value) -> Value:
    """The result, or a wider one that rounds to it."""
    if format is DOUBLE and mode != "rn":
        return formats.directed_double(operation, mode, *operands)
    # A float has over twice the bits of a half, so only a fused operation could round twice badly.
    if mode != "rn" or (operation == "fma" and format.storage.bits == 16):
        operands = tuple(each.to(F64) for each in operands)
        if operation == "fadd":
            return formats.odd_sum(operands[0], operands[1], mode)
        if operation == "fma":
            return formats.odd_sum(operands[0] * operands[1], operands[2], mode)
    first, *others = operands
    if operation in ("fma", "sqrt"):
        return first.intrinsic(operation, *others)
    return {"fadd": first.__add__, "fmul": first.__mul__, "fdiv": first.__truediv__}[operation](
        *others
    )


_ARITHMETIC = {
    "add": ("fadd", 2),
    "sub": ("fadd", 2),
    "mul": ("fmul", 2),
    "div": ("fdiv", 2),
    "rcp": ("fdiv", 1),
    "sqrt": ("sqrt", 1),
    "fma": ("fma", 3),
    "mad": ("fma", 3),
}


@handles(*_ARITHMETIC, floats=True)
def arithmetic(step: Step) -> None:
    """An approximation is given as the exact result, which is within its stated error."""
    floats = Floats(step)
    operation, arity = _ARITHMETIC[step.opcode]
    approximation = step.take("approx", "full") if operation in ("fdiv", "sqrt") else None
    mode = step.take(*ROUNDINGS) or "rn"

    def compute(*operands: Value) -> Value:
        if step.opcode == "sub":
            operands = operands[0], -operands[1]
        elif step.opcode == "rcp":
            operands = operands[0].like(1), operands[0]
        elif step.opcode == "div" and approximation == "approx":  # its reciprocal is flushed
            a, b = operands
            operands = a, b.where(abs(b) > 2.0**126, b * math.inf)
        return rounded(operation, floats.format, mode, *operands)

    floats.apply(arity, compute, mode)


def _exp2(x: Value) -> Value:
    """Within one ulp, and without a call, so that loops over `expf` vectorize."""
    x = formats.clamp(x, -160, 130)
    shifter = 1.5 * 2**23
    whole = x + shifter
    fraction = x - (whole - shifter)
    result = x.like(0)
    for power in reversed(range(8)):
        term = math.log(2) ** power / math.factorial(power)
        result = result.intrinsic("fma", fraction, term)
    exponent = whole.view(S32) - x.like(shifter).view(S32)
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        result *= ((half + 127) << 23).view(F32)
    return result


def _from_c_library(name: str) -> Callable[[Value], Value]:
    return lambda x: x.builder.call(F32, name, x)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "rsqrt": lambda x: x.like(1) / x.intrinsic("sqrt"),
    "ex2": _exp2,
    "lg2": _from_c_library("log2f"),
    "sin": _from_c_library("sinf"),
    "cos": _from_c_library("cosf"),
    "tanh": _from_c_library("tanhf"),
}


@handles(*_FUNCTIONS)
def approximate(step: Step) -> None:
    step.need("approx")
    floats = Floats(step)
    if floats.format is DOUBLE and step.opcode != "rsqrt":
        raise step.malformed("there is no such instruction for doubles")
    floats.apply(1, _FUNCTIONS[step.opcode])


@handles("abs", "neg", floats=True)
def change_sign(step: Step) -> None:
    Floats(step).apply(1, abs if step.opcode == "abs" else Value.__neg__)


@handles("copysign")
def copy_sign(step: Step) -> None:
    Floats(step).apply(2, lambda sign, magnitude: magnitude.intrinsic("copysign", sign))


@handles("min", "max", floats=True)
def extreme(step: Step) -> None:
    intrinsic = step.opcode + ("imum" if step.take("NaN") else "imumnum")

    def by_magnitude(a: Value, b: Value) -> Value:
        sign = (a.bits ^ b.bits).view(a.type)
        return abs(a).intrinsic(intrinsic, abs(b)).intrinsic("copysign", sign)

    if step.take("xorsign"):
        step.need("abs")
        Floats(step).apply(2, by_magnitude)
    else:
        Floats(step).apply(2, lambda a, b: a.intrinsic(intrinsic, b))


@handles("testp")
def classify(step: Step) -> None:
    format = formats.FORMATS[step.need("f32", "f64")]
    size = abs(step.read(1, format.storage))
    subnormal = (size > 0) & (size < format.smallest_normal)
    classes = {
        "finite": size < math.inf,
        "infinite": size.eq(math.inf),
        "number": ~size.is_nan(),
        "notanumber": size.is_nan(),
        "normal": (size < math.inf) & ~subnormal,  # the ISA counts zero as normal
        "subnormal": subnormal,
    }
    step.write(classes[step.need(*classes)])
