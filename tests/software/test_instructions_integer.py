"""Integer arithmetic, carries and bit operations, against the PTX ISA's definitions."""

import operator
from functools import partial

from tests.software.instructions import Case, table
from tests.software.operands import TYPES, Integer, lanewise

S32, S24, U24 = TYPES["s32"], Integer("s24"), Integer("u24")
SHIFTS = [0, 1, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 2**32 - 1]
FIELDS = [0, 1, 5, 16, 31, 32, 33, 63, 64, 255]


def quotient(kind, a, b):
    if b == 0 or (a == kind.min and b == -1):
        return None
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def remainder(kind, a, b):
    whole = quotient(kind, a, b)
    return None if whole is None else a - b * whole


def arithmetic(t):
    kind = TYPES[t]
    two, three = f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}"
    yield Case(f"add.{t}", two, operator.add)
    yield Case(f"sub.{t}", two, operator.sub)
    yield Case(f"mul.lo.{t}", two, operator.mul)
    yield Case(f"mul.hi.{t}", two, lambda a, b: a * b >> kind.bits)
    yield Case(f"mad.lo.{t}", three, lambda a, b, c: a * b + c)
    yield Case(f"mad.hi.{t}", three, lambda a, b, c: (a * b >> kind.bits) + c)
    yield Case(f"sad.{t}", three, lambda a, b, c: abs(a - b) + c)
    yield Case(f"div.{t}", two, partial(quotient, kind))
    yield Case(f"rem.{t}", two, partial(remainder, kind))
    yield Case(f"min.{t}", two, min)
    yield Case(f"max.{t}", two, max)
    yield Case(f"shr.{t}", f"{t} <- {t} u32", operator.rshift, {"b": SHIFTS})
    if kind.signed:
        yield Case(f"abs.{t}", f"{t} <- {t}", abs)
        yield Case(f"neg.{t}", f"{t} <- {t}", operator.neg)
    if kind.bits < 64:
        wide = f"{t[0]}{2 * kind.bits}"
        yield Case(f"mul.wide.{t}", f"{wide} <- {t} {t}", operator.mul)
        yield Case(f"mad.wide.{t}", f"{wide} <- {t} {t} {wide}", lambda a, b, c: a * b + c)


def saturating():
    two, three = "s32 <- s32 s32", "s32 <- s32 s32 s32"
    yield Case("add.sat.s32", two, lambda a, b: S32.clamp(a + b))
    yield Case("sub.sat.s32", two, lambda a, b: S32.clamp(a - b))
    yield Case("mad.hi.sat.s32", three, lambda a, b, c: S32.clamp((a * b >> 32) + c))
    yield Case("min.relu.s32", two, lambda a, b: max(min(a, b), 0))
    yield Case("max.relu.s32", two, lambda a, b: max(a, b, 0))


def narrow(sign, low):
    t, pair, quad = f"{sign}32", f"{sign}16x2", f"{sign}8x4"
    values = dict.fromkeys("ab", (0, 1, 3, low.max, low.min, low.min + 1, 0x123456))
    two, three = f"{t} <- {t} {t}", f"{t} <- {t} {t} {t}"
    yield Case(f"mul24.lo.{t}", two, operator.mul, values)
    yield Case(f"mul24.hi.{t}", two, lambda a, b: a * b >> 16, values)
    yield Case(f"mad24.lo.{t}", three, lambda a, b, c: a * b + c, values)
    for name, function in (("add", operator.add), ("min", min), ("max", max)):
        yield Case(f"{name}.{pair}", f"{pair} <- {pair} {pair}", lanewise(function))
    yield Case(f"dp4a.{t}.{t}", f"{t} <- {quad} {quad} {t}", dot)
    yield Case(f"dp4a.{t}.s32", f"s32 <- {quad} s8x4 s32", dot)
    yield Case(f"dp2a.lo.{t}.{t}", f"{t} <- {pair} {quad} {t}", dot)
    yield Case(f"dp2a.hi.{t}.{t}", f"{t} <- {pair} {quad} {t}", lambda a, b, c: dot(a, b[2:], c))


def dot(a, b, c):
    return sum(map(operator.mul, a, b)) + c


def carries(bits):
    t = f"u{bits}"

    def double(code, function):
        def expect(*words):
            return [function(*words), function(*words) >> bits]

        return Case(code.replace("T", t), f"{t} {t} <- {t} {t} {t} {t}", expect)

    yield double("add.cc.T d, a, b; addc.T q, c, e;", lambda a, b, c, e: a + b + (c + e << bits))
    yield double("sub.cc.T d, a, b; subc.T q, c, e;", lambda a, b, c, e: a - b + (c - e << bits))
    yield double(
        "mad.lo.cc.T d, a, b, c; madc.hi.T q, a, b, e;", lambda a, b, c, e: a * b + c + (e << bits)
    )
    yield double(
        "add.cc.T d, a, -1; addc.cc.T d, b, c; addc.T q, e, 0;",
        lambda a, b, c, e: (a != 0) + b + c + (e << bits),
    )
    # The flag that a subtraction leaves is a carry, as NVRTC's own 128-bit division assumes.
    yield double(
        "sub.cc.T d, a, b; addc.T q, c, e;", lambda a, b, c, e: a - b + (c + e + 1 << bits)
    )
    yield double(
        "sub.cc.T d, 0, a; subc.cc.T d, b, c; subc.T q, e, 0;",
        lambda a, b, c, e: b - c - (a != 0) + (e << bits),
    )


