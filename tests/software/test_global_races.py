"""Check mode's races in global memory."""

import numpy as np
import pytest

from tests.software.direct import Kernels, line_of

pytestmark = pytest.mark.software

SOURCE = """
#define T threadIdx.x
#define I (blockIdx.x * blockDim.x + T)
extern "C" {
__global__ void count(int* x) {
    if (T == 0) x[0] += 1;  // count
}
__global__ void shift(int* x) {
    x[I] = x[I + 1];  // shift
}
__global__ void last_wins(int* x) {
    x[0] = I;  // last_wins
}
__global__ void half_atomic(int* x) {
    x[1 + I] = x[0];  // half_atomic
    if (I == 127) atomicAdd(x, 1);
}
__global__ void unfenced(int* x) {
    if (T) return;
    x[1 + blockIdx.x] = 5;
    if (atomicAdd(x, 1) == gridDim.x - 1) x[9] = x[1] + x[2];  // unfenced
}
__global__ void fenced(int* x) {
    if (T) return;
    x[1 + blockIdx.x] = 5;
    __threadfence();
    if (atomicAdd(x, 1) == gridDim.x - 1) x[9] = x[1] + x[2];
}
__global__ void atomic(int* x) { atomicAdd(x, 1); }
__global__ void own(int* x) { x[I] += x[200]; }
__global__ void bytes(int* x) { ((char*)x)[I] += 1; }
__global__ void flag(int* x) {
    if (T & 1) x[0] = 1;
    x[1 + I] = 2;
    if (x[200] == 0) x[0] = 1;
}
__global__ void barrier(int* x) {
    x[I] = T;
    __syncthreads();
    int other = x[I ^ 32];
    __syncthreads();
    x[I] = other;
    __syncwarp();
    x[128 + I] = x[I ^ 1];
}
}"""


@pytest.fixture(scope="module")
def kernels(compiler):
    with Kernels.compile(compiler, SOURCE, checking=True) as loaded:
        yield loaded


def findings(kernels, name):
    kernels.run(name, np.zeros(256, np.int32), grid=(2,), block=(64,))
    return kernels.loader.take_findings()


@pytest.mark.parametrize("name", ["count", "shift", "last_wins", "half_atomic", "unfenced"])
def test_a_race_is_found_at_its_line(kernels, name):
    (race,) = findings(kernels, name)
    assert race.code == "GlobalMemoryRace"
    assert f"source.cu line {line_of(SOURCE, name)}" in race.detail
    assert "another block" in race.detail or name not in ("count", "unfenced")


@pytest.mark.parametrize("name", ["fenced", "atomic", "own", "bytes", "flag", "barrier"])
def test_ordered_or_harmless_accesses_are_clean(kernels, name):
    assert findings(kernels, name) == []
