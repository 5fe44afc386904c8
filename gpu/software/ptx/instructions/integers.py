"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

from gpu.software.ir import BOOL, S16, S32, S64, U16, U32, Type, Value, join
from gpu.software.ptx.step import INTEGERS, SIGNED, Step, handles, type_named

_PAIRS = {"s16x2": S16, "u16x2": U16}
_WORDS = ("s32", "u32")


def saturating(value: Value, type: Type) -> Value:
    """Converts between integer types, clamping where `to` would wrap."""
    if value.type.lowest < type.lowest:
        value = value.max(type.lowest)
    if value.type.highest > type.highest:
        value = value.min(type.highest)
    return value.to(type)


def _lanewise(step: Step, combine: Callable[[Value, Value], Value]) -> None:
    name = step.need(*INTEGERS, *_PAIRS)
    a, b = step.sources(type_named(name), type_named(name))
    if name in _PAIRS:
        step.write(join(list(map(combine, a.split(_PAIRS[name]), b.split(_PAIRS[name])))))
    else:
        step.write(combine(a, b))


def _accumulate(step: Step, a: Value, b: Value, *, subtract: bool = False) -> Value:
    """`a + b` or `a - b`, with whatever the instruction says of saturation and the carry flag."""
    emitter = step.emitter
    if a.type == S32 and step.take("sat"):
        return a.intrinsic("ssub.sat" if subtract else "sadd.sat", b)
    carries_in, carries_out = step.opcode.endswith("c"), step.take("cc")
    if not (carries_in or carries_out):
        return a - b if subtract else a + b
    # A subtraction adds the complement, so it sets the flag when it does *not* borrow. The ISA's
    # text has it the other way, but NVRTC's 128-bit division reads that flag with `addc`.
    wide = a.type.unsigned.wide
    carry = emitter.get(emitter.carry).to(wide) if carries_in else int(subtract)
    total = a.bits.to(wide) + (~b if subtract else b).bits.to(wide) + carry
    if carries_out:
        emitter.set(emitter.carry, (total >> a.type.bits).to(BOOL))
    return total.to(a.type)


@handles("add", "addc", "sub", "subc")
def add(step: Step) -> None:
    _lanewise(step, lambda a, b: _accumulate(step, a, b, subtract=step.opcode.startswith("sub")))


@handles("mul", "mad", "madc")
def multiply(step: Step) -> None:
    part, type = step.need("lo", "hi", "wide"), step.type(*INTEGERS)
    a, b = step.sources(type, type)
    product = a * b if part == "lo" else a.to(type.wide) * b.to(type.wide)
    if part == "hi":
        product = (product >> type.bits).to(type)
    if step.opcode != "mul":
        product = _accumulate(step, product, step.read(3, product.type))
    step.write(product)


@handles("mul24", "mad24")
def multiply_24_bits(step: Step) -> None:
    part, type = step.need("lo", "hi"), step.type(*_WORDS)
    a, b = (((factor << 8) >> 8).to(type.wide) for factor in step.sources(type, type))
    product = ((a * b) >> (16 if part == "hi" else 0)).to(type)
    step.write(
        product if step.opcode == "mul24" else _accumulate(step, product, step.read(3, type))
    )


@handles("div", "rem")
def divide(step: Step) -> None:
    """The ISA leaves division by zero open: here it gives all ones, and never traps."""
    type = step.type(*INTEGERS)
    a, b = step.sources(type, type)
    by_zero = b.eq(0)
    traps = by_zero | (a.eq(type.lowest) & b.eq(-1)) if type.kind == "s" else by_zero
    b = b.where(traps, 1)
    step.write((a / b if step.opcode == "div" else a % b).where(by_zero, -1))


@handles("abs", "neg")
def negate(step: Step) -> None:
    a = step.read(1, step.type(*SIGNED))
    step.write(abs(a) if step.opcode == "abs" else -a)


@handles("min", "max")
def extreme(step: Step) -> None:
    pick = Value.min if step.opcode == "min" else Value.max
    relu = step.take("relu")
    _lanewise(step, lambda a, b: pick(a, b).max(0) if relu else pick(a, b))


@handles("sad")
def sum_of_difference(step: Step) -> None:
    type = step.type(*INTEGERS)
    a, b, c = step.sources(type, type, type)
    step.write(c + (a.max(b) - a.min(b)))


@handles("dp4a", "dp2a")
def dot_product(step: Step) -> None:
    a, b, total = step.sources(step.type(*_WORDS), step.type(*_WORDS), U32)
    right = b.split(Type(b.type.kind, 8))
    if step.opcode == "dp2a":
        right = right[:2] if step.need("lo", "hi") == "lo" else right[2:]
    for x, y in zip(a.split(Type(a.type.kind, 32 // len(right))), right, strict=True):
        total += x.to(U32) * y.to(U32)
    step.write(total)


_SIMD: dict[str, Callable[[Value, Value], Value]] = {
    "vadd": Value.__add__,
    "vsub": Value.__sub__,
    "vavrg": lambda a, b: (a + b + (a + b >= 0).to(a.type)) >> 1,
    "vabsdiff": lambda a, b: abs(a - b),
    "vmin": Value.min,
    "vmax": Value.max,
}
COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
}


@handles(*(name + lanes for name in (*_SIMD, "vset") for lanes in "24"))
def simd(step: Step) -> None:
    name, width = step.opcode[:-1], 32 // int(step.opcode[-1])
    result = U32 if name == "vset" else step.type(*_WORDS)
    combine = COMPARISONS[step.need(*COMPARISONS)] if name == "vset" else _SIMD[name]
    *operands, total = step.sources(step.type(*_WORDS), step.type(*_WORDS), U32)
    a, b = ([x.to(S64) for x in each.split(Type(each.type.kind, width))] for each in operands)
    lanes = list(map(combine, a, b))
    if step.take("add"):
        step.write(sum((lane.to(U32) for lane in lanes), total))
    else:
        narrow = saturating if step.take("sat") else Value.to
        step.write(join([narrow(lane, Type(result.kind, width)) for lane in lanes]))
