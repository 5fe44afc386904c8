"""What is checked against real signatures, and what plans hold. No device is needed."""

import base64
import pickle
import struct

import pytest

from gpu.errors import Code, Failure
from gpu.pipeline.plan import Copy, Fill, Home, Launch
from tests.harness import AXPY
from tests.pipeline.kernels import EVERYTHING, increment, launch, pipeline

pytestmark = pytest.mark.host


def plan(program, **given):
    values = program.placeholders(given)
    return program.plan(values, program.layout(values))


def key(program, **given):
    return program.layout(program.placeholders(given)).key


def failure(code, call, *args, **keywords):
    with pytest.raises(Failure) as raised:
        call(*args, **keywords)
    assert raised.value.code is code, raised.value
    return raised.value.problem()


TAKES = """
#include <cuda_fp16.h>
struct Pair { int a; float b; };
__global__ void takes(const float* floats, float4* quads, __half2* halves, char* text, void* any,
                      int small, unsigned long long large, float real, bool flag, Pair pair) {}
__global__ void __launch_bounds__(64) bounded() {}
__global__ void tiled(float* out) {
    __shared__ float tile[1024];
    tile[threadIdx.x] = threadIdx.x;
    __syncthreads();
    *out = tile[1];
}
__global__ void hungry(volatile float* x) {
    float kept[100];
    #pragma unroll
    for (int i = 0; i < 100; i++) kept[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 100; i++) x[i] = kept[99 - i];
}
"""
PAIR = {"bytes": base64.b64encode(struct.pack("if", 1, 2)).decode()}
GOOD = ["f", "f[4:]", "h", "b", "h", -1, 2**64 - 1, 3, True, PAIR]


def calling(kernel, args=(), **sizes):
    others = {"takes": GOOD, "bounded": [], "tiled": ["f"], "hungry": ["f"]}
    unused = [{"kernel": k, "grid": 1, "block": 1, "args": a} for k, a in others.items()]
    return {
        "source": TAKES,
        "inputs": {"f": "float32[n]", "h": "float16[8]", "b": "uint8[8]"}
        | {"a": "float32", "k": "int64"},
        "steps": [
            {"name": "it", "kernel": kernel, "grid": 1, "args": list(args), **sizes},
            {"repeat": 0, "steps": unused},
        ],
    }


def with_argument(index, argument):
    return calling("takes", [*GOOD[:index], argument, *GOOD[index + 1 :]])


def test_arguments_are_encoded_as_their_parameters_types(build):
    op = plan(build(calling("takes", GOOD)), n=8).nodes[-1].op
    assert op.args[1] == (Home.LANE, "f", 16)
    assert b"".join(op.args[5:]) == struct.pack("<iQf?if", -1, 2**64 - 1, 3, True, 1, 2)


@pytest.mark.parametrize(
    ("index", "argument", "field"),
    [
        (0, "h", "h"),
        (0, 1, "args[0]"),
        (0, "a", "a"),
        (0, PAIR, "args[0]"),
        (1, "f[1:]", "f"),
        (2, "h[8]", "h"),
        (3, "f", "f"),
        (5, "f", "f"),
        (5, "a", "a"),
        (5, 1.5, "args[5]"),
        (5, 2**31, "args[5]"),
        (5, None, "args[5]"),
        (5, PAIR, "args[5]"),
        (6, -1, "args[6]"),
        (7, 1e39, "args[7]"),
        (7, True, "args[7]"),
        (8, 2, "args[8]"),
        (9, 0, "args[9]"),
    ],
)
def test_an_argument_that_can_never_fit_is_refused_at_submit(build, index, argument, field):
    problem = failure(Code.InvalidParameter, build, with_argument(index, argument))
    assert (problem["step"], problem["field"]) == ("it", field)


def test_a_wrong_count_of_arguments_shows_the_signature(build):
    problem = failure(Code.InvalidParameter, build, calling("tiled"))
    assert "tiled(float*) takes 1" in problem["detail"]


