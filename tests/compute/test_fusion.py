"""What fuses, as the captured graph shows it; and that fusing never changes an answer."""

import numpy as np
import pytest

from tests.compute.checking import check, pipeline, replay
from tests.compute.reference import evaluate
from tests.harness import problem

INPUTS = {"x": "float32[n, m]", "w": "float32[m, m]", "b": "float32[m]"}
LAYER_NORM = [
    "mu = mean(x, -1, keepdims=True)",
    "d = x - mu",
    "v = mean(d * d, -1, keepdims=True)",
    "z = d / sqrt(v + 1e-5) * b",
    "y = z * (1 + erf(z * 0.5 ** 0.5)) / 2",
]
ONE_KERNEL = {
    "temporaries": ["t0 = x + 1", *(f"t{k + 1} = t{k} * 0.5 - b" for k in range(8)), "y = t8"],
    "one target": ["y = x", *["y = y * 0.5 + 1"] * 9],
    "squares": ["t = sign(x)", *["t = t * t"] * 40, "y = t"],
    "views": ["t = x.T * 2", "u = t[::-1].T", "y = u + b"],
    "layer norm": LAYER_NORM,
    "softmax": ["t = x * 2", "y = softmax(t) + 1"],
    "dense layer": ["t = x * 2", "h = t @ w + b", "y = maximum(h, 0)"],
}


def nodes(server, name, kind, **dims):
    graph = server.get(f"/v1/pipelines/{name}/graph", **dims)
    return [node for node in graph["nodes"] if node["kind"] == kind]


@pytest.mark.parametrize("lines", ONE_KERNEL.values(), ids=ONE_KERNEL)
def test_steps_make_one_kernel_and_need_no_memory(server, lines):
    name = server.submit(pipeline(INPUTS, {"y": "float32[n, m]"}, *lines))
    rng = np.random.default_rng(0)
    shapes = {"x": (5, 70), "w": (70, 70), "b": 70}
    inputs = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    expected = evaluate(lines, inputs)["y"]
    np.testing.assert_allclose(replay(server, name, inputs)["y"], expected, 1e-4, 1e-4)
    assert len(nodes(server, name, "kernel", n=5, m=70)) == 1
    assert nodes(server, name, "memset", n=5, m=70) == []
    source = server.http.get(f"/v1/pipelines/{name}/graph", params={"format": "source"}).text
    assert "// y = " in source or "// and " in source
    if "@" not in lines[1]:  # A product has other forms, for other shapes.
        assert source.count("__global__") == 1
        assert " = $" not in source  # The legend names no hidden buffer.


def test_outputs_and_their_reductions_share_a_kernel(server):
    outputs = {"y": "float32[n]", "total": "float32", "top": "int32"}
    lines = "y = 2 * x", "total = sum(y) + 1", "top = argmax(y)"
    name = server.submit(pipeline({"x": "float32[n]"}, outputs, *lines))
    for n in (3, 100_000):  # The second is split over blocks, and twice reuses their counter.
        x = np.float32(np.arange(n) % 7)
        found = replay(server, name, {"x": x}, launches=2)
        assert found["y"].tolist() == (2 * x).tolist()
        assert (found["total"], found["top"]) == (2 * x.sum() + 1, x.argmax())
        assert len(nodes(server, name, "kernel", n=n)) == 1


def test_a_large_sum_gives_the_same_bits_every_time(server):
    name = server.submit(pipeline({"x": "float32[n]"}, {"y": "float32"}, "y = sum(x)"))
    x = np.random.default_rng(0).random(300_000, np.float32)
    [total] = {float(replay(server, name, {"x": x})["y"][0]) for _ in range(4)}
    assert total == pytest.approx(x.sum(dtype=float), rel=1e-6)


def test_unrelated_steps_stay_on_parallel_branches(server):
    vectors = dict.fromkeys("ab", "float32[4]"), dict.fromkeys("cd", "float32[4]")
    name = server.submit(pipeline(*vectors, "c = a + 1", "d = b + 1"))
    first, second = (node["id"] for node in nodes(server, name, "kernel"))
    edges = server.get(f"/v1/pipelines/{name}/graph")["edges"]
    assert [first, second] not in edges
    assert [second, first] not in edges


def test_assignment_copies_and_reads_the_right_side_first(server):
    lines = [
        *("old = x", "x = x.T", "r0 = old - x"),
        *("x[1:] = x[:-1] + 1", "x -= x[0]", "r1 = x"),
        *("t = v * 2", "alias = t", "t[::2] = 0", "r2 = alias", "r3 = t"),
        *("v = x @ v", "x = x @ x", "r4 = x + v"),
        *("v += sum(x - v[:, None], 1)", "r5 = v"),
    ]
    check(server, {"x": "int32[n, n]", "v": "int32[n]"}, lines, [{"n": 2}, {"n": 70}])


