"""Small work, loops included, is one kernel, and behaves as its steps would apart."""

import numpy as np
import pytest

from tests.compute.checking import kernels, pipeline, replay
from tests.compute.reference import evaluate
from tests.harness import problem

ONE_BLOCK = ["one_block"]


def steps(*lines):
    return [{"compute": line} if isinstance(line, str) else line for line in lines]


def kinds(server, name, **dims):
    return [node["kind"] for node in server.get(f"/v1/pipelines/{name}/graph", **dims)["nodes"]]


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_collatz_is_one_kernel_with_its_limit(server, mode):
    body = "x = where(x % 2 == 0, x // 2, 3 * x + 1); rounds = rounds + 1; going = x > 1"
    document = pipeline(
        {"start": "int64", "most": "int32"},
        {"rounds": "int32"},
        *({"fill": "x", "value": "start"}, "going = x > 1"),
        {"name": "descend", "while": "going", "max": "most", "steps": steps(body)},
        buffers={"x": "int64", "going": "bool"},
    )
    name = server.submit(document)
    for start, most, rounds in (27, 111, 111), (1, 0, 0), (6, 1000, 8):
        found = server.replay(name, {"start": start, "most": most}, mode=mode)["outputs"]
        assert found == {"rounds": [rounds]}
    failure = problem(server.post(name, {"start": 27, "most": 110}, mode=mode), "LoopLimit")
    assert failure["step"] == "descend"
    assert problem(server.post(name, {"start": 3, "most": -1}), "InvalidParameter")["field"]
    assert kernels(server, name) == ONE_BLOCK
    assert "conditional" not in kinds(server, name)


def test_eager_mode_shows_the_buffers_of_a_loop(server):
    loop = {"repeat": 3, "steps": steps("t = x[::-1] + 1", "x = t * 2")}
    document = pipeline(
        {"x": "int32[2]"}, {"y": "int32[2]"}, loop, "y = x", buffers={"t": "int32[2]"}
    )
    found = server.replay(server.submit(document), {"x": [0, 1]}, mode="eager", outputs=["t", "y"])
    assert found["outputs"] == {"t": [11, 7], "y": [22, 14]}


BODY = [
    "t = cumsum(x, 1) + x[::-1, ::-1] * i",
    "x = (t - max(t, 0) + sum(t, -1, keepdims=True) + 2 ** i // (i + 1)) % 1000",
    "x[1:] = x[:-1] + x[(i * 7) % n, i % m]",
    "flag = argmax(x) % 2",
]


def mixed_loop(n, m):
    def fixed(text):
        return text.replace("% n", f"% {n}").replace("% m", f"% {m}")

    choice = {"if": "flag", "steps": steps("x += 3"), "else": steps("x -= sum(x)")}
    loop = {"repeat": "rounds", "as": "i", "steps": steps(*map(fixed, BODY), choice)}
    inputs = {"x": f"int64[{n}, {m}]", "rounds": "int32"}
    return pipeline(inputs, {"y": f"int64[{n}, {m}]"}, loop, "y = x")


def check_mixed_loop(server, name, n, m, rounds):
    x = expected = np.random.default_rng(n).integers(0, 1000, (n, m))
    for i in range(rounds):
        names = evaluate(BODY, {"x": expected, "i": i, "n": n, "m": m})
        expected = names["x"] + (3 if names["flag"] else -names["x"].sum())
    found = replay(server, name, {"x": x, "rounds": np.int32(rounds)})["y"]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("n", "m"), [(1, 1), (7, 5), (3, 700), (1500, 2), (40, 70)])
def test_every_kind_of_stage_in_a_loop_of_declared_size(server, n, m):
    name = server.submit(mixed_loop(n, m))
    for rounds in (0, 4):
        check_mixed_loop(server, name, n, m, rounds)
    assert kernels(server, name) == ONE_BLOCK
    failure = problem(server.post(name, {"x": [[0] * m] * n, "rounds": -1}), "InvalidParameter")
    assert failure["field"] in ("repeat", "rounds")


def test_the_shape_decides_between_one_block_and_many(server):
    name = server.submit(mixed_loop("n", "m"))
    for n, m, merged in (5, 9, True), (64, 128, True), (64, 129, False), (2, 1, True):
        check_mixed_loop(server, name, n, m, 3)
        assert ("conditional" not in kinds(server, name)) == merged


def test_errors_name_the_step_and_the_round(server):
    lookup = {"name": "lookup", "compute": "total += table[ids[i]]"}
    scale = {"name": "scale", "compute": "total *= weights[i + shift]"}
    inputs = {"table": "int32[3]", "ids": "int32[4]", "weights": "int32[5]", "shift": "int32"}
    loop = {"repeat": 4, "as": "i", "steps": [lookup, scale]}
    name = server.submit(pipeline(inputs, {"total": "int32"}, loop))
    good = {"table": [1, 2, 3], "ids": [0, 1, 2, -1], "weights": [1, 2, 1, 2, 9], "shift": 0}
    assert server.replay(name, good)["outputs"] == {"total": [24]}
    assert kernels(server, name) == ONE_BLOCK
    failure = problem(server.post(name, good | {"ids": [0, 0, 3, 0]}), "InvalidParameter")
    assert (failure["step"], failure["field"]) == ("lookup", "ids")
    failure = problem(server.post(name, good | {"shift": 2}), "InvalidParameter")
    assert (failure["step"], failure["field"]) == ("scale", "shift")
    assert "i = 3" in failure["detail"]
    assert not server.replay(name, good | {"shift": 1})["captured"]


def test_an_alarm_ends_the_loops_around_it(server):
    inner = {"name": "inner", "while": "going", "max": 5, "steps": steps("count += 1")}
    outer = {"while": "going", "max": 10**15, "steps": [inner]}
    name = server.submit(pipeline({}, {"count": "int32"}, "going = count == 0", outer))
    failure = problem(server.post(name), "LoopLimit")
    assert (failure["step"], failure["limit"]) == ("inner", 5)


def test_a_chain_of_small_steps_has_no_race(server):
    lines = ["t = w @ x", "u = softmax(t) @ w", "x = cumsum(u)[::-1] + x", "y = x / sum(abs(x))"]
    loop = {"repeat": 2, "steps": steps(*lines)}
    name = server.submit(
        pipeline({"w": "float32[40, 50]", "x": "float32[50]"}, {"y": "float32[50]"}, loop)
    )
    rng = np.random.default_rng(0)
    inputs = {"w": rng.random((40, 50), np.float32), "x": rng.random(50, np.float32)}
    reply = server.replay(name, inputs, mode="check")
    np.testing.assert_allclose(reply["outputs"]["y"], evaluate(lines * 2, inputs)["y"], 1e-4)
    assert [f for f in reply["findings"] if f["code"] == "SharedMemoryRace"] == []
