"""Random pipelines agree in graph mode, in eager mode and in NumPy.

The server shuffles parallel branches and fills memory with junk before every replay, so a missing
edge or a missing memset changes an answer.
"""

import random
from itertools import count

import numpy as np
import pytest

from tests.pipeline.kernels import increment, launch, pipeline

VECTORS = ["x", "a", "b", "y", "z", "weights"]
OUTPUTS = {"y": "int32[n + 4]", "z": "int32[n + 4]", "total": "int32", "wide": "int64[n + 4]"}
WEIGHTS = list(range(-6, 6))


class Generator:
    """Each method returns some steps, and a function that does the same to a dict of arrays."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.buffers = {"a": "int32[n + 4]", "b": "int32[n + 4]"}
        self.numbers = count()

    def block(self, length, depth=0, variables=()):
        simple = [self.affine, self.add, self.accumulate, self.copy, self.fill]
        nested = [self.repeat, self.loop, self.branch] if depth < 2 else []
        parts = [self.rng.choice(2 * simple + nested)(depth, variables) for _ in range(length)]

        def run(env):
            for _, part in parts:
                part(env)

        return [step for steps, _ in parts for step in steps], run

    def small(self, variables):
        """An expression from 0 to 2, and how to evaluate it."""
        name = self.rng.choice([None, "k", *variables])
        if name is None:
            value = self.rng.randint(0, 2)
            return str(value), lambda env: value
        return f"({name} + 1) % 3", lambda env: (env[name] + 1) % 3

    def views(self, number, variables, distinct=False):
        """The size, and that many whole vectors or slices of it, with how to find each."""
        pick = self.rng.sample if distinct else self.rng.choices
        if self.rng.random() < 0.5:
            return "n + 4", [(n, lambda env, n=n: env[n]) for n in pick(VECTORS[:-1], k=number)]
        extra = self.rng.randint(0, 2)

        def view(name):
            text, start = self.small(variables)
            spelt = f"{name}[{text}:{text} + n + {extra}]"
            return spelt, lambda env: env[name][start(env) : start(env) + env["n"] + extra]

        return f"n + {extra}", [view(name) for name in pick(VECTORS, k=number)]

    def affine(self, _, variables):
        size, [(source, x), (target, y)] = self.views(2, variables, distinct=True)
        text, offset = self.small(variables)

        def run(env):
            y(env)[:] = env["scale"] * x(env) + offset(env)

        return [launch("affine", source, target, "scale", text, size)], run

    def add(self, _, variables):
        size, [(first, x), (second, y), (target, z)] = self.views(3, variables, distinct=True)
        step = launch("add", first, second, target, size, block=self.rng.choice([1, 4, 256]))
        return [step], lambda env: np.add(x(env), y(env), out=z(env))

    def accumulate(self, _, variables):
        size, [(source, x)] = self.views(1, variables)

        def run(env):
            env["total"] += x(env).sum(dtype=np.int32)

        return [launch("accumulate", source, "total", size)], run

    def copy(self, _, variables):
        _, [(source, x), (target, y)] = self.views(2, variables)
        return [{"copy": source, "to": target}], lambda env: np.copyto(y(env), x(env).copy())

    def fill(self, _, variables):
        _, [(target, y)] = self.views(1, variables)
        if self.rng.random() < 0.4:
            target, y = "wide[k:]", lambda env: env["wide"][env["k"] :]
        text, value = self.small(variables)
        return [{"fill": target, "value": f"-({text})"}], lambda env: y(env).fill(-value(env))

    def repeat(self, depth, variables):
        name = f"i{next(self.numbers)}"
        text, rounds = self.small(variables)
        steps, body = self.block(self.rng.randint(1, 3), depth + 1, (*variables, name))

        def run(env):
            for turn in range(rounds(env)):
                body(env | {name: turn})

        return [{"repeat": text, "as": name, "steps": steps}], run

    def flag(self, variables, mask):
        """A flag that the device reads from the data."""
        name, source = f"flag{next(self.numbers)}", self.rng.choice(VECTORS)
        self.buffers[name] = "int32"
        text, index = self.small(variables)
        step = launch("low_bits", f"{source}[{text}]", name, mask, threads=1)
        return name, step, lambda env: env[source][index(env)] & mask

    def loop(self, depth, variables):
        flag, setter, rounds = self.flag(variables, 3)
        steps, body = self.block(self.rng.randint(0, 3), depth + 1, variables)
        steps.insert(self.rng.randint(0, len(steps)), increment(flag, -1))

        def run(env):
            for _ in range(rounds(env)):
                body(env)

        return [setter, {"while": flag, "max": 3, "steps": steps}], run

    def branch(self, depth, variables):
        flag, setter, taken = self.flag(variables, 1)
        (steps, then), (others, otherwise) = (
            self.block(self.rng.randint(0, 2), depth + 1, variables) for _ in range(2)
        )
        step = {"if": flag, "steps": steps, "else": others}
        return [setter, step], lambda env: (then if taken(env) else otherwise)(env)


@pytest.mark.parametrize("seed", range(40))
def test_graph_eager_and_numpy_agree(server, seed):
    generator = Generator(seed)
    steps, run = generator.block(12)
    writes_every_output = {"repeat": 0, "steps": [{"fill": name, "value": 0} for name in OUTPUTS]}
    name = server.submit(
        pipeline(
            *steps,
            writes_every_output,
            inputs={"size": "int8[n]", "x": "int32[n + 4]", "scale": "int32", "k": "int32"},
            outputs=OUTPUTS,
            buffers=generator.buffers,
            constants={"weights": {"type": "int32[12]", "data": WEIGHTS}},
        )
    )
    rng = np.random.default_rng(seed)
    for n, k in [(7, 0), (7, 1), (0, 2), (7, 2), (7, 0)]:
        x, scale = rng.integers(-99, 99, n + 4, np.int32), int(rng.integers(-3, 4))
        inputs = {"size": [0] * n, "x": x, "scale": scale, "k": k}
        env = {vector: np.zeros(n + 4, np.int32) for vector in VECTORS}
        env |= {"total": np.zeros(1, np.int32), "wide": np.zeros(n + 4, np.int64)}
        env |= inputs | {"n": n, "x": x.copy(), "weights": np.array(WEIGHTS, np.int32)}
        run(env)
        expected = {output: env[output].tolist() for output in OUTPUTS}
        for mode in ("graph", "eager"):
            assert server.replay(name, inputs, mode=mode)["outputs"] == expected, (mode, n, k)
    server.http.delete(f"/v1/pipelines/{name}")
