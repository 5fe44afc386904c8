"""Conversions and comparisons between all the types."""

import math
import operator
from functools import partial

from tests.software.instructions import Case, table
from tests.software.operands import MODES, TYPES, lanewise, saturated

F32, F64 = TYPES["f32"], TYPES["f64"]
INTEGERS = ("s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64")
TO_WHOLE = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
LIMITS = [127.5, 128.5, 32767.5, 65519, 65520, 2**31 - 128, 2**31, 2**32, 2**63, 2**64, 1e-40, 6e-8]
TIES = [1 + odd * 2.0**-bits for bits in (8, 11, 24) for odd in (1, 3)] + [1 + 2**-11 + 2**-40]


def float_values(t):
    more = [TYPES[t].round(sign * value) for value in LIMITS + TIES for sign in (1, -1)]
    return {"a": TYPES[t].edges + more}


def between_integers():
    for to in INTEGERS:
        for source in ("s8", "u16", "s32", "u32", "s64"):
            yield Case(f"cvt.{to}.{source}", f"{to} <- {source}", int)
    for to, source in pairs("s8.s32 u8.s32 s16.u16 u16.s64 s32.u32 u32.s32 u64.s64 s64.u64"):
        yield Case(f"cvt.sat.{to}.{source}", f"{to} <- {source}", TYPES[to].clamp)
    # A register wider than the instruction's type is chopped as a source, extended as a result.
    yield Case("cvt.s32.s8 d, a;", "s32 <- s32", TYPES["s8"].decode)
    yield Case("cvt.s8.s32 d, a;", "s32 <- s32", TYPES["s8"].decode)
    yield Case("cvt.u16.u64 d, a;", "u32 <- u64", TYPES["u16"].decode)
    for t in ("s16", "u16"):
        clamped = lanewise(TYPES[t].clamp)
        yield Case(f"cvt.pack.sat.{t}.s32", f"{t}x2 <- s32 s32", lambda a, b, f=clamped: f((b, a)))
    clamp = TYPES["u8"].clamp
    yield Case(
        "cvt.pack.sat.u8.s32.b32",
        "b32 <- s32 s32 b32",
        lambda a, b, c: c << 16 | clamp(a) << 8 | clamp(b),
    )


def float_to_integer(mode, to, source):
    kind = TYPES[to]

    def expect(a):
        if math.isnan(a):
            return 1 << kind.bits - 1 if source == "f64" or kind.bits == 64 else 0
        return kind.clamp(a if math.isinf(a) else TO_WHOLE[mode](a))

    return Case(f"cvt.{mode}.{to}.{source}", f"{to} <- {source}", expect, float_values(source))


def to_whole_float(mode, t):
    def expect(a):
        return math.copysign(TO_WHOLE[mode](a), a) if math.isfinite(a) else a

    return Case(f"cvt.{mode}.{t}.{t}", f"{t} <- {t}", expect, float_values(t))


def to_float(mode, to, source):
    values = {} if source in INTEGERS else float_values(source)
    expect = partial(TYPES[to].round, mode=mode)
    return Case(f"cvt.{mode}.{to}.{source}", f"{to} <- {source}", expect, values)


def pairs(text):
    return [pair.split(".") for pair in text.split()]


def roundings():
    for mode in TO_WHOLE:
        for to, source in pairs("s32.f32 u32.f32 s64.f32 s32.f64 u64.f64 s32.f16 s32.bf16"):
            yield float_to_integer(mode, to, source)
        for t in ("f16", "f32", "f64"):
            yield to_whole_float(mode, t)
    for to, source in pairs("s8.f32 u8.f32 s16.f32 u16.f32 u64.f32 u32.f64 s64.f64 u16.f16"):
        yield float_to_integer("rzi", to, source)
    for mode in MODES:
        for to, source in pairs(
            "f32.s32 f32.u32 f32.s64 f32.u64 f64.s64 f64.u64 f16.s32 bf16.s32 f32.f64 f16.f32"
        ):
            yield to_float(mode, to, source)
    for to, source in pairs("f32.s8 f32.u16 f64.s32 f16.u64 bf16.u64 f16.f64 bf16.f32 bf16.f64"):
        yield to_float("rn", to, source)
    yield to_float("rz", "bf16", "f32")
    for to, source in pairs("f32.f16 f32.bf16 f64.f16 f64.f32"):
        yield Case(f"cvt.{to}.{source}", f"{to} <- {source}", float)


def finite(kind, value):
    return value if math.isnan(value) else kind.round(max(-kind.max, min(kind.max, value)))


def tensor_float(a):
    if not math.isfinite(a) or abs(a) == F32.max:
        return None
    return F32.decode(F32.encode(a) + 0x1000 & ~0x1FFF)


