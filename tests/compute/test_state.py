"""A kernel that stores to part of a large state tensor marks the pieces, and misses none."""

import os
import signal

import numpy as np
import pytest

from gpu.pipeline.model import marks_of, references, walk
from tests.compute.checking import lower_document, pipeline, replay
from tests.compute.reference import evaluate
from tests.harness import eventually

INPUTS = {"k": "int32", "x": "float32[m]", "w": "float32[40, 301]"}
PARTIAL = {
    "a": "a[k, 3 : 3 + m] = x",
    "b": "b[::7, k] += 1",
    "c": "c[k : k + 40, 1:] = w[:, :40] @ w[:, 1:]",
    "d": "d[k : k + 40, 5] = sum(w, 1)",
    "e": "e[k, :m] = cumsum(x); e[k + 1, 1:] = e[k, :-1] * 2",
    "f": "f[k : k + 40] = w - max(w, 1, keepdims=True)",
}
STATE = dict.fromkeys(PARTIAL, "float32[99, 301]")


def marked(*lines, state=STATE):
    steps = lower_document(pipeline(INPUTS, {}, *lines, state=state)).steps
    named = {each.tensor for step in walk(steps) for each in references(step)}
    return {name for name in state if marks_of(name) in named}


@pytest.mark.host
def test_only_parts_of_large_tensors_are_marked():
    assert marked(*PARTIAL.values()) == set(PARTIAL)
    assert marked("a += 1; b[0] = 1", state={"a": "float32[9999]", "b": "float32[99]"}) == set()


def test_every_store_survives_the_worker(serve):
    server, rng = serve("--shake"), np.random.default_rng(0)
    loop = {"repeat": 2, "as": "i", "steps": [{"compute": "g[k + i] += 1"}]}
    state = STATE | {"g": "float32[99, 50]"}
    name = server.submit(pipeline(INPUTS, {}, *PARTIAL.values(), loop, state=state))
    expected = {key: np.zeros((99, 50 if key == "g" else 301), np.float32) for key in state}
    for k, m in (0, 298), (57, 61), (14, 8):  # The last ends with a run across two pieces.
        inputs = {"k": np.int32(k), "x": np.float32(rng.integers(1, 9, m))}
        inputs["w"] = np.float32(rng.integers(1, 9, (40, 301)))
        replay(server, name, inputs)
        names = evaluate([*PARTIAL.values(), "g[k : k + 2] += 1"], expected | inputs | {"m": m})
        expected = {key: names[key] for key in state}
    os.kill(server.device()["worker"]["pid"], signal.SIGKILL)
    eventually(lambda: server.device()["worker"]["restarts"])
    found = server.get(f"/v1/pipelines/{name}/state")["state"]
    for key in state:
        np.testing.assert_array_equal(found[key], expected[key], key)
