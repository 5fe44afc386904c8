"""Code from elsewhere: several modules, cubins, PTX with C++ names, and overloads."""

import hashlib

import pytest
from cuda.bindings import nvfatbin

from gpu.build import build
from gpu.compiler.binary import Cubin, Source
from gpu.driver.interface import DeviceInfo
from gpu.errors import Code, Failure
from tests.harness import problem

SCALE = """
__constant__ float bias;
__device__ int calls;
namespace ns {
template <int N> __global__ void apply(const float* x, float* y, float gain) {
    __shared__ float tile[N];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    y[threadIdx.x] = tile[N - 1 - threadIdx.x] * gain + bias + atomicAdd(&calls, 0);
    if (threadIdx.x == 1) calls = 0;
}
}"""
APPLY = "ns::apply<2>"


def document(*steps, **members):
    return {
        "inputs": {"x": "float32[2]"},
        "outputs": {"y": "float32[2]"},
        "steps": [{"grid": 1, "block": 2, **step} for step in steps],
        **members,
    }


def result(server, document):
    return server.replay(server.submit(document), {"x": [1, 2]})["outputs"]["y"]


def refusal(server, document, code):
    return problem(server.http.post("/v1/pipelines", json=document), code)


def adding(amount, name="add"):
    return f"__global__ void {name}(float* y) {{ y[threadIdx.x] += {amount}; }}"


@pytest.fixture(scope="module")
def scale(compiler):
    return compiler.compile(Source(SCALE, (APPLY,)), 80), compiler.compile(
        Source(SCALE, (APPLY,)), 90
    )


def fatbin(*options, ptx=None, cubins=()):
    handle = nvfatbin.create(list(options), len(options))
    if ptx:
        nvfatbin.add_ptx(handle, ptx.encode() + b"\0", len(ptx) + 1, "80", "k", "")
    for arch, cubin in cubins:
        nvfatbin.add_cubin(handle, cubin, len(cubin), arch, "k")
    nvfatbin.get(handle, data := bytearray(nvfatbin.size(handle)))
    nvfatbin.destroy(handle)
    return bytes(data)


def test_a_step_names_its_module_only_where_it_must(server, scale):
    modules = {
        "ten": {"source": adding("N"), "defines": {"N": 10}},
        "hundred": {"source": adding(100) + adding(1000, "more")},
        "compiled": {"ptx": scale[0].ptx},
    }
    first = {"kernel": APPLY, "args": ["x", "y", 2.0]}
    add = {"kernel": "add", "args": ["y"]}
    steps = first, add | {"module": "ten"}, add | {"module": "hundred"}, add | {"kernel": "more"}
    assert result(server, document(*steps, modules=modules)) == [1114, 1112]
    assert result(server, document(add, modules=modules, source=adding(1))) == [1, 1]

    [error] = refusal(server, document(add, modules=modules), "Validation")["errors"]
    assert (error["pointer"], "ten and hundred" in error["detail"]) == ("/steps/0/kernel", True)
    missing = refusal(server, document(add | {"kernel": "mor"}, modules=modules), "KernelNotFound")
    assert missing["kernels"] == ["add", "more", APPLY]
    wrong = refusal(server, document(add | {"module": "tne"}, modules=modules), "Validation")
    assert "did you mean 'ten'" in wrong["detail"]


def test_each_module_has_its_own_variables_and_file(server):
    source = "__constant__ float c;" + adding("c")
    modules = {"a": {"source": source, "symbols": {"c": "one"}}, "b": {"source": source}}
    steps = [{"kernel": "add", "module": name, "args": ["y"]} for name in "ab"]
    constants = {"one": {"type": "float32", "fill": 1}}
    assert result(server, document(*steps, modules=modules, constants=constants)) == [1, 1]
    modules["b"] = {"source": "\n" + adding("c")}
    failure = refusal(
        server, document(*steps, modules=modules, constants=constants), "NvrtcCompilation"
    )
    assert (failure["module"], failure["detail"][:7]) == ("b", "b.cu:2:")


