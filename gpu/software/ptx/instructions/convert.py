"""Conversions between number types."""

from __future__ import annotations

from gpu.software.ir import F32, F64, S32, U32, Type, Value, join
from gpu.software.ptx import formats
from gpu.software.ptx.formats import DOUBLE, ROUNDINGS, SINGLE, Format, decode, format_named
from gpu.software.ptx.instructions.floats import finish
from gpu.software.ptx.instructions.integers import saturating
from gpu.software.ptx.step import FLOATS, INTEGERS, Step, handles, type_named

_WHOLE = (*INTEGERS, "s8", "u8")
_REAL = (*FLOATS, "tf32", "e4m3x2", "e5m2x2")
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@handles("cvt")
def convert(step: Step) -> None:
    if step.take("pack"):
        _pack(step)
        return
    target, source = step.need(*_WHOLE, *_REAL), step.need(*_WHOLE, *_REAL)
    flushes = bool(step.take("ftz"))
    if target in _REAL:
        result = _to_floats(step, target, source, flushes)
    elif source in _REAL:
        result = _to_integer(step, type_named(target), _read_floats(step, source, 1, flushes)[0])
    else:
        value = step.read(1, type_named(source), loose=True)
        result = (saturating if step.take("sat") else Value.to)(value, type_named(target))
    step.write(result, loose=True)


def _read_floats(step: Step, source: str, count: int, flushes: bool) -> list[Value]:
    """From one packed operand, or from one operand each with the highest lane first."""
    format, lanes = format_named(source)
    stored = [step.read(1, type_named(source), loose=True)]
    if lanes > count:
        raise step.malformed("a pair converts only to a pair")
    if lanes > 1:
        stored = stored[0].split(format.storage)
    elif count > 1:
        stored.insert(0, step.read(2, type_named(source)))
    numbers = [decode(each, format) for each in stored]
    if flushes and format is SINGLE:
        numbers = [formats.flush(each, SINGLE) for each in numbers]
    if rounding := step.take(*_TO_WHOLE):
        numbers = [each.intrinsic(_TO_WHOLE[rounding]) for each in numbers]
    return numbers


def _to_integer(step: Step, type: Type, number: Value) -> Value:
    step.take("sat")  # it always does
    wide = 64 in (type.bits, number.type.bits)
    return number.to(type).where(number.is_nan(), 1 << type.bits - 1) if wide else number.to(type)


def _to_floats(step: Step, target: str, source: str, flushes: bool) -> Value:
    format, lanes = format_named(target)
    mode = step.take(*ROUNDINGS, *["rna"] * (target == "tf32")) or "rn"
    if source in _REAL:
        numbers = _read_floats(step, source, lanes, flushes)
    else:
        numbers = [_from_integer(step.read(1, type_named(source), loose=True), format, mode)]
    if step.take("satfinite") or format.storage.bits == 8:
        numbers = [formats.clamp(each, -format.largest, format.largest) for each in numbers]
    limit = step.take("sat", "relu")
    results = [finish(each, format, mode, limit, flushes and format is SINGLE) for each in numbers]
    return join(results) if lanes > 1 else results[0]


def _from_integer(integer: Value, format: Format, mode: str) -> Value:
    """A float that rounds as the integer does."""
    if mode == "rn" and format.storage.kind == "f":
        return integer.to(format.storage)
    if integer.type.bits < 64:
        return integer.to(F32 if integer.type.bits < 32 else F64)
    if format is DOUBLE:
        return formats.directed_double("fadd", mode, *formats.halves(integer))
    return formats.odd_sum(*formats.halves(integer), mode)


def _pack(step: Step) -> None:
    step.need("sat")
    name = step.need(*(kind + bits for kind in "us" for bits in ("2", "4", "8", "16")))
    type = Type(name[0], int(name[1:]))
    high, low = step.sources(step.type("s32"), S32)
    packed = join([saturating(low, type), saturating(high, type)]).to(U32)
    if type.bits < 16:
        packed |= step.read(3, step.type("b32")) << 2 * type.bits
    step.write(packed)
