"""Each feature of the pipeline language, through a real server."""

import base64
import struct

import numpy as np
import pytest
from safetensors.numpy import save

from gpu.pipeline.types import DTYPES, INTEGER_RANGES
from tests.harness import AXPY, problem
from tests.pipeline.kernels import EVERYTHING, increment, launch, pipeline


@pytest.fixture(params=["graph", "eager"])
def run(request, server):
    """Submits a document if it is new, and returns the outputs of a replay."""
    return lambda document, **inputs: server.replay(
        server.submit(document), inputs, mode=request.param
    )["outputs"]


def refusal(server, document, code):
    return problem(server.http.post("/v1/pipelines", json=document), code)


def test_every_kind_of_argument(run):
    source = """
        #include <cuda_fp16.h>
        struct Pair { int a; float b; };
        namespace ns {
        template <class T, int N>
        __global__ void show(T* out, const float4* quad, const void* nothing, Pair pair, bool flag,
                             char small, __half half, double real, long long large) {
            T seen[N] = {quad->w, T(!nothing), T(pair.a), pair.b, T(flag), T(small),
                         __half2float(half), real, T(large)};
            for (int i = 0; i < N; i++) out[i] = seen[i];
        }
        }"""
    pair = {"bytes": base64.b64encode(struct.pack("if", -3, 0.5)).decode()}
    args = ["out", "in[1]", None, pair, "flag", 100, "h", 0.1, "k * n << 32"]
    document = {
        "source": source,
        "inputs": {"in": "float32[n, 4]", "flag": "bool", "h": "float16", "k": "int8"},
        "outputs": {"out": "float64[9]"},
        "steps": [{"kernel": "ns::show<double, 9>", "grid": 1, "block": 1, "args": args}],
    }
    rows = {"in": [[1, 2, 3, 4], [5, 6, 7, 8]]}
    for flag, h, k in [(True, 1.5, -2), (False, -0.25, 3)]:
        expected = [8, 1, -3, 0.5, flag, 100, h, 0.1, k * 2 << 32]
        assert run(document, **rows, flag=flag, h=h, k=k) == {"out": expected}


def test_fills_of_every_type_from_literals_and_scalars(run):
    values = {n: INTEGER_RANGES[d][1] if d in INTEGER_RANGES else -1.5 for n, d in DTYPES.items()}
    values["bool"] = True
    document = {
        "inputs": {f"{name}_value": name for name in DTYPES},
        "outputs": {name: f"{name}[301]" for name in DTYPES},
        "steps": [
            *({"fill": f"{name}[1:2]", "value": value} for name, value in values.items()),
            *({"fill": f"{name}[3:-1]", "value": f"{name}_value"} for name in DTYPES),
        ],
    }
    for scalars in (values, dict.fromkeys(DTYPES, 1)):
        outputs = run(document, **{f"{name}_value": value for name, value in scalars.items()})
        assert outputs == {n: [0, values[n], 0, *[scalars[n]] * 297, 0] for n in DTYPES}


@pytest.mark.parametrize(("start", "to"), [(0, 1), (1, 0), (2, 2), (0, 3)])
def test_a_copy_may_overlap_itself(run, start, to):
    document = {
        "inputs": {"x": "int32[6]", "start": "int32", "to": "int32"},
        "outputs": {"y": "int32[6]"},
        "steps": [{"copy": "x", "to": "y"}, {"copy": "y[start:start + 3]", "to": "y[to:to + 3]"}],
    }
    expected = list(range(6))
    expected[to : to + 3] = expected[start : start + 3]
    assert run(document, x=list(range(6)), start=start, to=to) == {"y": expected}


ROWS = {
    "inputs": {"x": "int32[n, 2]", "row": "int32"},
    "outputs": {"y": "int32[2]"},
    "steps": [{"name": "pick", "copy": "x[row]", "to": "y"}],
}


def test_slice_offsets_are_patched_and_checked(server):
    name, x = server.submit(ROWS), [[1, 2], [3, 4]]
    assert server.replay(name, {"x": x, "row": 0})["outputs"] == {"y": [1, 2]}
    for row in (2, 2, -1):
        refused = problem(server.post(name, {"x": x, "row": row}), "InvalidParameter")
        assert (refused["step"], refused["field"], refused["got"]) == ("pick", "x", str(row))
    reply = server.replay(name, {"x": x, "row": 1})
    assert (reply["outputs"], reply["captured"]) == ({"y": [3, 4]}, False)


def test_a_scalar_that_cannot_be_zero_does_not_fail_the_submit(run):
    document = {"inputs": {"k": "int32"}, "outputs": {"y": "int32"}}
    assert run(document | {"steps": [{"fill": "y", "value": "12 // k"}]}, k=4) == {"y": [3]}


