"""Programmatic edges, products and cooperative grids, through a server on both drivers."""

import numpy as np
import pytest

from graphreel import Client
from tests.harness import Server, problem
from tests.standin.build import stand_in

SOURCE = """
    #include <cooperative_groups.h>
    __global__ void flip(const int* __restrict__ x, int* __restrict__ y, int add) {
        y[threadIdx.x] = x[blockDim.x - 1 - threadIdx.x] + add;
    }
    __global__ void sum(const int* a, const int* b, int* y) {
        y[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
    }
    __global__ void count_down(int* left) { --*left; }
    __global__ void rotate(int* x, int n, int rounds) {
        auto grid = cooperative_groups::this_grid();
        __shared__ int held[32];
        for (int round = 0; round < rounds; round++) {
            held[threadIdx.x] = x[(grid.thread_rank() + 33) % n];
            grid.sync();
            x[grid.thread_rank()] = held[threadIdx.x];
            grid.sync();
        }
    }"""


@pytest.fixture(scope="module", params=["own", pytest.param("stand-in", marks=pytest.mark.host)])
def device(request, tmp_path_factory):
    if request.param == "own":
        yield request.getfixturevalue("server")
        return
    folder = tmp_path_factory.mktemp("nvidia")
    with Server(folder, "--device", "cuda", "--shake", env=stand_in(folder)) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


def launch(kernel, *args, name=None, block=4):
    return {"kernel": kernel, "grid": 1, "block": block, "args": args, "name": name or kernel}


def edges_between_steps(server, name, **values):
    """Whether each is programmatic."""
    graph = server.get(f"/v1/pipelines/{name}/graph", **values)
    steps = {node["id"]: node["step"] for node in graph["nodes"]}
    return {
        (steps[first], steps[then]): [first, then] in graph["programmatic"]
        for first, then in graph["edges"]
        if steps[first] and steps[then]
    }


DIAMOND = {
    "source": SOURCE,
    "inputs": {"x": "int32[4]", "add": "int32"},
    "state": dict.fromkeys("abc", "int32[4]"),
    "outputs": {"y": "int32[4]"},
    "steps": [
        launch("flip", "x", "a", 1, name="top"),
        launch("flip", "a", "b", "add", name="left"),
        launch("flip", "a", "c", 100, name="right"),
        launch("sum", "b", "c", "a", name="bottom"),
        {"copy": "a", "to": "y"},
    ],
}
SIDES = [("top", "left"), ("top", "right"), ("left", "bottom"), ("right", "bottom")]


def test_edges_are_programmatic_across_forks_and_joins_and_under_patches(device):
    name = device.submit(DIAMOND)
    for add in 10, 20:
        reply = device.replay(name, {"x": [1, 2, 3, 4], "add": add})
        assert reply["outputs"]["y"] == [2 * (x + 1) + 100 + add for x in (1, 2, 3, 4)]
    edges = edges_between_steps(device, name)
    assert all(edges[side] for side in SIDES)
    assert device.get(f"/v1/pipelines/{name}")["stats"]["captures"] == 1


@pytest.mark.software
def test_a_card_before_sm_90_has_only_ordinary_edges(serve):
    server = serve("--device", "software:sm_86")
    name = server.submit(DIAMOND)
    assert server.replay(name, {"x": [0] * 4, "add": 1})["outputs"]["y"] == [103] * 4
    assert server.get(f"/v1/pipelines/{name}/graph")["programmatic"] == []


def looped(*steps):
    return {
        "while": "left",
        "max": 9,
        "name": "loop",
        "steps": [*steps, launch("count_down", "left", block=1)],
    }


def test_edges_in_a_loops_body_but_not_from_the_loop(device):
    there, back = (
        launch("flip", "y", "a", 1, name="there"),
        launch("flip", "a", "y", "add", name="back"),
    )
    name = device.submit(
        {
            "source": SOURCE,
            "inputs": {"rounds": "int32[1]", "add": "int32"},
            "buffers": {"a": "int32[4]", "left": "int32[1]"},
            "outputs": {"y": "int32[4]"},
            "steps": [
                {"copy": "rounds", "to": "left"},
                looped(there, back),
                launch("flip", "y", "a", 0, name="after"),
            ],
        }
    )
    for rounds, add in (3, 10), (2, 5):
        reply = device.replay(name, {"rounds": [rounds], "add": add})
        assert reply["outputs"]["y"] == [rounds * (add + 1)] * 4
    edges = edges_between_steps(device, name)
    assert edges["there", "back"] and not edges["loop", "after"]


def test_products_take_turns_with_the_workspace_also_in_a_loop(device):
    n, matrix = 512, "float32[512, 512]"
    document = {
        "source": SOURCE,
        "inputs": {"x": matrix, "w": matrix},
        "buffers": {"a": matrix, "b": matrix, "left": "int32[1]"},
        "outputs": {"y": matrix, "z": matrix},
        "steps": [
            {"compute": "y = x @ w", "name": "one"},
            {"copy": "x", "to": "a"},
            {"fill": "left", "value": 2},
            looped({"compute": "b = a @ w.T", "name": "inner"}, {"copy": "b", "to": "a"}),
            {"compute": "z = x.T @ a", "name": "other"},
        ],
    }
    x, w = np.random.default_rng(0).integers(-1, 2, (2, n, n)).astype(np.float32)
    with Client(device.url) as client:
        pipeline = client.submit(document)
        outputs, graph = pipeline(x=x, w=w), pipeline.graph()
    np.testing.assert_array_equal(outputs["y"], x @ w)
    np.testing.assert_array_equal(outputs["z"], x.T @ (x @ w.T @ w.T))
    products = [node["step"] for node in graph["nodes"] if "cublas" in node.get("kernel", "")]
    assert products == ["one", "inner", "other"]
    assert {("one", "loop"), ("loop", "other")} <= edges_between_steps(device, pipeline.name).keys()


ROTATE = {"kernel": "rotate", "threads": "n", "block": 32, "args": ["y", "n", "by"]}


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_grid_synchronizes(device, in_loop):
    name = device.submit(
        {
            "source": SOURCE,
            "inputs": {"x": "int32[n]", "by": "int32"},
            "buffers": {"left": "int32[1]"},
            "outputs": {"y": "int32[n]"},
            "steps": [
                {"copy": "x", "to": "y"},
                {"fill": "left", "value": 2},
                looped(ROTATE) if in_loop else ROTATE,
            ],
        }
    )
    for blocks, by, mode in (
        (1, 1, "graph"),
        (40, 3, "graph"),
        (40, 2, "graph"),
        (5, 2, "eager"),
        (5, 2, "check"),
    ):
        x = np.arange(32 * blocks)
        reply = device.replay(name, {"x": x, "by": by}, mode=mode)
        assert reply["outputs"]["y"] == np.roll(x, -33 * by * (1 + in_loop)).tolist()
    problem(device.post(name, {"x": np.zeros(32 * 8000, int), "by": 1}), "InvalidLaunchConfig")


@pytest.mark.software
def test_a_fault_in_a_cooperative_grid_names_its_block(server):
    step = {**ROTATE, "args": ["y", "n + 1", 1]}
    name = server.submit({"source": SOURCE, "inputs": {"y": "int32[n]"}, "steps": [step]})
    failure = problem(server.post(name, {"y": [0] * 128}, mode="eager"), "KernelLaunch")
    assert (failure["block"], failure["thread"], failure["field"]) == ([2, 0, 0], [31, 0, 0], "y")
