"""Floating-point arithmetic in every rounding mode, against exact rational arithmetic."""

import math
import operator
from fractions import Fraction
from functools import partial

from tests.software.instructions import Case, table
from tests.software.operands import MODES, TYPES, exactly, lanewise, saturated

F32 = TYPES["f32"]
FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
OPERATIONS = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, operator.truediv),
    "fma": (3, lambda a, b, c: a * b + c),
    "mad": (3, lambda a, b, c: a * b + c),
    "rcp": (1, None),
    "sqrt": (1, None),
}


def square_root(value):
    """Near enough to the exact root that no rounding can tell them apart."""
    if not 0 < value < math.inf:
        return math.nan if value < 0 else value
    scaled = int(Fraction(value) * 4**1200)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**1201)


def exact_result(name, values, mode):
    if name == "sqrt":
        return square_root(*values)
    if name == "rcp":
        return exactly(operator.truediv, (1.0, *values), mode)
    return exactly(OPERATIONS[name][1], values, mode)


def case_of(opcode, operands, expect, **rest):
    """Every operand has the opcode's type; a packed one applies `expect` to each lane."""
    t = opcode.rpartition(".")[2]
    expect = lanewise(expect) if t.endswith("x2") else expect
    return Case(opcode, f"{t} <- {f'{t} ' * operands}", expect, **rest)


def arithmetic(opcode):
    name, *modifiers, t = opcode.split(".")
    kind = TYPES[t.removesuffix("x2")]
    mode = next((modifier for modifier in modifiers if modifier in MODES), "rn")

    def expect(*values):
        if "ftz" in modifiers:
            values = tuple(map(kind.flush, values))
        exact = exact_result(name, values, mode)
        result = kind.round(exact, mode)
        if "ftz" in modifiers:
            if abs(exact) < kind.normal == abs(result):
                return None  # The ISA does not say whether flushing comes before rounding.
            result = kind.flush(result)
        if result == 0 and {"sat", "relu"} & {*modifiers} and math.copysign(1, result) < 0:
            return None
        if "relu" in modifiers:
            return 0.0 if result < 0 else result
        return saturated(result) if "sat" in modifiers else result

    return case_of(opcode, OPERATIONS[name][0], expect)


def extreme(opcode):
    name, *modifiers, _ = opcode.split(".")

    def expect(a, b):
        if "ftz" in modifiers:
            a, b = F32.flush(a), F32.flush(b)
        numbers = [value for value in (a, b) if not math.isnan(value)]
        if len(numbers) < (2 if "NaN" in modifiers else 1):
            return math.nan
        choose = min if name == "min" else max
        if "xorsign" in modifiers:
            return choose(map(abs, numbers)) * math.copysign(1, a) * math.copysign(1, b)
        return choose(numbers, key=lambda value: (value, math.copysign(1, value)))

    return case_of(opcode, 2, expect)


def approximate(opcode, function, values, specials=(), **tolerance):
    """Within the ISA's error bound on `values`, and as its table says on `specials`."""
    specials = dict(specials)

    def expect(a):
        return a if math.isnan(a) else specials[a] if a in specials else function(a)

    kind = TYPES[opcode.rpartition(".")[2].removesuffix("x2")]
    values = [*map(kind.round, values), *specials, math.nan]
    if opcode.endswith("x2"):
        values = list(zip(values, reversed(values), strict=True))
    return case_of(opcode, 1, expect, values={"a": values}, **tolerance)


