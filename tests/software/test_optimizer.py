"""A kernel gives the same answers before and after it is optimized, on blocks of any shape."""

import numpy as np
import pytest

from tests.harness import eventually
from tests.software.direct import Kernels

pytestmark = pytest.mark.software

SOURCE = """
#define T ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x)
#define THREADS (blockDim.x * blockDim.y * blockDim.z)
#define I (blockIdx.x * THREADS + T)
extern "C" {
__global__ void gather(const int* x, int* y, int n) {
    if (I < n) y[I] = x[x[I] % n] / (x[I] % 3 + 1);
}
__global__ void scan(const int* x, int* y, int n) {
    __shared__ int s[1024];
    int sum = I < n ? x[I] : 0;
    for (int step = 1; step < THREADS; step *= 2) {
        s[T] = sum;
        __syncthreads();
        if (T >= step) sum += s[T - step];
        __syncthreads();
    }
    if (I < n) y[I] = sum;
}
__global__ void total(const int* x, int* y, int n) {
    int sum = 0;
    for (int i = I; i < n; i += gridDim.x * THREADS) sum += x[i];
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (T % 32 == 0) atomicAdd(y, sum);
}
__global__ void in_step(const int* x, int* y, int n) {
    __shared__ int s[1024];
    volatile int* v = s;
    v[T] = I < n ? x[I] : 0;
    for (int step = 16; step; step /= 2)
        if (T % 32 < step && T + step < THREADS) v[T] += v[T + step];
    if (T % 32 == 0) atomicAdd(y, v[T]);
}
}
"""
BLOCKS = [(1,), (33,), (256,), (1024,), (16, 4), (19, 3, 2), (2, 40)]
N = 2500


def expected(name, x, threads):
    if name == "gather":
        return x[x % N] // (x % 3 + 1)
    if name == "scan":
        return np.concatenate([x[at : at + threads].cumsum() for at in range(0, N, threads)])
    return np.r_[x.sum(), np.zeros(N - 1)]


@pytest.mark.parametrize("name", ["gather", "scan", "total", "in_step"])
def test_both_versions_match_numpy(compiler, name):
    x = np.random.default_rng(0).integers(0, 10_000, N, np.int32)
    with Kernels.compile(compiler, SOURCE) as kernels:
        function = kernels.module.kernels[name]
        function.program.patience = 0
        for optimized in (False, True):
            assert bool(function.optimized) == optimized
            for block in BLOCKS:
                y, threads = np.zeros(N, np.int32), int(np.prod(block))
                blocks = 3 if name == "total" else -(-N // threads)
                kernels.run(name, x, y, np.int32(N), grid=(blocks,), block=block)
                np.testing.assert_array_equal(y, expected(name, x, threads), str(block))
            kernels.optimize(name)


def test_only_a_busy_kernel_is_optimized_and_no_answer_changes_meanwhile(compiler):
    x = np.ones(N, np.int32)
    with Kernels.compile(compiler, SOURCE) as kernels:

        def run_until_optimized():
            y = np.zeros(N, np.int32)
            kernels.run("scan", x, y, np.int32(N), grid=(200,), block=(256,))
            assert np.array_equal(y, expected("scan", x, 256))
            return kernels.module.kernels["scan"].optimized

        eventually(run_until_optimized)
        assert run_until_optimized()
        assert not kernels.module.kernels["total"].optimized
