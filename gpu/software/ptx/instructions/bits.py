"""Logic, shifts and bit fields. No shift here reaches its type's width, which LLVM leaves open."""

from __future__ import annotations

import operator

from gpu.software.ir import BOOL, S8, S32, U8, U32, U64, Type, Value, join
from gpu.software.ptx.step import BITS, INTEGERS, Step, handles

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_LONG = ("u32", "u64", "s32", "s64")
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def shifted(value: Value, amount: Value, *, left: bool) -> Value:
    """By any amount: bits that are shifted out stay out."""
    safe = amount.min(value.type.bits - 1).to(value.type)
    result = value << safe if left else value >> safe
    keeps_sign = value.type.kind == "s" and not left
    return result if keeps_sign else result.where(amount >= value.type.bits, 0)


def _low_bits(count: Value, type: Type) -> Value:
    return ~shifted(count.builder.constant(type, -1), count, left=True)


@handles(*LOGIC)
def logic(step: Step) -> None:
    type = step.type("pred", *BITS)
    step.write(LOGIC[step.opcode](*step.sources(type, type)))


@handles("not", "cnot")
def complement(step: Step) -> None:
    a = step.read(1, step.type("pred", *BITS))
    step.write(~a if step.opcode == "not" else a.eq(0).to(a.type))


@handles("lop3")
def truth_table(step: Step) -> None:
    type = step.type("b32")
    inputs, table = step.sources(type, type, type), step.operand(4)
    if not isinstance(table, int):
        raise step.malformed("the truth table must be a constant")
    result = inputs[0].like(0)
    for row in range(8):
        if table >> row & 1:
            a, b, c = (each if row & 4 >> place else ~each for place, each in enumerate(inputs))
            result |= a & b & c
    if combine := step.take("and", "or"):
        step.write_pair(result, LOGIC[combine](result.ne(0), step.read(5, BOOL)))
    else:
        step.write(result)


@handles("shl", "shr")
def shift(step: Step) -> None:
    step.write(shifted(*step.sources(step.type(*BITS, *INTEGERS), U32), left=step.opcode == "shl"))


def _up_to_32(step: Step, *amounts: Value) -> list[Value]:
    clamps = step.need("clamp", "wrap") == "clamp"
    return [amount.min(32) if clamps else amount & 31 for amount in amounts]


@handles("shf")
def funnel_shift(step: Step) -> None:
    low, high, amount = step.sources(step.type("b32"), U32, U32)
    both, by = join([low, high]), _up_to_32(step, amount)[0].to(U64)
    step.write(((both << by) >> 32 if step.need("l", "r") == "l" else both >> by).to(U32))


@handles("popc", "clz")
def count(step: Step) -> None:
    a = step.read(1, step.type("b32", "b64"))
    step.write((a.intrinsic("ctpop") if step.opcode == "popc" else a.leading_zeros()).to(U32))


@handles("brev")
def reverse(step: Step) -> None:
    step.write(step.read(1, step.type("b32", "b64")).intrinsic("bitreverse"))


@handles("bfind")
def find_highest(step: Step) -> None:
    a = step.read(1, step.type(*_LONG))
    a = a.where(a < 0, ~a)
    zeros = a.leading_zeros().to(U32)
    step.write((zeros if step.take("shiftamt") else a.type.bits - 1 - zeros).where(a.eq(0), -1))


@handles("fns")
def find_nth(step: Step) -> None:
    mask, base, offset = step.sources(step.type("b32"), U32, S32)
    downward = offset < 0
    start = base.where(downward, 31 - base)
    rest = shifted(mask.where(downward, mask.intrinsic("bitreverse")), start, left=False)
    rest = rest.where(offset.eq(0), rest & 1)
    wanted, passed = abs(offset).bits.max(1), base.like(0)
    for width in (16, 8, 4, 2, 1):  # the longest run from the bottom that has too few ones
        ones = (rest & _low_bits(passed + width, U32)).intrinsic("ctpop")
        passed = passed.where(ones < wanted, passed + width)
    found = (start + passed).where(downward, base - passed)
    step.write(found.where(rest.intrinsic("ctpop") < wanted, -1))


@handles("bfe")
def extract(step: Step) -> None:
    a, start, length = step.sources(step.type(*_LONG), U32, U32)
    field = shifted(a, start & 0xFF, left=False)
    step.write(_extend(field, (length & 0xFF).min(a.type.bits)))


def _extend(value: Value, length: Value) -> Value:
    spare = value.type.bits - length
    return shifted(shifted(value, spare, left=True), spare, left=False)


@handles("szext")
def extend(step: Step) -> None:
    a, length = step.sources(step.type("u32", "s32"), U32)
    step.write(_extend(a, *_up_to_32(step, length)))


@handles("bfi")
def insert(step: Step) -> None:
    type = step.type("b32", "b64")
    field, base, start, length = step.sources(type, type, U32, U32)
    mask = shifted(_low_bits(length & 0xFF, type), start & 0xFF, left=True)
    step.write(base & ~mask | shifted(field, start & 0xFF, left=True) & mask)


@handles("bmsk")
def make_mask(step: Step) -> None:
    start, length = _up_to_32(step, *step.sources(step.type("b32"), U32))
    step.write(shifted(_low_bits(length, U32), start, left=True))


@handles("prmt")
def permute(step: Step) -> None:
    a, b, selector = step.sources(step.type("b32"), U32, U32)
    if mode := step.take(*_PERMUTATIONS):
        rows = sum(row << 16 * index for index, row in enumerate(_PERMUTATIONS[mode]))
        selector = (step.emitter.constant(U64, rows) >> (selector & 3).to(U64) * 16).to(U32)
    both = join([a, b])
    picked = []
    for place in range(4):
        nibble = selector >> 4 * place
        byte = (both >> (nibble & 7).to(U64) * 8).to(U8)
        picked.append(byte.where((nibble & 8).ne(0), byte.view(S8) >> 7))
    step.write(join(picked))
