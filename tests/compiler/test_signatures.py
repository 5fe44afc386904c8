import pytest

from gpu.compiler.binary import Source
from gpu.errors import Code, Failure

pytestmark = pytest.mark.host

# Declared type: size, is a pointer, points to const, dtype, lanes, alignment.
PARAMETERS = {
    "bool": (1, False, False, "bool", 1, 1),
    "char": (1, False, False, "char", 1, 1),
    "int8_t": (1, False, False, "int8", 1, 1),
    "const uint16_t": (2, False, False, "uint16", 1, 1),
    "size_t": (8, False, False, "uint64", 1, 1),
    "int64_t": (8, False, False, "int64", 1, 1),
    "real": (8, False, False, "float64", 1, 1),
    "__half": (2, False, False, "float16", 1, 1),
    "Mode": (2, False, False, "int16", 1, 1),
    "int3": (12, False, False, "int32", 3, 1),
    "Pair<int, double>": (16, False, False, None, 1, 1),
    "float*": (8, True, False, "float32", 1, 4),
    "float* const": (8, True, False, "float32", 1, 4),
    "const float* __restrict__": (8, True, True, "float32", 1, 4),
    "volatile unsigned*": (8, True, False, "uint32", 1, 4),
    "const volatile int*": (8, True, True, "int32", 1, 4),
    "const float4*": (8, True, True, "float32", 4, 16),
    "uchar3*": (8, True, False, "uint8", 3, 1),
    "__half2*": (8, True, False, "float16", 2, 4),
    "__nv_bfloat16*": (8, True, False, "bfloat16", 1, 2),
    "__nv_bfloat162*": (8, True, False, "bfloat16", 2, 4),
    "const Row*": (8, True, True, "float32", 1, 4),
    "const Mode*": (8, True, True, "int16", 1, 2),
    "const void*": (8, True, True, None, 1, 1),
    "Pair<int, double>*": (8, True, False, None, 1, 8),
    "Undefined*": (8, True, False, None, 1, 1),
    "const cuda::std::complex<float>*": (8, True, True, "float32", 2, 8),
    "dim3": (12, False, False, "uint32", 3, 1),
    "const float**": (8, True, False, "uint64", 1, 8),
}

TYPES = """
#include <complex>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef double real;
typedef float Row[4];
enum class Mode : short { fast };
template <class A, class B> struct Pair { A a; B b; };
struct Undefined;
"""

NAMED = """
namespace ns {
template <class T, int N> __global__ void __launch_bounds__(N) reverse(const T* x, T* y) {
    __shared__ T tile[N];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    y[threadIdx.x] = tile[N - 1 - threadIdx.x];
}
}
extern "C" __global__ void plain(const int* x) {}
namespace { __global__ void hidden() {} }
__global__ void twice(int) {}
__global__ void twice(float) {}
__device__ void helper() {}
"""


def test_parameters_have_their_real_types(compiler):
    kernels = {f"k{i}": declared for i, declared in enumerate(PARAMETERS)}
    text = TYPES + "".join(f"__global__ void {k}({t}) {{}}\n" for k, t in kernels.items())
    binary = compiler.compile(Source(text, tuple(kernels)), 90)
    found = {
        declared: (p.size, p.pointer, p.const, p.dtype, p.lanes, p.alignment)
        for name, declared in kernels.items()
        for p in binary.kernels[name].parameters
    }
    assert found == PARAMETERS


def test_kernels_go_by_their_cpp_names(compiler):
    names = ("ns::reverse<float, 256>", "ns::reverse<short, 2 * 16>", "plain", "hidden")
    binary = compiler.compile(Source(NAMED, names), 90)
    floats, shorts, plain, hidden = (binary.kernels[name] for name in names)
    assert [p.spelling for p in floats.parameters] == ["const float*", "float*"]
    assert (floats.static_shared, floats.max_threads) == (1024, 256)
    assert (shorts.static_shared, shorts.max_threads) == (64, 32)
    assert (plain.symbol, plain.parameters[0].const, plain.max_threads) == ("plain", True, None)
    assert hidden.parameters == ()
    assert binary.cubin.startswith(b"\x7fELF")
    for kernel in binary.kernels.values():
        assert f".entry {kernel.symbol}(" in binary.ptx
        assert kernel.symbol.encode() in binary.cubin
    assert "__probe" not in binary.ptx


def test_two_hundred_parameters_keep_their_types(compiler):
    parameters = ", ".join(f"const float* p{i}, int n{i}" for i in range(100))
    binary = compiler.compile(Source(f"__global__ void k({parameters}) {{}}", ("k",)), 90)
    assert [p.dtype for p in binary.kernels["k"].parameters] == ["float32", "int32"] * 100