def approximations():
    inf, nan = math.inf, math.nan
    positive = [1e-30, 0.01, 0.7, 1, 1.3, 2, 3, 1000, 1e30]
    small = [-3.1, -1.5, -0.25, 0, 0.001, 0.5, 1, 2, 3.1]
    reciprocal, inverse_root = partial(operator.truediv, 1), lambda a: a**-0.5
    poles = {0.0: inf, inf: 0.0}
    for suffix in ("approx.f32", "approx.ftz.f32"):
        waves, tight = {inf: nan, -inf: nan}, {"relative": 2**-21}
        yield approximate(f"sin.{suffix}", math.sin, small, waves, absolute=2**-20)
        yield approximate(f"cos.{suffix}", math.cos, small, waves, absolute=2**-20)
        yield approximate(f"ex2.{suffix}", math.exp2, small, {-inf: 0.0, 200.0: inf}, **tight)
        yield approximate(f"rcp.{suffix}", reciprocal, positive, poles, **tight)
        yield approximate(f"sqrt.{suffix}", math.sqrt, positive, {-1.0: nan, inf: inf}, **tight)
        yield approximate(f"rsqrt.{suffix}", inverse_root, positive, poles | {-1.0: nan}, **tight)
        logs = {0.0: -inf, -1.0: nan, inf: inf}
        yield approximate(f"lg2.{suffix}", math.log2, positive, logs, absolute=2**-21, **tight)
    for opcode in ("div.approx.f32", "div.full.f32", "div.approx.ftz.f32", "div.full.ftz.f32"):
        values = dict.fromkeys("ab", tuple(map(F32.round, (-7, 1e-9, 0.3, 1, 3, 1e9))))
        yield case_of(opcode, 2, operator.truediv, values=values, relative=2**-21)
    yield approximate("rsqrt.approx.f64", inverse_root, positive, poles, relative=2**-40)
    # These two read and write only the upper word.
    yield approximate("rsqrt.approx.ftz.f64", inverse_root, positive, poles, relative=2**-18)
    yield approximate("rcp.approx.ftz.f64", reciprocal, positive, poles, relative=2**-18)
    for t, error in {"f32": 2**-10, "f16": 2**-9, "f16x2": 2**-9, "bf16": 2**-7}.items():
        yield approximate(f"tanh.approx.{t}", math.tanh, [*small, inf, -inf], absolute=error)
    for t, error in {"f16": 2**-9, "f16x2": 2**-9, "ftz.bf16": 2**-7, "ftz.bf16x2": 2**-7}.items():
        yield approximate(f"ex2.approx.{t}", math.exp2, small, {-inf: 0.0}, relative=error)


def signs():
    for t in FLOATS:
        yield case_of(f"abs.{t}", 1, abs)
        yield case_of(f"neg.{t}", 1, operator.neg)
    yield case_of("abs.ftz.f32", 1, lambda a: abs(F32.flush(a)))
    yield case_of("neg.ftz.f32", 1, lambda a: -F32.flush(a))
    for t in ("f32", "f64"):
        yield case_of(f"copysign.{t}", 2, lambda a, b: math.copysign(b, a))


ARITHMETIC = [
    *(
        f"{name}.{mode}.{t}"
        for name in ("add", "sub", "mul", "div", "fma", "rcp", "sqrt")
        for mode in MODES
        for t in ("f32", "f64")
    ),
    *(f"{name}.rn.ftz.f32" for name in OPERATIONS),
    *(f"{name}.rn.sat.f32" for name in ("add", "sub", "mul", "fma")),
    *(
        f"{name}.rn.{t}"
        for name in ("add", "sub", "mul", "fma")
        for t in ("f16", "f16x2", "bf16", "bf16x2")
    ),
    *("add.f32", "mul.f64", "mad.rn.f64", "add.rz.ftz.f32", "fma.rm.ftz.sat.f32"),
    *("add.ftz.f16", "add.sat.f16", "mul.sat.f16x2", "fma.rn.sat.f16"),
    *(f"fma.rn.relu.{t}" for t in ("f16", "f16x2", "bf16")),
]
EXTREMES = [
    f"{name}.{suffix}"
    for name in ("min", "max")
    for suffix in (*FLOATS, "ftz.f32", "xorsign.abs.f32", "NaN.f32", "NaN.f16", "NaN.bf16x2")
]

module, test_instruction = table(
    [*map(arithmetic, ARITHMETIC), *map(extreme, EXTREMES), *signs(), *approximations()]
)
