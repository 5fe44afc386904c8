"""What compiles, and what is said about the rest."""

import re
import sys

import pytest

from gpu.compiler.binary import Source
from gpu.compiler.options import check_option
from gpu.errors import Code, Failure

pytestmark = pytest.mark.host


def kernel(body="", before="", **rest):
    return Source(f"{before}\n__global__ void k(float* y) {{ {body} }}", ("k",), **rest)


def refusal(compiler, source, code=Code.NvrtcCompilation, arch=90):
    with pytest.raises(Failure) as raised:
        compiler.compile(source, arch)
    assert raised.value.code is code, raised.value
    assert sys.prefix not in str(raised.value.problem())
    assert "__probe" not in str(raised.value.problem())
    return raised.value


def including(names):
    return "".join(f"#include <{name}>\n" for name in names.split())


@pytest.mark.parametrize("standard", ["11", "20"])
def test_what_nvcc_knows_without_an_include(compiler, standard):
    checks = """
    struct Padded { char a; double b; };
    static_assert(sizeof(uint8_t) == 1 && sizeof(int64_t) == 8 && sizeof(uint) == 4, "");
    static_assert(INT_MIN == -2147483648LL && UINT32_MAX == 4294967295u && SIZE_MAX == ~0ul, "");
    static_assert(__builtin_bit_cast(int, FLT_MAX) == 0x7f7fffff, "");
    static_assert(__builtin_bit_cast(int, FLT_MIN) == 0x00800000, "");
    static_assert(__builtin_bit_cast(long, DBL_MAX) == 0x7fefffffffffffff, "");
    static_assert(__builtin_bit_cast(long, DBL_MIN) == 1L << 52, "");
    static_assert(FLT_EPSILON * (1 << 23) == 1 && DBL_EPSILON * (1L << 52) == 1, "");
    static_assert(INFINITY > FLT_MAX && NAN != NAN && offsetof(Padded, b) == 8, "");
    __constant__ float lowest = -INFINITY;"""
    source = kernel("*y = std::sqrt(lowest) * M_PI;", checks, options=(f"-std=c++{standard}",))
    assert compiler.compile(source, 90).kernels["k"].reads == {"lowest"}


def test_host_and_cuda_headers(compiler):
    names = """assert.h float.h limits.h math.h stddef.h stdint.h stdio.h stdlib.h string.h cassert
    cfloat cmath cstdint cstdio iostream algorithm array complex limits tuple type_traits utility
    cuda.h cuda_runtime.h device_launch_parameters.h math_constants.h cuComplex.h cuda_fp16.h
    cuda_bf16.h cuda_fp8.h mma.h cuda_pipeline.h cooperative_groups.h cooperative_groups/reduce.h
    curand_kernel.h cuda/atomic cuda/barrier cuda/std/cmath cub/cub.cuh"""
    body = """
    static_assert(std::is_same_v<std::uint64_t, cuda::std::uint64_t>);
    std::array<float, 2> pair{std::numeric_limits<float>::max(), -INFINITY};
    std::swap(pair[0], pair[1]);
    *y = cub::BlockReduce<float, 64>().Sum(std::max(pair[0], std::exp(*y)));"""
    binary = compiler.compile(kernel(body, including(names)), 90)
    assert binary.kernels["k"].static_shared > 0
    assert binary.variables == {}
    files = re.findall(r'\.file\s+\d+ "(.*)"', binary.ptx)
    assert [name for name in files if not name.startswith("<cuda>/")] == ["source.cu"]
    assert "<cuda>/cub/block/block_reduce.cuh" in files


def test_code_shared_with_a_host_program(compiler):
    shared = """
    typedef unsigned long uint64_t;
    typedef unsigned char uint8_t;
    #define M_PI 3.14f
    constexpr int twice(int n) { return 2 * n; }
    inline __host__ int blocks(int n) { return (n + 255) / 256; }"""
    assert "0f40C00000" in compiler.compile(kernel("*y *= twice(3);", shared), 90).ptx


def test_headers_include_their_neighbours(compiler):
    headers = {
        "lib/scale.cuh": '#include "factor.h"\n__device__ float scale(float x) { return F * x; }',
        "lib/factor.h": '#include "../base.h"\n#define F (BASE + 1)',
        "base.h": "#define BASE 5",
    }
    binary = compiler.compile(
        kernel("*y = scale(*y);", '#include "./lib/scale.cuh"', headers=headers), 90
    )
    assert "0f40C00000" in binary.ptx
    assert '"lib/scale.cuh"' in binary.ptx


def test_defines_and_options_apply(compiler):
    defines = {"LIST": "1, 2, 3", "SQUARE(x)": "((x) * (x))", "TEXT": '"a -G b"', "T": "double"}
    body = "constexpr int list[] = {LIST}; static_assert(SQUARE(list[2]) + sizeof(TEXT) == 16);"
    source = kernel(f"{body} *y = sinf(*y);", defines=defines, options=("--use_fast_math", "-O3"))
    assert "sin.approx" in compiler.compile(source, 90).ptx