def test_shapes_may_use_scalars(server):
    name = server.submit(
        {
            "inputs": {"k": "int32", "x": "int32[k + 1]"},
            "outputs": {"y": "int32[k - 1]"},
            "steps": [{"copy": "x[1:k]", "to": "y"}],
        }
    )
    assert server.replay(name, {"k": 3, "x": [1, 2, 3, 4]})["outputs"] == {"y": [2, 3]}
    assert problem(server.post(name, {"k": 3, "x": [1, 2]}), "InvalidParameter")["field"] == "x"
    assert problem(server.post(name, {"k": 0, "x": [1]}), "InvalidParameter")["field"] == "y"


def test_empty_tensors(run):
    assert run(AXPY, x=[]) == {"y": []}
    copy = {"inputs": {"x": "int8[n, 3]"}, "outputs": {"y": "int8[n, 3]"}}
    assert run(copy | {"steps": [{"copy": "x", "to": "y"}]}, x=[]) == {"y": []}


COUNTDOWN = pipeline(
    {
        "name": "outer",
        "while": "left",
        "max": "most",
        "steps": [
            {"copy": "each", "to": "inner"},
            {
                "name": "inner",
                "while": "inner",
                "max": 4,
                "steps": [increment("inner", -1), increment("total", "step")],
            },
            increment("left", -1),
        ],
    },
    inputs={
        "left": "int32[1]",
        "each": "int32[1]",
        "most": {"type": "int64", "default": 2**62},
        "step": {"type": "int32", "default": 1},
    },
    buffers={"inner": "int32"},
    outputs={"total": "int32"},
)


def test_nested_loops_run_on_the_device(run):
    assert run(COUNTDOWN, left=[3], each=[4], most=3) == {"total": [12]}
    assert run(COUNTDOWN, left=[2], each=[3], step=10) == {"total": [60]}
    assert run(COUNTDOWN, left=[0], each=[3], most=0) == {"total": [0]}


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_loop_past_its_max_fails_and_ends_the_loops_around_it(server, mode):
    name = server.submit(COUNTDOWN)
    inner = server.post(name, {"left": [2**31 - 1], "each": [5]}, mode=mode)
    assert problem(inner, "LoopLimit").items() >= {"step": "inner", "limit": 4}.items()
    outer = server.post(name, {"left": [3], "each": [1], "most": 2}, mode=mode)
    assert problem(outer, "LoopLimit")["step"] == "outer"
    assert server.replay(name, {"left": [1], "each": [1]}, mode=mode)["outputs"] == {"total": [1]}


def test_loops_are_conditional_nodes(server):
    nodes = server.get(f"/v1/pipelines/{server.submit(COUNTDOWN)}/graph")["nodes"]
    assert [node["step"] for node in nodes if node["kind"] == "conditional"] == ["outer", "inner"]


@pytest.mark.parametrize(
    ("dtype", "truth"), [("bool", True), ("int16", 256), ("uint32", 2**31), ("int64", -(2**63))]
)
def test_a_flag_is_tested_at_its_whole_width(run, dtype, truth):
    then, otherwise = ([{"fill": "y[i]", "value": value}] for value in (1, 2))
    step = {"if": "flags[i]", "steps": then, "else": otherwise}
    document = {
        "inputs": {"flags": f"{dtype}[3]"},
        "outputs": {"y": "int8[3]"},
        "steps": [{"repeat": 3, "as": "i", "steps": [step]}],
    }
    assert run(document, flags=[truth, 0, truth]) == {"y": [1, 2, 1]}


def test_a_written_constant_is_fresh_in_every_replay(run):
    steps = increment("c"), {"copy": "c", "to": "y"}
    constants = {"c": {"type": "int32[2]", "fill": 5}}
    document = pipeline(*steps, constants=constants, outputs={"y": "int32[2]"})
    assert run(document) == run(document) == {"y": [6, 5]}


def test_constants_and_state_from_blobs(server, run):
    layers = np.arange(12, dtype=np.int32).reshape(3, 2, 2)
    packed = save({f"h.{i}.w": layer for i, layer in enumerate(layers)})
    keyed, raw = (server.upload(content) for content in (packed, layers.tobytes()))
    document = {
        "constants": {
            "stacked": {"blob": keyed, "key": "h.{}.w", "stack": 3},
            "plain": {"type": "int32[3, 2, 2]", "blob": raw},
        },
        "state": {"last": {"blob": keyed, "key": "h.2.w"}},
        "outputs": {"a": "int32[3, 2, 2]", "b": "int32[2, 2]", "c": "int32[2, 2]"},
        "steps": [
            {"copy": "stacked", "to": "a"},
            {"copy": "plain[1]", "to": "b"},
            {"copy": "last", "to": "c"},
        ],
    }
    assert run(document) == {"a": layers.tolist(), "b": layers[1].tolist(), "c": layers[2].tolist()}


VARIABLES = {
    "source": """
        __constant__ int taps[3] = {-1, -2, -3};
        __constant__ double gain;
        namespace ns { __device__ int base = 100; }
        __device__ int calls = 10;
        __global__ void call() { calls += ns::base++; }
        __global__ void report(double* y) {
            static int runs;
            y[0] = calls, y[1] = ++runs, y[2] = gain, y[3] = taps[0], y[4] = taps[2];
        }""",
    "inputs": {"x": "int32[n]", "g": "float64"},
    "constants": {"seven": {"type": "int32", "data": 7}},
    "symbols": {"taps": "x", "gain": "g", "ns::base": "seven"},
    "outputs": {"y": "float64[5]"},
    "steps": [
        {"repeat": 2, "steps": [{"kernel": "call", "grid": 1, "block": 1}]},
        {"kernel": "report", "grid": 1, "block": 1, "args": ["y"]},
    ],
}


