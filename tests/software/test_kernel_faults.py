"""What a GPU cannot say: which line, which thread and which tensor."""

import numpy as np
import pytest

from gpu.driver.interface import DriverError
from gpu.driver.status import Status
from tests.harness import problem
from tests.software.direct import Kernels, line_of

pytestmark = pytest.mark.software

SOURCE = """
#include <cuda_fp16.h>
#include "helper.h"
#define I (blockIdx.x * blockDim.x + threadIdx.x)
extern "C" {
__device__ void cudaGraphSetConditional(unsigned long long, unsigned);
__constant__ int table[8];
__device__ int counters[8];

__global__ void overrun(int* x, int n) {
    x[I + n] = 1;  // overrun
}
__global__ void underrun(int* x, int n) {
    x[0] = x[(int)I - n];  // underrun
}
__global__ void neighbours(int* x, int n) {
    int* p = x + I + n;
    int a = p[0];
    int b = p[1];  // neighbours
    x[0] = a * b;
}
__global__ void misaligned(int* x, int n) {
    ((int4*)(x + n))[0] = make_int4(1, 2, 3, n);  // misaligned
}
__global__ void null(int* x, int n) {
    x[0] = ((int*)(size_t)n)[I];  // null
}
__global__ void loaded_pointer(int* x, int n) {
    int* volatile p = x;
    p[I + n] = 1;  // loaded_pointer
}
__global__ void library(int* x, int n) {
    atomicAdd((__half*)(x + I + n), __half(1.0f));  // library
}
__global__ void shared_array(int* x, int n) {
    __shared__ int tile[32], next[32];
    next[threadIdx.x] = n;
    tile[threadIdx.x + n] = 1;  // shared_array
    __syncthreads();
    x[0] = tile[3] + next[5];
}
__global__ void dynamic_shared(int* x, int n) {
    extern __shared__ int rest[];
    rest[(int)threadIdx.x + n] = 1;  // dynamic_shared
}
__global__ void local_array(int* x, int n) {
    int mine[8];
    for (int i = 0; i < 8; i++) mine[i] = x[i];
    x[0] = mine[n];  // local_array
}
__global__ void constant_table(int* x, int n) {
    x[0] = table[n];  // constant_table
}
__global__ void variable(int* x, int n) {
    counters[n] = 1;  // variable
}
__device__ __noinline__ int descend(int* x, int n) {
    return x[0] == n ? 0 : descend(x, n + 1) * x[n & 7] + n;  // stack
}
__global__ void stack(int* x, int n) { x[1] = descend(x, n); }
__global__ void two_barriers(int* x, int n) {
    if (threadIdx.x < n) asm volatile("barrier.sync 1;");  // two_barriers
    else asm volatile("barrier.sync 2;");
}
__global__ void absent_lanes(int* x, int n) {
    if (threadIdx.x < n) x[0] = __shfl_sync(~0u, n, 0);  // absent_lanes
    __syncthreads();
}
__global__ void outside_mask(int* x, int n) {
    x[0] = __shfl_sync(n, n, 0);  // outside_mask
}
__global__ void assertion(int* x, int n) {
    int i = I;
    assert(i != n);  // assertion
}
__global__ void trap(int* x, int n) {
    if (I == n) __trap();  // trap
}
__global__ void function_pointer(int* x, int n) {
    ((void (*)(int))x)(n);  // function_pointer
}
__global__ void condition(int* x, int n) {
    cudaGraphSetConditional((unsigned long long)x, n);  // condition
}
__global__ void in_header(int* x, int n) { poke(x + n); }
__global__ void write_const(const int* x) {
    if (x[I] == 0) const_cast<int*>(x)[I] = 1;  // write_const
}
__global__ void cube(int* x) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    x[block * 24 + (threadIdx.z * 3 + threadIdx.y) * 4 + threadIdx.x] = 1;
}
}
"""
HELPER = "__device__ void poke(int* p) {\n    *p = 1;\n}\n"