@pytest.mark.parametrize(
    ("index", "argument", "good", "bad"),
    [(5, "k", 2**31 - 1, 2**31), (0, "f[k]", 7, 8), (0, "f[k]", 0, -1), (1, "f[k:]", 4, 2)],
)
def test_a_patch_is_checked_like_a_capture(build, index, argument, good, bad):
    program = build(with_argument(index, argument))
    node = plan(program, n=8, k=4).nodes[-1]
    assert (program.structural, node.scalars) == ((), {"k"})
    assert node.rebind({"k": good}) == plan(program, n=8, k=good).nodes[-1].op
    assert failure(Code.InvalidParameter, node.rebind, {"k": bad})["step"] == "it"


def test_a_patch_also_checks_a_step_that_has_nothing_to_do(build):
    steps = {"fill": "empty[k]", "value": 1}, {"fill": "y", "value": 1}
    sections = {"inputs": {"k": "int32"}, "outputs": {"y": "int32", "empty": "int32[4, 0]"}}
    [node] = [node for node in plan(build(pipeline(*steps, **sections))).nodes if node.scalars]
    assert node.rebind({"k": 3}) == node.op
    assert failure(Code.InvalidParameter, node.rebind, {"k": 4})["step"] == "/steps/0"


@pytest.mark.parametrize(
    ("kernel", "args", "sizes", "limit"),
    [
        ("tiled", ["f"], {"block": [32, 33]}, 1024),
        ("tiled", ["f"], {"block": [1, 1, 65]}, 64),
        ("tiled", ["f"], {"grid": [1, 65536]}, 65535),
        ("tiled", ["f"], {"grid": "n", "shared": 232448 - 4095}, 232448),
        ("bounded", [], {"grid": "n"}, 64),
    ],
)
def test_fixed_launch_sizes_are_checked_at_submit(build, kernel, args, sizes, limit):
    problem = failure(Code.InvalidLaunchConfig, build, calling(kernel, args, **sizes))
    assert (problem["step"], problem["kernel"], problem["limit"]) == ("it", kernel, limit)


def test_open_launch_sizes_are_checked_for_each_request(build):
    program = build(calling("hungry", ["f"], block="n"))
    assert key(program, n=256)
    assert failure(Code.RegisterAllocation, key, program, n=1024)["registers"] > 64
    assert failure(Code.InvalidLaunchConfig, key, program, n=1025)["got"] == 1025


def test_a_simple_pipeline_is_a_short_graph(build):
    nodes = plan(pickle.loads(pickle.dumps(build(AXPY))), n=4).nodes
    assert [(type(node.op), node.after) for node in nodes] == [
        (Copy, ()),
        (Fill, ()),
        (Launch, (0, 1)),
        (Copy, (2,)),
    ]


@pytest.mark.parametrize(
    ("first", "zeroed"),
    [
        ({"fill": "y", "value": 1}, False),
        ({"copy": "x", "to": "y"}, False),
        ({"copy": "x", "to": "y[0:n]"}, False),
        ({"fill": "y[1:]", "value": 1}, True),
        ({"copy": "y", "to": "y"}, True),
        ({"repeat": 0, "steps": [{"fill": "y", "value": 1}]}, True),
        ({"if": "x[0]", "steps": [{"fill": "y", "value": 1}]}, True),
        (launch("affine", "x", "y", 1, 0, "n"), True),
    ],
)
def test_zeroing_is_skipped_only_for_a_sure_and_whole_overwrite(build, first, zeroed):
    program = build(pipeline(first, inputs={"x": "int32[n]"}, outputs={"y": "int32[n]"}))
    nodes = plan(program, n=4).nodes
    assert any(isinstance(node.op, Fill) and node.step is None for node in nodes) == zeroed


