"""Seeded random programs, which fusion is free to rearrange, give NumPy's results bit for bit."""

import random
import re
import warnings

import numpy as np
import pytest

from tests.compute.checking import check, request
from tests.compute.reference import evaluate

TYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
TYPES += ["float16", "float32", "float32", "float64"]
SHAPES = ["n, m", "n, m", "n, n", "m", "n, 1", "2, n, m"]
REQUESTS = [{"n": n, "m": m} for n, m in [(5, 7), (0, 3), (1, 1), (3, 0), (2, 1), (19, 131)]]

PATTERNS = [
    *(f"({{}} {sign} {{}})" for sign in ["+", "+", "-", "*", "*", "/", "//", "%", "<", "==", "^"]),
    *("(-{})", "abs({})", "floor({})", "({} >> 1)", "({} * 3)", "({} - 0.75)", "({} + s)"),
    *("where({} > 0, {}, {})", "maximum({}, {})", "clip({}, 1, 6)", "({} * arange(m))"),
    *(f"{dtype}({{}})" for dtype in ["int8", "uint32", "int64", "float16", "float32"]),
    *("{}.T", "{}[::-1]", "{}[..., ::-1]", "{}[1:]", "{}[..., :-1]", "{}[None]", "{}[..., ::2]"),
    *("ravel({}).reshape(n, m)", "{}.T.reshape(n, m)", "{}[arange(n) * 3 % (n + (n < 1))]"),
]
# On integers these are exact in any order.
COLLECTIVES = [
    *("sum(int32({}))", "sum(int16({}), 0)", "sum(int32({}), -1, keepdims=True)"),
    *("sum(uint8({}), -1, keepdims=True)", "any({}, -1)", "cumsum(int8({}), -1)"),
    *("argmax(concatenate([ravel({}), ones(1, int8)]))", "roll({}, n - 3, -1)"),
    *("(int32({}) @ int32({}).T)", "(int64({}) @ arange(m))"),
]
OVERLAPS = [
    *("{x} = {e}", "{x} = {x} + {e}", "{x} = {x}[::-1]", "{x} = {x}.T + {e}", "{x}[1:] = {x}[:-1]"),
    *("{x}[:-1] = {x}[1:] * {x}[:-1]", "{x}[::2] = 1", "{x}[..., ::-1] = {x} - {e}"),
    "{x} = {x} - sum(int8({x}), -1, keepdims=True)",
]


class Program:
    """Grows by random statements, keeping those that NumPy can run at every request's shape."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.inputs = {f"x{k}": f"{self.random.choice(TYPES)}[{s}]" for k, s in enumerate(SHAPES)}
        self.names = list(self.inputs)
        self.inputs["s"] = self.random.choice(["int16", "float32"])
        rng = np.random.default_rng(seed)
        # At these shapes no two sizes agree by chance.
        shapes = [*REQUESTS, {"n": 11, "m": 17}]
        self.states = [request(rng, self.inputs, dims) for dims in shapes]
        self.lines = []

    def expression(self, depth):
        if depth == 0 or self.random.random() < 0.15:
            return self.random.choice(self.names + self.names[-2:] * 2)
        pattern = self.random.choice(COLLECTIVES if self.random.random() < 0.1 else PATTERNS)
        return pattern.format(*(self.expression(depth - 1) for _ in range(pattern.count("{}"))))

    def add(self, line):
        try:
            with warnings.catch_warnings(action="ignore"):
                states = [evaluate([line], state) for state in self.states]
        except (ValueError, TypeError, IndexError, OverflowError):
            return False
        if any(np.size(value) > 50_000 for value in states[-2].values()):
            return False
        self.states = states
        self.lines.append(line)
        return True

    def grow(self):
        number, kind = len(self.lines), self.random.random()
        if kind < 0.35:
            overlap = self.random.choice(OVERLAPS)
            self.add(overlap.format(x=self.random.choice(self.names), e=self.expression(1)))
        elif self.add(f"t{number} = {self.expression(self.random.randint(1, 3))}"):
            self.names.append(f"t{number}")


def program(seed, statements=16):
    """Its results are the inputs, which it may change, and the temporaries that nothing reads."""
    built = Program(seed)
    while len(built.lines) < statements:
        built.grow()
    read = set(re.findall(r"\w+", " ".join(others_read(line) for line in built.lines)))
    results = [name for name in built.names if name in built.inputs or name not in read]
    return built.inputs, built.lines + [f"r{k} = {name}" for k, name in enumerate(results)]


def others_read(line):
    """The right side, less the target's own name."""
    target, right = line.split(" = ")
    return re.sub(rf"\b{target.partition('[')[0]}\b", "", right)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(server, seed):
    check(server, *program(seed), REQUESTS, wild=True, seed=seed)


@pytest.mark.parametrize(("seed", "dims"), list(enumerate(REQUESTS, start=100)))
def test_random_programs_of_fixed_shape(server, seed, dims):
    def fixed(text):
        return re.sub(r"\b[nm]\b", lambda name: str(dims[name[0]]), text)

    inputs, lines = program(seed)
    inputs = {name: fixed(declaration) for name, declaration in inputs.items()}
    check(server, inputs, list(map(fixed, lines)), [{}], wild=True, seed=seed)