def test_module_variables_order_steps_and_start_afresh(run):
    assert run(VARIABLES, x=[1, 2, 3], g=0.1) == {"y": [25, 1, 0.1, 1, 3]}
    assert run(VARIABLES, x=[4], g=0.2) == {"y": [25, 1, 0.2, 4, -3]}
    assert run(VARIABLES, x=[5], g=0.3) == {"y": [25, 1, 0.3, 5, -3]}


def test_a_symbol_must_have_room(server):
    response = server.post(server.submit(VARIABLES), {"x": [1, 2, 3, 4], "g": 0})
    assert problem(response, "InvalidParameter")["expected"] == "at most 12"
    narrow = VARIABLES | {"inputs": {"x": "int32[n]", "g": "float32"}}
    assert refusal(server, narrow, "InvalidParameter")["field"] == "g"


def test_state_warm_and_defaults(server):
    name = server.submit(EVERYTHING)
    for count in (8, 9):
        reply = server.replay(name)
        assert reply["outputs"] == {"y": [5, 8, 0], "wide": [0, 0.5, 0.5, 0.5]}
        assert not reply["captured"]
        assert server.get(f"/v1/pipelines/{name}/state")["state"] == {"count": [count]}


def test_headers_defines_and_dynamic_shared_memory(run):
    document = {
        "source": [
            '#include "lib/flip.cuh"',
            "__global__ void reverse(const int* x, int* y) {",
            "    extern __shared__ int staged[];",
            "    staged[FAR + flip(threadIdx.x)] = SCALED(x[threadIdx.x]);",
            "    __syncthreads();",
            "    y[threadIdx.x] = staged[FAR + threadIdx.x];",
            "}",
        ],
        "headers": {"lib/flip.cuh": "__device__ int flip(int i) { return blockDim.x - 1 - i; }"},
        "defines": {"FAR": 16384, "SCALED(v)": "2 * (v)"},
        "options": ["--use_fast_math"],
        "inputs": {"x": "int32[n]"},
        "outputs": {"y": "int32[n]"},
        "steps": [launch("reverse", "x", "y", threads="n", block="n", shared="4 * (16384 + n)")],
    }
    assert run(document, x=[1, 2, 3]) == {"y": [6, 4, 2]}


PTX = """
.version 8.0
.target sm_75
.address_size 64
.visible .entry put(.param .u64 target, .param .s32 whole, .param .f32 real) {
    .reg .b64 %address;
    .reg .s32 %whole, %rounded;
    .reg .f32 %real;
    ld.param.u64 %address, [target];
    ld.param.s32 %whole, [whole];
    ld.param.f32 %real, [real];
    cvt.rzi.s32.f32 %rounded, %real;
    add.s32 %whole, %whole, %rounded;
    st.s32 [%address], %whole;
    ret;
}
"""


def putting(*args, kernel="put"):
    step = {"kernel": kernel, "grid": 1, "block": 1, "args": list(args)}
    inputs = {"k": "int32", "d": {"type": "float64", "default": 0}}
    return {"ptx": PTX, "inputs": inputs, "outputs": {"y": "int32"}, "steps": [step]}


def test_ptx_alone_and_beside_source(run):
    alone = putting("y", "k", 2.5)
    assert run(alone, k=-7) == {"y": [-5]}
    assert run(putting("y", 1, 2), k=0) == {"y": [3]}  # Many JSON writers spell 2.0 as 2.
    assert run(alone | pipeline(*alone["steps"], increment("y")), k=1) == {"y": [4]}


def test_ptx_is_checked_for_names_counts_and_sizes(server):
    missing = refusal(server, putting("y", 0, 0.0, kernel="putt"), "KernelNotFound")
    assert (missing["kernels"], missing["step"]) == (["put"], "/steps/0")
    for args in [("y", 0), ("y", "y", 0.0), ("y", 2**32, 0.0), ("y", "d", 0.0)]:
        assert refusal(server, putting(*args), "InvalidParameter")["step"] == "/steps/0"


def test_an_unknown_kernel_names_its_step(server):
    document = AXPY | {"steps": [AXPY["steps"][0] | {"kernel": "axpi", "name": "typo"}]}
    missing = refusal(server, document, "KernelNotFound")
    assert (missing["kernel"], missing["kernels"], missing["step"]) == ("axpi", ["axpy"], "typo")


@pytest.mark.software
def test_a_write_to_what_was_declared_read_is_a_fault(serve):
    server = serve()
    document = pipeline(increment("x") | {"reads": ["x"]}, inputs={"x": "int32[1]"})
    assert problem(server.post(server.submit(document), {"x": [1]}), "GraphLaunch")["field"] == "x"