@pytest.mark.parametrize(
    "options", [["-compress=false"], ["-compress-all"], ["-compress-all", "-compress-mode=speed"]]
)
def test_a_fatbin_runs(server, scale, options):
    data = fatbin(
        *options, ptx=scale[0].ptx, cubins=[("80", scale[0].cubin), ("90a", scale[1].cubin)]
    )
    step = {"kernel": APPLY, "args": ["x", "y", 3.0]}
    members = {"constants": {"half": {"type": "float32", "fill": 0.5}}, "symbols": {"bias": "half"}}
    modules = {"c": {"cubin": server.upload(data)}}
    assert result(server, document(step, modules=modules, **members)) == [6.5, 3.5]


@pytest.mark.host
def test_machine_code_is_taken_as_it_is(compiler, scale):
    ampere, hopper = scale
    for built, arch in (ampere, 86), (hopper, 90):
        binary = compiler.compile(Cubin(built.cubin, (APPLY,), ("bias",)), arch)
        kernel, known = binary.kernels[APPLY], built.kernels[APPLY]
        assert (binary.cubin, binary.ptx, kernel.waits) == (built.cubin, "", False)
        assert [parameter.size for parameter in kernel.parameters] == [8, 8, 4]
        assert (kernel.registers, kernel.static_shared, kernel.writes) == (
            known.registers,
            8,
            {"calls"},
        )
        assert binary.variables["bias"].size == 4
    both = fatbin(ptx=ampere.ptx, cubins=[("80", ampere.cubin)])
    assert compiler.compile(Cubin(both, (APPLY,)), 80).cubin == ampere.cubin
    assert compiler.compile(Cubin(both, (APPLY,)), 90).kernels[APPLY].waits


@pytest.mark.host
def test_what_is_wrong_with_a_cubin_is_said(compiler, scale, tmp_path):
    def code(data, kind="cuda", stored=None):
        (tmp_path / "blob").write_bytes(stored or data)
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        with pytest.raises(Failure) as raised:
            build(
                document({"kernel": APPLY, "args": ["x", "y", 1.0]}, cubin=digest),
                compile=compiler.compile,
                device=DeviceInfo(kind, 0, "", "", None, 1 << 30),
                blob_path=lambda _: tmp_path / "blob",
                max_nodes=10,
                max_depth=1,
            )
        return raised.value.code

    cubin, packed = scale[1].cubin, fatbin("-compress-all", ptx=scale[0].ptx)
    assert code(scale[0].cubin) is Code.InvalidTarget
    assert code(cubin, "software") is Code.NotSupported
    assert code(cubin, stored=cubin[:-1] + b"x") is Code.Io
    for damaged in (
        b"",
        b"text" * 9,
        cubin[:900],
        packed[:200],
        packed[:120] + bytes(len(packed) - 120),
    ):
        assert code(damaged) is Code.InvalidParameter


def test_a_signature_gives_ptx_its_types(server, scale):
    step = {
        "kernel": APPLY,
        "args": ["x", "y", 2],
        "signature": "const float* x, float*, float gain",
    }
    assert result(server, document(step, ptx=scale[0].ptx)) == [4, 2]
    for signature, field in [
        ("const double*, float*, float", "x"),
        ("const float*, float*", "signature"),
        ("const float*, float*, int", "signature"),
        ("const float*, float*, double", "signature"),
    ]:
        wrong = document(step | {"signature": signature}, ptx=scale[0].ptx)
        assert refusal(server, wrong, "InvalidParameter")["field"] == field
    wrong = document(step | {"signature": ["flaot*"]}, ptx=scale[0].ptx)
    assert "'flaot*' is not a type" in refusal(server, wrong, "Validation")["detail"]


