"""No PTX, however it was written, reaches the host's memory or its functions."""

import ctypes
import random
import re

import numpy as np
import pytest

from gpu.compiler.binary import Source
from gpu.driver.interface import DriverError
from gpu.driver.status import Status
from gpu.software.memory import CONDITION, DEVICE, LOCAL_SLOT, SHARED_SLOT, base_of
from tests.software.direct import Kernels, kernel_ptx

pytestmark = pytest.mark.software

SPACES = ("", ".global", ".shared", ".local")
ACCESSES = [
    *(f"st{space}.u32 [%rd1], 1;" for space in SPACES),
    *(f"ld{space}.u32 %r1, [%rd1];" for space in (*SPACES, ".const", ".param")),
    *(f"atom{space}.exch.b32 %r1, [%rd1], 1;" for space in SPACES[:3]),
    "mov.u64 %rd2, s; add.u64 %rd2, %rd2, %rd1; st.shared.u32 [%rd2], 1;",
    "mov.u64 %rd2, g; add.u64 %rd2, %rd2, %rd1; st.global.u32 [%rd2], 1;",
    "cp.async.ca.shared.global [s], [%rd1], 4;",
    "cp.async.bulk.global.shared::cta.bulk_group [%rd1], [s], 16;",
    "mbarrier.init.b64 [%rd1], 1;",
    "ldmatrix.sync.aligned.m8n8.x1.b16 {%r1}, [%rd1];",
    "wmma.store.d.sync.aligned.row.m16n16k16.f16 [%rd1], {%r1, %r1, %r1, %r1}, 16;",
    "call cudaGraphSetConditional, (%rd1, 1);",
]
DECLARED = """
.shared .align 16 .b8 s[16]; .global .u32 g;
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 arguments);
.extern .func (.param .b32 status) getpid();
"""


def status_of(kernels, *args, **launch):
    with pytest.raises(DriverError) as caught:
        kernels.run("k", *args, **launch)
    return caught.value.status


@pytest.mark.parametrize("access", ACCESSES)
def test_a_host_address_faults(access):
    canary = np.zeros(1024, np.uint8)
    tags = (0, DEVICE, CONDITION, base_of(SHARED_SLOT), base_of(LOCAL_SLOT))
    with Kernels(kernel_ptx(access, DECLARED)) as kernels:
        for tag in tags:
            address = np.uint64(canary.ctypes.data ^ tag)
            assert status_of(kernels, address) == Status.ILLEGAL_ADDRESS
    assert not canary.any()


@pytest.mark.parametrize("offset", [-4, 16, 1 << 20, 1 << 32, -(1 << 63)])
def test_a_shared_check_covers_every_offset(offset):
    room = np.zeros(12, np.uint32)
    body = f"st.global.u32 [%rd1], 0; st.global.u32 [%rd1+{offset}], 1;"
    with Kernels(kernel_ptx(body)) as kernels:
        assert status_of(kernels, room[4:8]) == Status.ILLEGAL_ADDRESS
    assert not room.any()


def test_a_host_function_cannot_be_named():
    with pytest.raises(DriverError) as caught:
        Kernels(kernel_ptx("call (%r1), getpid;", DECLARED))
    assert caught.value.status == Status.NOT_SUPPORTED
    assert "getpid" in caught.value.report["feature"]


def test_a_host_function_cannot_be_called_by_its_address():
    calls = []
    function = ctypes.CFUNCTYPE(None)(lambda: calls.append(1))
    address = np.uint64(ctypes.cast(function, ctypes.c_void_p).value)
    with Kernels(kernel_ptx("type: .callprototype _ (); call %rd1, (), type;")) as kernels:
        assert status_of(kernels, address) == Status.INVALID_PC
    assert not calls


def test_printf_neither_reads_nor_writes_the_host():
    canary = ctypes.create_string_buffer(b"host text")
    text = ", ".join(map(str, b"<%s|%n|%9999999999d>\0"))
    body = """
    .local .align 8 .b8 arguments[16];
    st.local.u64 [arguments], %rd1;
    st.local.u64 [arguments+8], %rd1;
    cvta.local.u64 %rd2, arguments;
    mov.u64 %rd3, format;
    call (%r1), vprintf, (%rd3, %rd2);
    call (%r1), vprintf, (%rd1, %rd1);
    """
    with Kernels(kernel_ptx(body, f"{DECLARED} .global .b8 format[] = {{{text}}};")) as kernels:
        kernels.run("k", np.uint64(ctypes.addressof(canary)), block=(1,))
        assert kernels.loader.take_stdout() == "<|%n|%9999999999d>"
    assert canary.value == b"host text"