BAD = Status.ILLEGAL_ADDRESS
# kernel, n, status, block, thread, words of the message. The tensor has 64 elements.
FAULTS = [
    ("overrun", 3, BAD, 1, 29, "wrote 4 bytes at offset 256 of the tensor, which has 256 bytes"),
    ("underrun", 1, BAD, 0, 0, "read 4 bytes at offset -4 of the tensor"),
    ("neighbours", 0, BAD, 1, 31, "read 4 bytes at offset 256 of the tensor"),
    ("misaligned", 1, Status.MISALIGNED_ADDRESS, 0, 0, "16 bytes at offset 4 of the tensor"),
    ("null", 0, BAD, 0, 0, "read through a null pointer"),
    ("loaded_pointer", 2, BAD, 1, 30, "at offset 256 of the tensor"),
    ("library", 1, BAD, 1, 31, "wrote 2 bytes at offset 256 of the tensor"),
    ("shared_array", 1, BAD, 0, 31, "at offset 128 of 'tile', which has 128 bytes"),
    ("dynamic_shared", 2, BAD, 0, 30, "at offset 128 of 'rest', which has 128 bytes"),
    ("dynamic_shared", -1, BAD, 0, 0, "at offset -4 of 'rest'"),
    ("local_array", 8, BAD, 0, 0, "at offset 32 of local memory, which has 32 bytes"),
    ("constant_table", 8, BAD, 0, 0, "at offset 32 of 'table', which has 32 bytes"),
    ("variable", -1, BAD, 0, 0, "at offset -4 of 'counters'"),
    ("stack", 1, Status.ILLEGAL_ADDRESS, 0, 0, "overflowed its stack"),
    ("two_barriers", 5, Status.LAUNCH_FAILED, 0, 0, "at a barrier, and thread (5, 0, 0) waits"),
    ("absent_lanes", 16, Status.LAUNCH_FAILED, 0, 0, "deadlock: it waits at a warp operation"),
    ("outside_mask", 0xFF, Status.ILLEGAL_INSTRUCTION, 0, 8, "a mask that leaves it out"),
    ("assertion", 41, Status.ASSERT, 1, 9, "failed the assertion `i != n`"),
    ("trap", 33, Status.LAUNCH_FAILED, 1, 1, "ran into a trap"),
    ("function_pointer", 0, Status.INVALID_PC, 0, 0, "no function"),
    ("condition", 1, BAD, 0, 0, "a handle that is not one"),
]


@pytest.fixture(scope="module", params=["quick", "optimized"])
def kernels(compiler, request):
    with Kernels.compile(compiler, SOURCE, headers={"helper.h": HELPER}) as loaded:
        for name in loaded.module.kernels if request.param == "optimized" else ():
            loaded.optimize(name)
        yield loaded


def fault_of(kernels, name, *args, **launch):
    with pytest.raises(DriverError) as caught:
        kernels.run(name, *args, **launch)
    return caught.value


@pytest.mark.parametrize(("name", "n", "status", "block", "thread", "words"), FAULTS)
def test_a_fault_says_where_and_what(kernels, name, n, status, block, thread, words):
    room = np.zeros(96, np.int32)
    fault = fault_of(kernels, name, room[16:80], np.int32(n), grid=(2,), shared=128)
    where = {"block": [block, 0, 0], "thread": [thread, 0, 0]}
    if "tensor" in words:
        where["allocation"] = kernels.addresses[0]
    assert words in fault.detail
    assert fault.status == status
    assert fault.report == {"file": "source.cu", "line": line_of(SOURCE, name), **where}
    assert not room[:16].any() and not room[80:].any()


def test_a_fault_in_the_users_header_names_that_file(kernels):
    fault = fault_of(kernels, "in_header", np.zeros(4, np.int32), np.int32(4))
    assert (fault.report["file"], fault.report["line"]) == ("helper.h", 2)


def test_a_read_only_tensor_can_be_read_but_not_written(kernels):
    x = np.ones(32, np.int32)
    kernels.run("write_const", x, read_only=(0,))
    x[7] = 0
    fault = fault_of(kernels, "write_const", x, read_only=(0,))
    assert "offset 28 of the tensor, which it may only read" in fault.detail
    assert fault.report["line"] == line_of(SOURCE, "write_const")
    assert x[7] == 0


def test_positions_have_three_axes(kernels):
    x = np.zeros(10 * 24 + 21, np.int32)
    fault = fault_of(kernels, "cube", x, grid=(2, 3, 2), block=(4, 3, 2))
    assert (fault.report["block"], fault.report["thread"]) == ([0, 2, 1], [1, 2, 1])
    assert x.all()


def test_the_client_is_told_the_tensor(server):
    source = "__global__ void k(const float* x, float* y) {\n y[0] = 1;\n y[1] = x[threadIdx.x]; }"
    name = server.submit(
        {
            "source": source,
            "inputs": {"x": "float32[3]"},
            "outputs": {"y": "float32[2]"},
            "steps": [{"kernel": "k", "grid": 1, "block": 4, "args": ["x", "y"]}],
        }
    )
    error = problem(server.post(name, {"x": [1, 2, 3]}), "GraphLaunch")
    assert (error["field"], error["line"], error["thread"]) == ("x", 3, [3, 0, 0])