def test_only_a_constant_that_may_be_written_is_copied(build):
    constants = {name: {"type": "int32", "fill": 1} for name in "ab"}
    program = build(pipeline(launch("affine", "a", "b", 1, 0, 1), constants=constants))
    assert plan(program).tensors == {"b": 4}


def test_reads_and_writes_overrule_the_signature(build):
    def waits(**listed):
        steps = [launch("affine", "x", "y", 1, 0, 1, **listed)] * 2
        nodes = plan(build(pipeline(*steps, state={"x": "int32", "y": "int32"}))).nodes
        return bool(nodes[1].after), nodes[1].op.read_only

    assert waits() == (True, (0,))
    assert waits(reads=["y"]) == (False, (0, 1))
    assert waits(reads=["y"], writes=["x"]) == (True, (1,))


def test_the_key_changes_only_with_shapes_launch_sizes_and_counts(build):
    names = ("size", "threads", "rounds", "length", "offset", "value")
    program = build(
        pipeline(
            launch("affine", "y[offset]", "y", "value", 0, 1, threads="threads"),
            {"repeat": "rounds", "steps": [{"fill": "y[offset:offset + length]", "value": 1}]},
            inputs={name: {"type": "int32", "default": 2} for name in names},
            outputs={"y": "int32[size + 8]"},
        )
    )
    assert program.structural == names[:4]
    assert key(program) == key(program, threads=256, offset=3, value=9)
    changes = {}, {"size": 3}, {"threads": 257}, {"threads": 0}, {"rounds": 3}, {"length": 3}
    assert len({key(program, **change) for change in changes}) == len(changes)


def test_a_size_that_varies_by_round_is_in_the_key(build):
    step = launch("affine", "y", "y", 1, 0, 1, threads="k * i")
    program = build(
        pipeline(
            {"repeat": 3, "as": "i", "steps": [step]}, inputs={"k": "int32"}, outputs={"y": "int32"}
        )
    )
    assert key(program, k=1) == key(program, k=128) != key(program, k=129)


@pytest.mark.parametrize(
    "loop",
    [
        {"repeat": "1 << 200", "steps": []},
        {"repeat": 11, "steps": [increment("y")] * 10},
        {"repeat": 50, "steps": [{"repeat": 50, "steps": []}]},
        {"repeat": 50, "steps": [{"repeat": 0, "steps": []}] * 3},
        {"repeat": 50, "as": "i", "steps": [{"repeat": "i", "steps": [increment("y")]}]},
        {"if": "y", "steps": [{"repeat": 101, "steps": [increment("y")]}]},
    ],
)
def test_too_many_nodes_are_refused_before_unrolling(build, loop):
    program = build(pipeline(loop, state={"y": "int32"}), max_nodes=100)
    assert failure(Code.TooLarge, key, program)["limit"] == 100


def test_exactly_the_most_nodes_are_allowed(build):
    loop = {"repeat": 100, "steps": [{"fill": "y", "value": 1}]}
    document = {"state": {"y": "int32"}, "steps": [loop]}
    assert len(plan(build(document, max_nodes=100)).nodes) == 100


@pytest.mark.parametrize(
    ("steps", "pointers"),
    [
        ([launch("affine", "y", "flag", 1, 0, 1)], ["/outputs/y"]),
        ([{"while": "flag", "steps": []}], ["/outputs/y", "/steps/0/while"]),
        ([increment("y"), {"if": "real", "steps": []}], ["/steps/1/if"]),
        ([{"copy": "real", "to": "y"}], ["/steps/0"]),
    ],
)
def test_problems_that_need_the_signatures(build, steps, pointers):
    sections = {"inputs": {"real": "float32[1]"}, "outputs": {"y": "int32"}}
    problem = failure(
        Code.Validation, build, pipeline(*steps, **sections, buffers={"flag": "int32"})
    )
    assert [error["pointer"] for error in problem["errors"]] == pointers