def test_registers_are_those_that_the_assembler_gave(compiler):
    text = """
    __global__ void hungry(float* x, int n) {
        float sums[96] = {};
        for (int i = 0; i < n; i++)
            #pragma unroll
            for (int j = 0; j < 96; j++) sums[j] += x[i + j] * sums[(j + 1) % 96] + 1;
        #pragma unroll
        for (int j = 0; j < 96; j++) x[j] = sums[j];
    }
    __global__ void lean(float* x) { *x = 1; }"""
    free = compiler.compile(Source(text, ("hungry", "lean")), 90).kernels
    capped = compiler.compile(Source(text, ("hungry",), options=("--maxrregcount=32",)), 90).kernels
    assert free["lean"].registers < capped["hungry"].registers <= 32
    assert free["hungry"].registers > 96
    assert free["hungry"].spills == 0 < capped["hungry"].spills


def test_local_memory_and_recursion_are_known(compiler):
    text = """
    __device__ __noinline__ int pick(int i) { volatile int a[1024]; a[i] = 1; return a[i / 2]; }
    __device__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    __global__ void plain(int* p) { *p = 1; }
    __global__ void calls(int* p) { volatile int a[1024]; a[*p] = pick(*p); *p = a[2]; }
    __global__ void recurs(int* p) { *p = fib(*p) + pick(*p); }"""
    kernels = compiler.compile(Source(text, ("plain", "calls", "recurs")), 90).kernels
    found = [(kernel.local // 4096, kernel.recursive) for kernel in kernels.values()]
    assert found == [(0, False), (2, False), (1, True)]


@pytest.mark.parametrize("name", ["missing", "helper", "ns::reverse", "ns::reverse<x, 1>"])
def test_a_wrong_name_lists_the_kernels(compiler, name):
    with pytest.raises(Failure) as raised:
        compiler.compile(Source(NAMED, ("plain", name)), 90)
    assert raised.value.code is Code.KernelNotFound
    assert raised.value.members == {
        "kernel": name,
        "kernels": ["hidden", "ns::reverse<...>", "plain", "twice"],
    }


VARIABLES = """
namespace filter { __constant__ float taps[5]; }
__device__ int table[4] = {1, 2, 3, 4}, counter, passed[4], aimed[4], indirect, unused;
__device__ int* aim = aimed;
__device__ __noinline__ void bump(int* p) { ++*p; }
__device__ __noinline__ void count() { atomicAdd(&counter, 1); }
__device__ void by_pointer() { indirect = 1; }
__device__ void other() { indirect = 2; }
__device__ void (*calls[2])() = {by_pointer, other};

__global__ void reads(float* y, int i) { *y = filter::taps[i] + table[i]; printf("%f", sinf(*y)); }
__global__ void counts() { count(); }
__global__ void passes(int i) { bump(passed + i); }
__global__ void aims(int i) { aim[i] = 1; }
__global__ void dispatches(int i) { calls[i](); }
__global__ void remembers(int* y) { static int seen; *y = seen++; }
"""


def test_each_kernel_knows_the_variables_that_it_uses(compiler):
    names = ("reads", "counts", "passes", "aims", "dispatches", "remembers")
    binary = compiler.compile(Source(VARIABLES, names, ("filter::taps", "counter")), 90)
    taps = binary.variables["filter::taps"]
    static = "_ZZ9remembersPiE4seen"
    assert (taps.size, taps.writable) == (20, False)
    assert binary.kernels["reads"].reads == {taps.symbol, "table"}
    assert {name: kernel.writes for name, kernel in binary.kernels.items()} == {
        "reads": set(),
        "counts": {"counter"},
        "passes": {"passed"},
        "aims": {"aimed"},
        "dispatches": {"counter", "indirect"},  # A pointer may lead to any device function.
        "remembers": {static},
    }
    writable = {name for name, variable in binary.variables.items() if variable.writable}
    assert writable == {"counter", "passed", "aimed", "indirect", static}
    assert binary.variables.keys() == writable | {"filter::taps"}


def test_an_address_left_in_memory_may_be_used_by_any_kernel(compiler):
    text = """
    __device__ int cell;
    __global__ void publish(int** where) { *where = &cell; }
    __global__ void follow(int** where) { **where = 1; }"""
    assert compiler.compile(Source(text, ("follow",)), 90).kernels["follow"].writes == {"cell"}


@pytest.mark.parametrize("name", ["missing", "plain"])
def test_a_wrong_variable_is_named(compiler, name):
    with pytest.raises(Failure) as raised:
        compiler.compile(Source(NAMED, ("plain",), (name,)), 90)
    assert (raised.value.code, raised.value.members["got"]) == (Code.InvalidParameter, name)