@pytest.mark.parametrize(
    "option",
    [
        "-fmad=false",
        "--ftz=true",
        "--prec-div=false",
        "--prec-sqrt=false",
        "--restrict",
        "--extra-device-vectorization",
        "-lineinfo",
    ],
)
def test_nvrtc_takes_each_allowed_option(compiler, option):
    assert check_option(option) is None
    assert compiler.compile(kernel(options=(option, option)), 90).cubin


def test_a_bom_crlf_and_accents_change_nothing(compiler):
    clean = "// size\n#define N \\\n  3\n__global__ void k(float* y) {\n  *y = N;\n}\n"
    dirty = "\ufeff" + clean.replace("size", "größe 大小").replace("\n", "\r\n")
    expected = compiler.compile(Source(clean, ("k",)), 90).ptx
    assert compiler.compile(Source(dirty, ("k",)), 90).ptx == expected
    failure = refusal(compiler, Source(dirty.replace("= N", "= M"), ("k",)))
    assert [(d["line"], d["text"]) for d in failure.members["diagnostics"]] == [(5, "  *y = M;")]


def test_a_conditional_handle_needs_no_linking(compiler):
    declared = 'extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);'
    binary = compiler.compile(kernel("cudaGraphSetConditional(1, 0);", declared), 90)
    assert b"cudaGraphSetConditional" in binary.cubin


def test_diagnostics_name_file_and_line(compiler):
    headers = {"util.h": "\n__device__ int f() { return missing; }"}
    failure = refusal(compiler, kernel("int unused; *y = ;", '#include "util.h"', headers=headers))
    assert failure.detail == 'util.h:2: identifier "missing" is undefined (and 1 more)'
    assert failure.members["diagnostics"] == [
        {
            "file": "util.h",
            "line": 2,
            "message": 'identifier "missing" is undefined',
            "text": "__device__ int f() { return missing; }",
        },
        {
            "file": "source.cu",
            "line": 2,
            "message": "expected an expression",
            "text": "__global__ void k(float* y) { int unused; *y = ; }",
        },
    ]
    assert "never referenced" in failure.members["log"]


def test_an_error_inside_a_library_points_at_its_caller(compiler):
    body = "cuda::std::numeric_limits<Private>::max();"
    before = "#include <cuda/std/limits>\nclass Private { __device__ Private(); };"
    first = refusal(compiler, kernel(body, before)).members["diagnostics"][0]
    assert (first["file"], first["line"]) == ("source.cu", 3)
    assert "(in <cuda>/cuda/std/" in first["message"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (kernel("gone();", "__device__ void gone();"), "Unresolved extern function"),
        (kernel('asm("nonsense;");'), "nonsense"),
        (kernel("*y = t[threadIdx.x];", "__constant__ float t[20000];"), "too much"),
        (Source("int x = ;", ("k",)), "expected an expression"),
        (kernel(before="#error stop here"), "stop here"),
        (kernel(before="#include <absent.h>\n#ifdef FAST\n#endif"), "absent.h"),
    ],
)
def test_errors_of_every_phase_are_diagnostics(compiler, source, message):
    assert message in refusal(compiler, source).members["diagnostics"][0]["message"]


@pytest.mark.parametrize(
    ("source", "field"),
    [
        (kernel(options=("-I/usr/include",)), "options"),
        (kernel(options=("--use_fast_math -G",)), "options"),
        (kernel(options=("--use_fast_math\n",)), "options"),
        (kernel(defines={"A B": "1"}), "defines"),
        (kernel(defines={"A": "1\nint x;"}), "defines"),
        (kernel(headers={"a/../up.h": ""}), "headers"),
        (kernel(headers={'a".h': ""}), "headers"),
        (kernel(before="\0"), "source"),
        (kernel(before="// \ud800"), "source"),
        (Source("", ("k\nint x;",)), "kernel"),
        (Source("", ("k<1 /* >",)), "kernel"),
        (Source("", (), ("x; y",)), "symbols"),
    ],
)
def test_what_is_not_plain_text_never_reaches_the_compiler(compiler, source, field):
    before = compiler.compiles
    assert refusal(compiler, source, Code.InvalidParameter).members["field"] == field
    assert compiler.compiles == before


def test_architectures(compiler):
    assert ".target sm_75\n" in compiler.compile(kernel(), 75).ptx
    assert ".target sm_120a\n" in compiler.compile(kernel(), 120).ptx
    assert refusal(compiler, kernel(), Code.InvalidTarget, 70).members == {"target": "sm_70"}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("__global__ void k(void* p) { cudaMemset(p, 0, 4); }", "the steps do that"),
        ("__global__ void k(half* x) {}", "cuda_fp16.h"),
        ('#include "common.h"', "`headers`"),
        ("__device__ int f(); __global__ void k(int* x) { *x = f(); }", "Nothing is linked"),
    ],
)
def test_a_common_mistake_gets_its_own_hint(compiler, text, advice):
    with pytest.raises(Failure) as raised:
        compiler.compile(Source(text, ()), 90)
    assert advice in raised.value.hint