def modifiers():
    f16, singles = TYPES["f16"], float_values("f32")
    both = {"a": singles["a"], "b": singles["a"]}
    yield Case("cvt.sat.f32.f32", "f32 <- f32", lambda a: saturated(a) if a else None)
    yield Case("cvt.ftz.f64.f32", "f64 <- f32", F32.flush)
    yield Case("cvt.rn.ftz.f32.f64", "f32 <- f64", lambda a: F32.flush(F32.round(a)))
    yield Case("cvt.rpi.ftz.s32.f32", "s32 <- f32", round, {"a": [F32.normal / 2, 2.0]})
    yield Case(
        "cvt.rn.relu.f16.f32",
        "f16 <- f32",
        lambda a: f16.round(max(a, 0)),
        {"a": [*TIES[:4], -2.0]},
    )
    yield Case("cvt.rn.satfinite.f16.f32", "f16 <- f32", partial(finite, f16), singles)
    yield Case("cvt.rna.tf32.f32", "f32 <- f32", tensor_float, singles)
    for t in ("f16", "bf16"):
        rounded = lanewise(TYPES[t].round)
        yield Case(
            f"cvt.rn.{t}x2.f32", f"{t}x2 <- f32 f32", lambda a, b, f=rounded: f((b, a)), both
        )
    for t in ("e4m3", "e5m2"):
        limited, pair = lanewise(partial(finite, TYPES[t])), f"{t}x2"
        opcode = f"cvt.rn.satfinite.{pair}"
        yield Case(f"{opcode}.f32", f"{pair} <- f32 f32", lambda a, b, f=limited: f((b, a)), both)
        yield Case(f"{opcode}.f16x2", f"{pair} <- f16x2", limited)
        every = {"a": [TYPES[pair].decode(0x0101 * byte ^ 0x80) for byte in range(256)]}
        yield Case(f"cvt.rn.f16x2.{pair}", f"f16x2 <- {pair}", tuple, every)


ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
UNSIGNED = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
FLOAT_TESTS = [*ORDERS, *(f"{name}u" for name in ORDERS), "num", "nan"]


def holds(test, a, b):
    if math.isnan(a) or math.isnan(b):
        return test.endswith("u") or test == "nan"
    return test == "num" or (test != "nan" and ORDERS[test[:2]](a, b))


def comparisons():
    for t, tests in {"s32": ORDERS, "u32": ORDERS | UNSIGNED, "s16": ORDERS, "u64": ORDERS}.items():
        for name, function in tests.items():
            yield Case(f"setp.{name}.{t}", f"pred <- {t} {t}", function)
    some = ("eq", "ne", "lt", "geu", "nan")
    for t, tests in {"f32": FLOAT_TESTS, "f64": some, "f16": some, "bf16": some}.items():
        for name in tests:
            yield Case(f"setp.{name}.{t}", f"pred <- {t} {t}", partial(holds, name))
    yield Case("setp.eq.ftz.f32", "pred <- f32 f32", lambda a, b: F32.flush(a) == F32.flush(b))
    for name, join in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        yield Case(
            f"setp.lt.{name}.s32 d|q, a, b, !c;",
            "pred pred <- s32 s32 pred",
            lambda a, b, c, join=join: [join(a < b, not c), join(a >= b, not c)],
        )
    less = lanewise(operator.lt)
    yield Case("setp.lt.f16x2 d|q, a, b;", "pred pred <- f16x2 f16x2", lambda a, b: [*less(a, b)])
    yield Case("set.lt.u32.f32", "u32 <- f32 f32", lambda a, b: -(a < b))
    yield Case("set.ge.f32.s64", "f32 <- s64 s64", operator.ge)
    yield Case("set.eq.or.s32.u16", "s32 <- u16 u16 pred", lambda a, b, c: -(a == b or c))
    for t in ("f16", "bf16"):
        yield Case(f"set.lt.{t}.{t}", f"{t} <- {t} {t}", operator.lt)
        yield Case(f"set.lt.{t}x2.{t}x2", f"{t}x2 <- {t}x2 {t}x2", less)
        yield Case(f"set.lt.u32.{t}x2", f"u16x2 <- {t}x2 {t}x2", lanewise(lambda a, b: -(a < b)))


def choices():
    for t in ("b16", "s32", "u64", "f32", "f64"):
        yield Case(f"selp.{t}", f"{t} <- {t} {t} pred", lambda a, b, c: a if c else b)
    for t in ("s32", "f32"):
        yield Case(f"slct.u64.{t}", f"u64 <- u64 u64 {t}", lambda a, b, c: a if c >= 0 else b)
    yield Case(
        "mov.b32 d, a; @!c mov.b32 d, b;", "b32 <- b32 b32 pred", lambda a, b, c: a if c else b
    )
    for t, kind in (("f32", F32), ("f64", F64)):
        classes = {
            "finite": math.isfinite,
            "infinite": math.isinf,
            "number": lambda a: not math.isnan(a),
            "notanumber": math.isnan,
            "normal": lambda a, kind=kind: a == 0 or kind.normal <= abs(a) < math.inf,
            "subnormal": lambda a, kind=kind: 0 < abs(a) < kind.normal,
        }
        for name, function in classes.items():
            yield Case(f"testp.{name}.{t}", f"pred <- {t}", function)


module, test_instruction = table(
    [*between_integers(), *roundings(), *modifiers(), *comparisons(), *choices()]
)
