"""Structs, vectors and float expressions as arguments, and the modes of a launch."""

import math

import numpy as np
import pytest

from gpu.errors import Code
from gpu.pipeline.plan import Launch
from tests.harness import problem
from tests.pipeline.test_program import failure, plan

SOURCE = """
struct __align__(16) Inner { short tag; double weight[2]; };
struct View { const float* x; void* nothing; char flag; Inner inner; float* y; int n; float gain; };
__global__ void viewed(View v) {
    int i = threadIdx.x;
    if (i < v.n) v.y[i] = v.x[i] * v.gain + v.inner.tag + v.inner.weight[1] + v.flag + !v.nothing;
}
__global__ void vectors(float* y, float3 v, dim3 d) { *y = v.x + 10 * v.y + 100 * v.z + d.z; }
__global__ void real(float* y, double value, int count) { y[count] = value; }
__global__ void __cluster_dims__(2, 1, 1) paired() {}
__global__ void plain() {}
"""
INNER = {"struct": [{"int16": -3}, {"float64": [0, "gain / 4"]}], "align": 16}
VIEW = ["x[k:]", None, True, INNER, "y", {"int32": "n - k"}, "gain"]
INPUTS = {"x": "float32[n]", "gain": "float32", "k": "int32"}


def calling(kernel, *args, inputs=INPUTS, **step):
    step = {"kernel": kernel, "grid": 1, "block": 4, "args": list(args), **step}
    outputs = {"y": "float32[3]"} if args else {}
    return {"source": SOURCE, "inputs": inputs, "outputs": outputs, "steps": [step]}


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_struct_is_laid_out_as_in_c_and_patched(server, mode):
    name = server.submit(calling("viewed", {"struct": VIEW}))
    for gain, k in (2, 0), (-8, 1):
        y = server.replay(name, {"x": [1, 2, 3], "gain": gain, "k": k}, mode=mode)["outputs"]["y"]
        assert y == [x * gain + gain / 4 - 1 for x in [1, 2, 3][k:]] + [0] * k
    beyond = server.post(name, {"x": [1, 2, 3], "gain": 1, "k": 4}, mode=mode)
    assert problem(beyond, "InvalidParameter")["field"] == "x"


@pytest.mark.host
def test_a_tensor_in_a_struct_counts_for_the_order(build):
    document = calling("viewed", {"struct": VIEW})
    document["steps"].insert(0, {"copy": "x[:3]", "to": "y"})
    for reads, read_only in ([], ()), (["x"], (0,)):
        document["steps"][1]["reads"] = reads
        nodes = plan(build(document), n=3).nodes
        [launch] = [node for node in nodes if isinstance(node.op, Launch)]
        assert [nodes[at].step for at in launch.after] == ["/steps/0"]
        assert launch.op.args[0].read_only == read_only


@pytest.mark.host
@pytest.mark.parametrize(
    ("members", "code", "words"),
    [
        (VIEW[:4], Code.InvalidParameter, "a struct of 80 bytes, as"),
        ([*VIEW[:5], {"int32": "gain"}, "gain"], Code.InvalidParameter, "struct[5]"),
        ([*VIEW[:5], {"int32": 2**31}, "gain"], Code.InvalidParameter, "2147483647"),
        ([*VIEW[:5], "n", "gain"], Code.Validation, "needs its type"),
        ([], Code.Validation, "a list of 1 to"),
    ],
)
def test_a_struct_that_does_not_fit_is_refused(build, members, code, words):
    assert words in failure(code, build, calling("viewed", {"struct": members}))["detail"]