def test_dims_are_read_and_every_other_size_is_checked(build):
    inputs = {"starts": "int32[n + 1]", "x": "int32[n, m]", "y": "int32[m, 3]"}
    read = build({"inputs": inputs, "steps": []}).read_dims
    good = {"starts": (3,), "x": (2, 5), "y": (5, 3)}
    assert read(good) == {"n": 2, "m": 5}
    assert read({"starts": (1,), "x": (0,), "y": (5, 3)}) == {"n": 0, "m": 5}
    assert read({"starts": (1,), "x": (0,), "y": (0,)}) == {"n": 0, "m": 0}
    for name, shape in [("starts", (2,)), ("y", (4, 3)), ("y", (5, 2)), ("y", (15,)), ("x", ())]:
        assert failure(Code.InvalidParameter, read, good | {name: shape})["field"] == name


def test_scalars_are_held_to_their_bounds(build):
    program = build(EVERYTHING)
    assert program.check_scalars({"k": 4}) == (0.5, 4)
    assert struct.calcsize(program.scalar_format) == 16
    for wrong in (5, -1, 0.5, "1", [1]):
        assert failure(Code.InvalidParameter, program.check_scalars, {"k": wrong})["field"] == "k"


def test_placeholders_guess_only_what_the_graph_does_not_depend_on(build):
    inputs = {"x": "int32[n]", "size": "int32", "low": {"type": "int32", "min": 3}}
    fill = build({"inputs": inputs, "buffers": {"b": "int8[size]"}, "steps": []}).placeholders
    assert fill({"n": 1, "size": 2}) == {"n": 1, "size": 2, "low": 3}
    for given, field in [({"n": 1}, "size"), ({"size": 1}, "n"), ({"sise": 1}, "sise")]:
        assert failure(Code.InvalidParameter, fill, given)["field"] == field


FILLED = """
namespace filter { __constant__ float taps[2][2]; }
__constant__ float gain;
__device__ float4 quad;
__device__ struct { int a; float b; } pair;
__device__ union { int a; float b; } either;
template <int N> __global__ void tiled(float* out) {
    __shared__ float tile[N];
    tile[threadIdx.x] = filter::taps[1][1] * gain + quad.x + pair.b;
    __syncthreads();
    *out = tile[1];
}
"""


def filling(floats=12288, **declared):
    inputs = {"taps": "float32[4]", "gain": "float32", "quad": "float32[4]", "pair": "uint8[8]"}
    return {
        "source": FILLED,
        "inputs": inputs | declared,
        "symbols": {"filter::taps": "taps", "gain": "gain", "quad": "quad", "pair": "pair"}
        | {"either": "gain"},
        "outputs": {"y": "float32"},
        "steps": [{"kernel": f"tiled<{floats}>", "grid": 1, "args": ["y"]}],
    }


@pytest.mark.parametrize(
    ("name", "declared"),
    [("taps", "int32[4]"), ("taps", "float64[2]"), ("gain", "int32"), ("quad", "uint8[16]")],
)
def test_a_variable_is_filled_only_with_its_own_element_type(build, name, declared):
    assert len(build(filling()).variables) == 5
    assert failure(Code.InvalidParameter, build, filling(**{name: declared}))["field"] == name


def test_static_shared_memory_past_48_kib_is_refused_at_submit(build):
    problem = failure(Code.InvalidLaunchConfig, build, filling(floats=12289))
    assert (problem["limit"], problem["got"]) == (49152, 49156)
    assert "extern __shared__" in problem["hint"]


def test_a_node_knows_its_turn_of_each_repeat(build):
    inner = {"name": "inner", "repeat": 2, "steps": [{"fill": "y", "value": 1}]}
    steps = {"repeat": 2, "steps": [inner]}, {"fill": "y", "value": 2}
    nodes = plan(build(pipeline(*steps, outputs={"y": "int32"}))).nodes
    turns = [(("/steps/0", i), ("inner", j)) for i in range(2) for j in range(2)]
    assert [node.rounds for node in nodes] == [*turns, (), ()]