def test_overwriting_the_call_stack_is_a_fault():
    smash = """
    .func smash(.reg .u32 depth) {
        .reg .pred more; .reg .u32 at;
        setp.lt.u32 more, depth, 3;
        add.u32 at, depth, 1;
        @more call smash, (at);
        st.local.v4.u32 [0], {-1, -1, -1, -1};
    }"""
    with Kernels(kernel_ptx("call smash, (0);", smash)) as kernels:
        assert status_of(kernels, np.uint64(0)) == Status.INVALID_PC


def test_shared_and_local_memory_keep_nothing_from_an_earlier_launch():
    body = """
    .local .u32 mine;
    ld.shared.u32 %r1, [s];
    ld.local.u32 %r2, [mine];
    st.global.v2.u32 [%rd1], {%r1, %r2};
    st.shared.u32 [s], 7;
    st.local.u32 [mine], 7;
    """
    seen = np.zeros(2, np.uint32)
    with Kernels(kernel_ptx(body, DECLARED)) as kernels:
        for _ in range(2):
            kernels.run("k", seen, block=(1,))
    assert seen.tolist() == [0xCDCDCDCD] * 2


FUZZ_SOURCE = """
#include <cuda_fp16.h>
__constant__ float weights[4] = {1, 2, 3, 4};
__device__ const float* where = weights;
__device__ __noinline__ int twice(int n) { return n < 2 ? n : twice(n / 2) + twice(n / 3); }
extern "C" __global__ void a(float4* x) {
    __shared__ float s[32];
    float4 v = x[threadIdx.x];
    s[threadIdx.x] = __shfl_xor_sync(~0u, v.x * weights[threadIdx.x & 3], 1);
    if (__syncthreads_or(v.y > 0)) atomicAdd(&x->w, __expf(s[3]) + __half2float(__half(v.z)));
    x->y = __popc(__ballot_sync(~0u, (long long)v.w / 3 % 5)) + __fmaf_rz(v.x, v.y, *where);
}
extern "C" __global__ void b(int* x) { printf("%d", twice(*x)); }
"""


def mutations(ptx, rng):
    """Each is the text with a few tokens dropped, doubled, or swapped for others."""
    tokens = re.findall(r"\s+|\.?[\w$%]+|.", re.sub(r"//.*", "", ptx))
    places = [at for at, token in enumerate(tokens) if token.strip()]
    extremes = ["0", "-1", "99999999999999999999", "0f7FC00000", "1e999", "_", "{}", "\0", "é", '"']
    kinds = {}
    for token in [*tokens, *extremes]:
        kinds.setdefault(re.sub(r"\w", "a", re.sub(r"\d", "0", token[0]) * 2), []).append(token)
    while True:
        changed = tokens.copy()
        for at in rng.sample(places, rng.choice((1, 1, 2, 4))):
            alike = next(each for each in kinds.values() if tokens[at] in each)
            others = rng.choice((alike, alike, alike, tokens, extremes, ["", tokens[at] * 2]))
            changed[at] = rng.choice(others)
        yield "".join(changed)


def try_mutant(text):
    """Says how far it got. Anything but a DriverError, a crash included, fails the test."""
    try:
        kernels = Kernels(text)
    except DriverError:
        return "refused"
    room = np.zeros(3 * 512, np.uint8)
    with kernels:
        for name, function in kernels.module.kernels.items():
            if function.bounded and function.parameter_sizes == (8,):
                try:
                    kernels.run(name, room[512:1024])
                except DriverError:
                    return "faulted"
                finally:
                    assert not room[:512].any() and not room[1024:].any()
    return "loaded"


def test_mutated_ptx_gives_an_error_or_a_module(compiler):
    ptx = compiler.compile(Source(FUZZ_SOURCE, ("a", "b")), 90).ptx
    mutants = mutations(re.sub(r"\s*\.loc\s.*", "", ptx), random.Random(0))
    assert {try_mutant(next(mutants)) for _ in range(600)} == {"refused", "faulted", "loaded"}