OVERLOADS = """
__global__ void put(int* y, int v) { y[threadIdx.x] = -1; }
__global__ void put(float* y, int v) { y[threadIdx.x] = 1; }
__global__ void put(float* y, long v) { y[threadIdx.x] = 2; }
static __global__ void put(float* y, float v) { y[threadIdx.x] = 3; }
__global__ void put(float* y, double v) { y[threadIdx.x] = 4; }
template <class T> __global__ void put(T* y) { y[threadIdx.x] = 5; }
template <class T> __global__ void put(T* y, const T* x) { y[threadIdx.x] = 6; }
void put(float* y, char) { put<<<1, 2>>>(y, 1); }"""


@pytest.mark.parametrize(
    ("step", "chosen"),
    [
        ({"args": ["y", 7]}, 1),
        ({"args": ["y", {"int64": 7}]}, 2),
        ({"args": ["y", {"float32": 7}]}, 3),
        ({"args": ["y", 0.5], "signature": "float*, double"}, 4),
        ({"kernel": "put<float>", "args": ["y", "x"]}, 6),
    ],
)
def test_an_overload_is_chosen_by_its_arguments(server, step, chosen):
    assert result(server, document({"kernel": "put"} | step, source=OVERLOADS)) == [chosen] * 2


@pytest.mark.parametrize(("args", "words"), [(["y", 0.5], "fit each of"), (["y"], "fit none of")])
def test_overloads_that_cannot_be_told_apart_are_listed(server, args, words):
    failure = refusal(
        server, document({"kernel": "put", "args": args}, source=OVERLOADS), "InvalidParameter"
    )
    assert words in failure["detail"]
    assert "put(float*, float) and put(float*, double)" in failure["detail"]


@pytest.mark.parametrize(
    "declaration",
    [
        "__managed__ float c[2];",
        "__constant__ const float c[2] = {7, 7};",
        "static constexpr float c[2] = {7, 7};",
    ],
)
def test_symbols_fills_any_variable(server, declaration):
    source = declaration + "__global__ void k(float* y) { y[0] = c[0]; y[1] = c[1]; }"
    filled = document({"kernel": "k", "args": ["y"]}, source=source, symbols={"c": "x"})
    assert result(server, filled) == [1, 2]


def test_symbols_cannot_fill_what_the_compiler_needs(server):
    source = """__device__ const int n = 2;
        __global__ void k(float* y) { __shared__ float tile[n]; *y = tile[0] = n; }"""
    constants = {"size": {"type": "int32", "fill": 3}}
    step = {"kernel": "k", "args": ["y"]}
    filled = document(step, source=source, symbols={"n": "size"}, constants=constants)
    assert "compile-time constant" in refusal(server, filled, "InvalidParameter")["detail"]


def test_a_cupy_kernel_takes_complex_numbers_as_pairs(server):
    source = """#include <cupy/complex.cuh>
        extern "C" __global__ void turn(const complex<float>* x, complex<float>* y,
                                        complex<float> by) {
            *y = conj(*x) * by + real(exp(complex<float>(0, 0)));
        }"""
    turn = document({"kernel": "turn", "args": ["x", "y", [0, 1]]}, source=source)
    assert result(server, turn) == [3, 1]
    doubles = turn | {"inputs": {"x": "float64[2]"}}
    assert refusal(server, doubles, "InvalidParameter")["expected"] == "a tensor of float32"


@pytest.mark.software
def test_only_a_launched_kernel_can_be_unsupported(server):
    source = f"""{adding(1)}
        __device__ __noinline__ float fetch(cudaTextureObject_t t) {{
            return tex1Dfetch<float>(t, 0);
        }}
        __global__ void samples(float* y, cudaTextureObject_t t) {{ *y = fetch(t); }}"""
    assert result(server, document({"kernel": "add", "args": ["y"]}, source=source)) == [1, 1]
    sampling = document({"kernel": "samples", "args": ["y", 0]}, source=source)
    failure = refusal(server, sampling, "NotSupported")
    assert [failure[key] for key in ("file", "line", "kernel")] == ["source.cu", 3, "samples"]
    assert "PTX" not in failure["detail"]
