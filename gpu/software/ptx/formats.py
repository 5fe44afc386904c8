"""Floating-point formats and rounding modes.

The CPU rounds to nearest. For the other modes a result is first computed as a double that is
*rounded to odd*: its last bit records whether anything was lost, so rounding it again to a narrower
format gives what rounding the exact result would.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gpu.software.ir import F16, F32, F64, U8, U16, U32, Type, Value

ROUNDINGS = ("rn", "rz", "rm", "rp")


class Format(NamedTuple):
    name: str
    storage: Type
    fraction: int
    """Bits after the point."""
    smallest_normal: float
    largest: float


def _format(name: str, storage: Type, fraction: int, bias: int) -> Format:
    return Format(name, storage, fraction, 2.0 ** (1 - bias), (2 - 2.0**-fraction) * 2.0**bias)


FORMATS = {
    each.name: each
    for each in (
        _format("f64", F64, 52, 1023),
        _format("f32", F32, 23, 127),
        _format("tf32", U32, 10, 127),
        _format("bf16", U16, 7, 127),
        _format("f16", U16, 10, 15),
        _format("e5m2", U8, 2, 15),
        _format("e4m3", U8, 3, 7)._replace(largest=448.0),
    )
}
SINGLE, DOUBLE = FORMATS["f32"], FORMATS["f64"]


def format_named(name: str) -> tuple[Format, int]:
    """The format, and how many of it the type packs."""
    return FORMATS[name.removesuffix("x2")], 1 + name.endswith("x2")


def decode(stored: Value, format: Format) -> Value:
    """Exactly, as a float or a double."""
    match format.name:
        case "tf32":
            return (stored & ~0x1FFF).view(F32)
        case "bf16":
            return (stored.to(U32) << 16).view(F32)
        case "f16":
            return stored.view(F16).to(F32)
        case "e5m2":
            return (stored.to(U16) << 8).view(F16).to(F32)
        case "e4m3":
            half = (stored.to(U16) & 0x80) << 8 | (stored.to(U16) & 0x7F) << 7
            return (half.view(F16).to(F32) * 256).where((stored & 0x7F).eq(0x7F), math.nan)
    return stored


def encode(number: Value, format: Format, mode: str = "rn") -> Value:
    """Rounds a float or a double. The 8-bit formats take only numbers that they can hold."""
    if format.storage.kind == "f" and number.type.bits <= format.storage.bits:
        return number.to(format.storage)
    nearest = _nearest(number, format, away=mode == "rna")
    if mode in ("rn", "rna"):
        return nearest
    rounded = decode(nearest, format).to(number.type)
    inward, outward = abs(rounded) > abs(number), abs(rounded) < abs(number)
    bits, unit = nearest.bits, 1 << 13 if format.name == "tf32" else 1
    if mode in ("rz", "odd"):
        bits = bits.where(inward, bits - unit)
        return (bits.where(inward | outward, bits | 1) if mode == "odd" else bits).view(
            nearest.type
        )
    grows = number < 0 if mode == "rm" else number > 0
    bits = bits.where(inward & ~grows, bits - unit).where(outward & grows, bits + unit)
    return bits.view(nearest.type)


def _nearest(number: Value, format: Format, *, away: bool) -> Value:
    if format is SINGLE:
        return number.to(F32)
    single = encode(number, SINGLE, "odd")
    if format.name == "f16":
        stored = single.to(F16).bits
    elif format.storage == U8:
        stored = _nearest_byte(single, format)
    else:
        dropped = 23 - format.fraction
        tie = 1 if away else (single.bits >> dropped) & 1
        kept = (single.bits + ((1 << dropped - 1) - 1) + tie) >> dropped
        stored = kept.to(U16) if format.name == "bf16" else kept << dropped
    return stored.where(single.is_nan(), format.storage.highest >> 1)


def _nearest_byte(single: Value, format: Format) -> Value:
    power = (abs(single).bits & 0x7F800000).view(F32).intrinsic("maxnum", format.smallest_normal)
    spacing = power * 2.0**-format.fraction
    rounded = (single / spacing).intrinsic("roundeven") * spacing
    if format.name == "e5m2":
        return (rounded.to(F16).bits >> 8).to(U8)
    half = (rounded / 256).to(F16).bits
    return ((half >> 8) & 0x80 | (half >> 7) & 0x7F).to(U8)


def odd_sum(a: Value, b: Value, mode: str) -> Value:
    """The sum of two doubles, rounded to odd."""
    if mode == "rm":  # only here is the sum of opposites -0
        return -odd_sum(-a, -b, "rp")
    total = a + b
    share = total - a
    error = (a - (total - share)) + (b - share)
    inexact = abs(error) > 0
    bits = total.bits.where(inexact & ((error < 0) ^ (total < 0)), total.bits - 1)
    return bits.where(inexact, bits | 1).view(F64)


def halves(integer: Value) -> tuple[Value, Value]:
    """Two doubles whose sum is exactly the 64-bit integer."""
    return (integer >> 32).to(F64) * 2.0**32, (integer.bits & 0xFFFFFFFF).to(F64)


def directed_double(operation: str, mode: str, *operands: Value) -> Value:
    """An operation on doubles with the CPU's own rounding mode changed for it. Exact, but slow."""
    builder, name = operands[0].builder, f"{operation}.{mode}"
    formals = ", ".join(f"double %x{index}" for index in range(len(operands)))
    intrinsic = f"@llvm.experimental.constrained.{operation}.f64"
    types = "double, " * len(operands)
    builder.declarations["rounding"] = "declare void @llvm.set.rounding(i32)"
    builder.declarations[intrinsic] = f"declare double {intrinsic}({types}metadata, metadata)"
    builder.declarations[name] = f"""
define internal double @{name}({formals}) noinline nounwind strictfp {{
  call void @llvm.set.rounding(i32 {("rz", "rn", "rp", "rm").index(mode)}) strictfp
  %result = call double {intrinsic}(
      {formals}, metadata !"round.dynamic", metadata !"fpexcept.strict") strictfp
  call void @llvm.set.rounding(i32 1) strictfp
  ret double %result
}}"""
    return builder.call(F64, name, *operands)


def flush(number: Value, format: Format) -> Value:
    """Subnormals of the format become zeros of the same sign."""
    zero = number.like(0).intrinsic("copysign", number)
    return number.where(abs(number) < format.smallest_normal, zero)


def clamp(number: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    return number.where(number < low, low).where(number > high, high)


def saturate(number: Value) -> Value:
    """Into [0, 1], with NaN as 0."""
    return number.where(~(number > 0), 0).where(number > 1, 1)