def logic(t):
    two = f"{t} <- {t} {t}"
    yield Case(f"and.{t}", two, operator.and_)
    yield Case(f"or.{t}", two, operator.or_)
    yield Case(f"xor.{t}", two, operator.xor)
    yield Case(f"not.{t}", f"{t} <- {t}", operator.not_ if t == "pred" else operator.invert)
    if t != "pred":
        yield Case(f"cnot.{t}", f"{t} <- {t}", operator.not_)
        yield Case(f"shl.{t}", f"{t} <- {t} u32", lambda a, b: a << min(b, 64), {"b": SHIFTS})


def fields(bits):
    def extract(signed, a, start, length):
        taken = a >> start & (1 << length) - 1
        return taken - (taken >> length - 1 << length) if signed and length else taken

    def insert(a, b, start, length):
        mask = (1 << length) - 1 << start
        return a << start & mask | b & ~mask

    def highest(a):
        return (~a if a < 0 else a).bit_length() - 1

    b = f"b{bits}"
    yield Case(f"popc.{b}", f"u32 <- {b}", int.bit_count)
    yield Case(f"clz.{b}", f"u32 <- {b}", lambda a: bits - a.bit_length())
    yield Case(f"brev.{b}", f"{b} <- {b}", lambda a: int(f"{a:0{bits}b}"[::-1], 2))
    yield Case(f"bfi.{b}", f"{b} <- {b} {b} u32 u32", insert, {"c": FIELDS, "e": FIELDS})
    for t in (f"u{bits}", f"s{bits}"):
        ranges = {"b": FIELDS, "c": FIELDS}
        yield Case(f"bfe.{t}", f"{t} <- {t} u32 u32", partial(extract, t[0] == "s"), ranges)
        yield Case(f"bfind.{t}", f"u32 <- {t}", highest)
        yield Case(
            f"bfind.shiftamt.{t}",
            f"u32 <- {t}",
            lambda a: -1 if highest(a) < 0 else bits - 1 - highest(a),
        )


def shifts(mode, amount):
    def extend(signed, a, b):
        width = amount(b)
        return Integer(f"{'s' if signed else 'u'}{width}").decode(a) if width else 0

    three, counts = "b32 <- b32 b32 u32", {"c": SHIFTS}
    yield Case(f"shf.l.{mode}.b32", three, lambda a, b, c: (b << 32 | a) << amount(c) >> 32, counts)
    yield Case(f"shf.r.{mode}.b32", three, lambda a, b, c: (b << 32 | a) >> amount(c), counts)
    yield Case(
        f"bmsk.{mode}.b32",
        "b32 <- u32 u32",
        lambda a, b: (1 << amount(b)) - 1 << amount(a),
        {"a": SHIFTS, "b": SHIFTS},
    )
    for t in ("u32", "s32"):
        yield Case(
            f"szext.{mode}.{t}", f"{t} <- {t} u32", partial(extend, t == "s32"), {"b": SHIFTS}
        )


def permute(a, b, selectors):
    source = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selectors >> shift & 15 for shift in (0, 4, 8, 12)]
    picked = [255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in nibbles]
    return int.from_bytes(picked, "little")


PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def nth_set_bit(mask, base, offset):
    if offset == 0:
        return base if mask >> base & 1 else -1
    places = range(base, 32) if offset > 0 else range(base, -1, -1)
    found = [place for place in places if mask >> place & 1]
    return found[abs(offset) - 1] if abs(offset) <= len(found) else -1


def selections():
    three = "b32 <- b32 b32 b32"
    yield Case("prmt.b32", three, permute)
    for mode, rows in PERMUTE_MODES.items():
        yield Case(f"prmt.b32.{mode}", three, lambda a, b, c, rows=rows: permute(a, b, rows[c & 3]))
    yield Case("lop3.b32 d, a, b, c, 0x96;", three, lambda a, b, c: a ^ b ^ c)
    yield Case("lop3.b32 d, a, b, c, 0xCA;", three, lambda a, b, c: a & b | ~a & c)
    yield Case("lop3.b32 d, a, b, c, 0x01;", three, lambda a, b, c: ~(a | b | c))
    places = {"b": [0, 1, 7, 16, 31], "c": [0, 1, 2, 9, -1, -3]}
    yield Case("fns.b32", "u32 <- b32 u32 s32", nth_set_bit, places)
    yield Case("mov.b64 d, {a, b};", "b64 <- b32 b32", lambda a, b: b << 32 | a)
    yield Case("mov.b32 {d, q}, a;", "b16 b16 <- b32", lambda a: [a, a >> 16])
    yield Case("mov.b64 {_, d}, a;", "b32 <- b64", lambda a: a >> 32)
    yield Case("mov.b64 d, {a, b, c, e};", "b64 <- b16 b16 b16 b16", lambda *v: pack(v))


def pack(halves):
    return sum(half << 16 * place for place, half in enumerate(halves))


module, test_instruction = table(
    [
        *(case for t in ("s16", "u16", "s32", "u32", "s64", "u64") for case in arithmetic(t)),
        *saturating(),
        *narrow("s", S24),
        *narrow("u", U24),
        *(case for bits in (32, 64) for case in (*carries(bits), *fields(bits))),
        *(case for t in ("pred", "b16", "b32", "b64") for case in logic(t)),
        *shifts("clamp", lambda count: min(count, 32)),
        *shifts("wrap", lambda count: count % 32),
        *selections(),
    ]
)