def test_a_declared_target_is_cast_and_broadcast(server):
    outputs = {"y": "int8[2, n]", "z": "float32[4]"}
    name = server.submit(pipeline({"x": "float32[n]"}, outputs, "y = x", "z[1:3] = n"))
    found = server.replay(name, {"x": [-2.9, 1e9, "NaN"]})["outputs"]
    assert found == {"y": [[-2, 127, 0]] * 2, "z": [0, 3, 3, 0]}


def test_compute_steps_in_loops_and_branches(server):
    collatz = [
        {"compute": "odd = v % 2"},
        {"if": "odd", "steps": [{"compute": "v = 3 * v + 1"}], "else": [{"compute": "v //= 2"}]},
        {"compute": "trail[rounds] = v; rounds += 1; going = v != 1"},
    ]
    prefixes = {"compute": "sums[i] = sum(cumsum(trail[: i + 1])[::-1] * arange(i + 1))"}
    document = pipeline(
        {"start": "int32"},
        {"trail": "int32[8]", "rounds": "int32", "sums": "int64[3]"},
        "v = start; going = v != 1",
        {"while": "going", "steps": collatz},
        {"repeat": 3, "as": "i", "steps": [prefixes]},
    )
    name = server.submit(document)
    found = server.replay(name, {"start": 6})["outputs"]
    assert found == {"trail": [3, 10, 5, 16, 8, 4, 2, 1], "rounds": [8], "sums": [0, 3, 19]}
    assert problem(server.post(name, {"start": 7}), "InvalidParameter")["field"] == "rounds"


def test_a_kernel_step_reads_and_writes_an_undeclared_target(server):
    source = "__global__ void bump(float* t) { t[threadIdx.x] += 1; }"
    bump = {"kernel": "bump", "grid": 1, "block": 2, "args": ["t"]}
    steps = "t = x * 2", bump, "y = t * 10"
    name = server.submit(pipeline({"x": "float32[2]"}, {"y": "float32[2]"}, *steps, source=source))
    assert server.replay(name, {"x": [1, 2]})["outputs"] == {"y": [30, 50]}


def test_offsets_are_patched_and_checked(server):
    inputs = {"x": "int32[n]", "at": "int32"}
    name = server.submit(
        pipeline(inputs, {"y": "int32[2]"}, "t = x[at : at + 2]", "y = t + x[-at]")
    )
    x = [10, 20, 30, 40]
    replies = [server.replay(name, {"x": x, "at": at}) for at in (0, 1, 2)]
    assert [reply["outputs"]["y"] for reply in replies] == [[20, 30], [60, 70], [60, 70]]
    assert [reply["captured"] for reply in replies] == [True, False, False]
    for at in (3, -1):
        failure = problem(server.post(name, {"x": x, "at": at}), "InvalidParameter")
        assert (failure["field"], failure["step"]) == ("at", "/steps/0")


def test_bad_ids_fail_the_replay_and_nothing_else(server):
    inputs = {"table": "float32[v, 2]", "ids": "int64[n]", "p": "int32[n]"}
    lookup = {"name": "lookup", "compute": "y = table[ids]"}
    name = server.submit(
        pipeline(inputs, {"y": "float32[n, 2]", "z": "int32[n]"}, lookup, "z = 2 ** p")
    )
    good = {"table": [[1, 2], [3, 4]], "ids": [-1, 0], "p": [0, 4]}
    restarts = server.device()["worker"]["restarts"]
    for ids in ([0, 2], [-3, 0], [2**62, 0]):
        failure = problem(server.post(name, good | {"ids": ids}), "InvalidParameter")
        assert (failure["step"], failure["field"]) == ("lookup", "ids")
    assert problem(server.post(name, good | {"p": [1, -1]}), "InvalidParameter")["field"] == "p"
    assert problem(server.post(name, good | {"table": []}), "InvalidParameter")["field"] == "table"
    assert server.replay(name, good)["outputs"] == {"y": [[3, 4], [1, 2]], "z": [1, 16]}
    assert server.device()["worker"]["restarts"] == restarts


@pytest.mark.parametrize(
    ("a", "b", "field"),
    [([1, 2], [1], "b"), ([1], [1, 2], "b"), ([], [], "a"), ([1] * 200, [1] * 200, "n")],
    ids=["a dim of 1 does not stretch", "nor the other way", "max of nothing", "n is no int8"],
)
def test_shapes_are_checked_on_each_request(server, a, b, field):
    inputs = {"a": "int8[n]", "b": "int8[m]"}
    name = server.submit(pipeline(inputs, {"y": "int8"}, "t = max(a + b) + n", "y = t"))
    failure = problem(server.post(name, {"a": a, "b": b}), "InvalidParameter")
    assert (failure["field"], failure["step"]) == (field, "/steps/0")
    assert server.replay(name, {"a": [1, 2], "b": [5, 3]})["outputs"] == {"y": [8]}