def test_a_vector_takes_a_list_or_an_input(server):
    listed = server.submit(calling("vectors", "y", [1, "gain", "k + 1"], [1, 1, "n"]))
    assert server.replay(listed, {"x": [0], "gain": 2, "k": 2})["outputs"]["y"][0] == 322
    inputs = {"v": {"type": "float32[3]", "default": [1, 1, 1]}}
    given = server.submit(calling("vectors", "y", "v", [0, 0, 0], inputs=inputs))
    for inputs, expected in ({"v": [1, 2, 3]}, 321), ({}, 111), ({"v": [4, 5, 6]}, 654):
        assert server.replay(given, inputs)["outputs"]["y"][0] == expected
    assert problem(server.post(given, {"v": [1, 2]}), "InvalidParameter")["field"] == "v"
    short = server.http.post("/v1/pipelines", json=calling("vectors", "y", [1, 2], [0, 0, 0]))
    assert problem(short, "InvalidParameter")["expected"] == "a list of 3 numbers of float32"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gain * 0.5", 1.5),
        ("1 / sqrt(n)", 1 / math.sqrt(2)),
        ("-gain ** 2 + cdiv(n, 4) / 8", -8.875),
        ("max(1e-5, k / n, -gain)", 3.5),
        ("gain / (k - 7)", "Infinity"),
    ],
)
def test_a_float_may_be_an_expression(server, text, expected):
    name = server.submit(calling("real", "y", text, 0))
    server.replay(name, {"x": [0, 0], "gain": 1, "k": 1})
    [got, *_] = server.replay(name, {"x": [0, 0], "gain": 3, "k": 7})["outputs"]["y"]
    assert got == expected or np.float32(got) == np.float32(expected)


@pytest.mark.host
def test_a_quotient_is_no_integer(build):
    refused = failure(Code.InvalidParameter, build, calling("real", "y", 1, "n / 2"))
    assert "use // or cdiv" in refused["detail"]


def launch_of(program, **values):
    [op] = [node.op for node in plan(program, **values).nodes if isinstance(node.op, Launch)]
    return op


@pytest.mark.host
def test_clusters_divide_the_grid(build):
    for step in calling("paired", grid="n"), calling("plain", grid="n", cluster=2):
        program = build(step)
        assert launch_of(program, n=4).cluster == (
            (2, 1, 1) if "cluster" in step["steps"][0] else None
        )
        refused = failure(Code.InvalidLaunchConfig, plan, program, n=3)
        assert (refused["field"], refused["got"], refused["limit"]) == ("grid", 3, 2)
    covering = calling("paired", threads="n")
    del covering["steps"][0]["grid"]
    assert launch_of(build(covering), n=9).grid == (4, 1, 1)
    for step in calling("paired", grid=4, cluster=4), calling("plain", grid=16, cluster=[4, 4]):
        assert failure(Code.InvalidLaunchConfig, build, step)["field"] == "cluster"


@pytest.mark.host
def test_a_block_is_the_one_that_ptx_requires(build):
    ptx = ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() .reqntid 32, 4 { ret; }"
    step = {"kernel": "k", "threads": [64, 4]}
    op = launch_of(build({"ptx": ptx, "steps": [step]}))
    assert (op.grid, op.block) == ((2, 1, 1), (32, 4, 1))
    refused = failure(
        Code.InvalidLaunchConfig, build, {"ptx": ptx, "steps": [step | {"block": 128}]}
    )
    assert "compiled for 32 x 4 x 1" in refused["detail"]


TOGETHER = {
    "source": """#include <cooperative_groups.h>
        __global__ void count(int* y) {
            atomicAdd(y, 1);
            cooperative_groups::this_grid().sync();
            atomicAdd(y + 1, *(volatile int*)y);
        }
        __global__ void rank(int* y) { *y = cooperative_groups::this_grid().size(); }""",
    "inputs": {"blocks": "int32", "shared": {"type": "int32", "default": 0}},
    "outputs": {"y": "int32[2]"},
    "steps": [
        {"kernel": "count", "grid": "blocks", "block": 64, "shared": "shared", "args": ["y"]}
    ],
}


@pytest.mark.host
def test_a_cooperative_grid_fits_on_the_device(build):
    program = build(TOGETHER)
    for shared, each in (0, 32), (100_000, 2):
        assert launch_of(program, blocks=132 * each, shared=shared).cooperative
        refused = failure(
            Code.InvalidLaunchConfig, plan, program, blocks=132 * each + 1, shared=shared
        )
        assert (refused["limit"], "grid.sync" in refused["hint"]) == (132 * each, True)
    apart = TOGETHER | {"steps": [TOGETHER["steps"][0] | {"kernel": "rank"}]}
    assert not launch_of(build(apart), blocks=100_000).cooperative


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_whole_grid_synchronizes(server, mode):
    reply = server.replay(server.submit(TOGETHER), {"blocks": 5}, mode=mode)
    assert reply["outputs"]["y"] == [320, 320 * 320]
