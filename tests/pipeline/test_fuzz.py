"""Whatever is done to a document, the result is a program or a Failure that can be sent."""

import copy
import random
from collections import Counter

import orjson
import pytest

from gpu.errors import Code, Failure
from gpu.pipeline.document import digest_of
from tests.pipeline.kernels import EVERYTHING

pytestmark = pytest.mark.host

ODD = [
    *(None, True, 0, -1, 1025, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), [], {}, [[]]),
    *("", " ", "\0", "\ud800", "é", "NaN", "in", "$status", "x" * 5000, {"bytes": "AAAAAA=="}),
    *("n - 9", "k // 0", "n // (k - 1)", "1 << (n << 60)", "1 << 255", "n * n * k", "a", "k", "i"),
    *("x[n]", "x[-9]", "x[k:]", "x[:]", "y[2:1]", "x[1 << 255]", "wide", "table", "count[0:0]"),
    *("int32", "bool[0]", "float16[n, k]", "int32[k]", "int64[1 << 200]", "int32[0, 1 << 70]"),
    "int32[" + "1 << 200, " * 30 + "]",
]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if key not in ("source", "kernel"):  # A change to these would only test the compiler.
                yield value, key
                yield from places(value[key])


def mutated(rng):
    document = copy.deepcopy(EVERYTHING)
    unused = document["steps"].pop()
    for _ in range(rng.randint(1, 3)):
        (holder, key), (donor, other) = rng.sample(list(places(document)), 2)
        change = rng.random()
        if change < 0.1:
            del holder[key]
        elif change < 0.2 and isinstance(holder, dict):
            holder[rng.choice([str(other), "\ud800", "é" * 5000])] = holder.pop(key)
        else:
            holder[key] = copy.deepcopy(donor[other] if change < 0.4 else rng.choice(ODD))
    if isinstance(document.get("steps"), list):
        document["steps"].append(unused)
    return document


def test_mutated_documents(build):
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(2000):
        document = mutated(rng)
        try:
            program = build(document, max_nodes=2000)
            digest_of(document)
            values = program.placeholders(dict.fromkeys(program.dims, rng.choice([0, 1, 3, 2**40])))
            program.plan(values, program.layout(values))
            outcomes[None] += 1
        except Failure as failure:
            assert len(orjson.dumps(failure.problem())) < 50_000
            outcomes[failure.code] += 1
    assert Code.Internal not in outcomes
    assert min(outcomes[code] for code in (None, Code.Validation, Code.InvalidParameter)) > 20
