"""Which pipelines may have `batch`."""

import pytest

from gpu.errors import Code
from tests.pipeline.test_program import failure

pytestmark = pytest.mark.host

SOURCE = """
__device__ int calls;
__constant__ float table[8];
__global__ void rows(const float* x, float* y) {}
__global__ void counts() { calls++; }
struct Boxed { int n; };
__global__ void sized(int n, float* y) {}
__global__ void boxed(Boxed n, float* y) {}
__global__ void paired(int2 n, float* y) {}"""
COPY = {"copy": "x", "to": "y"}
BATCHED = {
    "batch": {"dim": "b", "max": 8},
    "source": SOURCE,
    "inputs": {"x": "float32[b, 4]", "w": "float32[4]"},
    "outputs": {"y": "float32[b, 2, 2]"},
    "buffers": {"error": "float32", "go": "bool", "turned": "float32[4, b]"},
    "steps": [COPY],
}


def looping_on(tensor):
    return [
        {"kernel": "rows", "grid": 1, "args": [tensor, "error"]},
        {"compute": "y = reshape(x, (b, 2, 2))\ngo = (\n  error > 1)"},
        {"while": "go", "steps": [{"fill": "go", "value": False}]},
    ]


@pytest.mark.parametrize("steps", [[COPY, {"fill": "turned[1]", "value": 1}], looping_on("w")])
def test_rows_that_stay_apart_are_accepted(build, steps):
    assert build(BATCHED | {"steps": steps}).batch == ("b", 8)


@pytest.mark.parametrize(
    ("change", "pointer"),
    [
        ({"batch": {"dim": "n", "max": 8}}, "/batch/dim"),
        ({"batch": {"dim": "b", "max": 0}}, "/batch/max"),
        ({"batch": {"dim": "b"}}, "/batch"),
        ({"state": {"seen": "int32"}}, "/state"),
        ({"outputs": {"y": "float32[4 * b]"}}, "/outputs/y"),
        ({"outputs": BATCHED["outputs"] | {"z": "float32"}}, "/outputs/z"),
        ({"inputs": BATCHED["inputs"] | {"w": "float32[b, b]"}}, "/inputs/w"),
        ({"symbols": {"table": "x"}}, "/symbols/table"),
        ({"steps": [COPY, {"kernel": "counts", "grid": 1}]}, "/steps/1"),
        ({"steps": [{"repeat": "b", "steps": [COPY]}]}, "/steps/0"),
        ({"steps": [{"copy": "w", "to": "y[0]"}]}, "/steps/0"),
        ({"steps": [{"fill": "y", "value": "b"}]}, "/steps/0"),
        ({"steps": [COPY, {"copy": "x", "to": "turned"}]}, "/steps/1"),
        ({"steps": looping_on("x")}, "/steps/2"),
    ],
)
def test_what_would_mix_requests_is_refused(build, change, pointer):
    assert failure(Code.Validation, build, BATCHED | change)["errors"][0]["pointer"] == pointer


@pytest.mark.parametrize(
    "step",
    [
        lambda n: {"kernel": "sized", "args": [n, "error"]},
        lambda n: {"kernel": "sized", "args": [{"int32": n}, "error"]},
        lambda n: {"kernel": "boxed", "args": [{"struct": [{"int32": n}]}, "error"]},
        lambda n: {"kernel": "paired", "args": [[1, n], "error"]},
        lambda n: {"kernel": "sized", "args": [1, "error"], "shared": n},
    ],
    ids=["plain", "typed", "struct", "vector", "shared"],
)
def test_a_decision_may_not_follow_the_dim_however_a_kernel_gets_it(build, step):
    def given(n):
        return BATCHED | {"steps": [step(n) | {"grid": 1}, *looping_on("w")[1:]]}

    assert build(given(4)).batch == ("b", 8)
    assert failure(Code.Validation, build, given("b"))["errors"][0]["pointer"] == "/steps/2"
