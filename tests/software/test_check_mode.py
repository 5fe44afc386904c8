"""Bank conflicts and races in shared memory."""

import numpy as np
import pytest

from tests.software.direct import Kernels, line_of

pytestmark = pytest.mark.software

SOURCE = """
#define T threadIdx.x
template <int PAD> __device__ void transpose(const int* x, int* y) {
    __shared__ int tile[32][32 + PAD];
    tile[threadIdx.y][T] = x[threadIdx.y * 32 + T];
    __syncthreads();
    y[threadIdx.y * 32 + T] = tile[T][threadIdx.y];  // column
}
template <class Word> __device__ void strided(int* x, int stride) {
    __shared__ Word words[1024];
    words[T * stride] = ((Word*)x)[0];  // strided
    __syncthreads();
    if (T == 0) ((Word*)x)[1] = words[x[0]];
}
__device__ __noinline__ void put(int* anywhere, int value) {
    *anywhere = value;  // put
}
extern "C" {
__global__ void unpadded(const int* x, int* y) { transpose<0>(x, y); }
__global__ void padded(const int* x, int* y) { transpose<1>(x, y); }
__global__ void bytes(int* x, int stride) { strided<char>(x, stride); }
__global__ void words(int* x, int stride) { strided<int>(x, stride); }
__global__ void doubles(int* x, int stride) { strided<double>(x, stride); }
__global__ void quads(int* x, int stride) { strided<int4>(x, stride); }

enum { NOTHING, WARP, BLOCK };
__device__ void sync(int how) {
    if (how == WARP) __syncwarp();
    if (how == BLOCK) __syncthreads();
}
__global__ void exchange(int* x, int distance, int first, int second) {
    __shared__ int s[64];
    s[T] = T;  // write
    sync(first);
    x[T] = s[T ^ distance];  // read
    sync(second);
    s[T] = 0;  // write again
}
__global__ void tally(int* x, int atomic, int spread) {
    __shared__ int total;
    if (T == 0) total = 0;
    __syncthreads();
    if (atomic) atomicAdd(&total, 1);
    else put(&total, T * spread);
    put(x + T, 1);
    __syncthreads();
    x[T] = total;
}
__global__ void ragged(int* x) {
    __shared__ int s[4][32];
    for (int row = 0; row < 4; row++) {
        #pragma unroll 1
        for (int i = 0; i < (T + row) % 3; i++) s[row][(T + 5 * row) % 32] = x[i];
    }
    __syncthreads();
    x[T] = s[1][T];
}
}
"""
NOTHING, WARP, BLOCK = range(3)


@pytest.fixture(scope="module")
def kernels(compiler):
    with Kernels.compile(compiler, SOURCE, checking=True) as loaded:
        yield loaded


def findings_of(kernels, name, *numbers, block=(64,)):
    kernels.run(name, np.zeros(64, np.int32), *map(np.int32, numbers), grid=(2,), block=block)
    # Both blocks use all of `x`, so they do race there.
    return [each for each in kernels.loader.take_findings() if each.code != "GlobalMemoryRace"]


def test_only_an_unpadded_transpose_has_a_conflict(kernels):
    x = np.arange(1024, dtype=np.int32).reshape(32, 32)
    for name, expected in (("unpadded", 1), ("padded", 0), ("unpadded", 1)):
        y = np.zeros_like(x)
        kernels.run(name, x, y, block=(32, 32))
        findings = kernels.loader.take_findings()
        assert np.array_equal(y, x.T)
        assert len(findings) == expected
    assert findings[0][:3] == ("BankConflict", "source.cu", line_of(SOURCE, "column"))
    assert "32-way" in findings[0].detail


@pytest.mark.parametrize(
    ("name", "stride", "degree"),
    [
        *(("words", stride, degree) for stride, degree in ((1, 1), (2, 2), (3, 1), (12, 4))),
        *(("bytes", stride, degree) for stride, degree in ((1, 1), (4, 1), (8, 2))),
        *(("doubles", stride, degree) for stride, degree in ((1, 1), (2, 2), (16, 16))),
        *(("quads", stride, degree) for stride, degree in ((1, 1), (4, 4), (5, 1))),
    ],
)
def test_the_degree_of_a_conflict(kernels, name, stride, degree):
    findings = findings_of(kernels, name, stride, block=(32,))
    assert [(each.code, each.line) for each in findings] == [
        ("BankConflict", line_of(SOURCE, "strided"))
    ] * (degree > 1)
    assert all(f" {degree}-way" in each.detail for each in findings)


@pytest.mark.parametrize(
    ("distance", "first", "second", "lines"),
    [
        (0, NOTHING, NOTHING, []),
        (1, NOTHING, BLOCK, ["read"]),
        (1, WARP, WARP, []),
        (1, WARP, NOTHING, ["write again"]),
        (32, WARP, BLOCK, ["read"]),
        (32, BLOCK, WARP, ["write again"]),
        (32, BLOCK, BLOCK, []),
    ],
)
def test_a_race_needs_the_right_barrier(kernels, distance, first, second, lines):
    findings = findings_of(kernels, "exchange", distance, first, second)
    expected = [("SharedMemoryRace", line_of(SOURCE, line)) for line in lines]
    assert [(each.code, each.line) for each in findings] == expected


def test_atomics_and_equal_stores_do_not_race_but_unequal_stores_do(kernels):
    assert findings_of(kernels, "tally", 1, 0) == []
    assert findings_of(kernels, "tally", 0, 0) == []
    (race,) = findings_of(kernels, "tally", 0, 1)
    assert (race.code, race.line) == ("SharedMemoryRace", line_of(SOURCE, "put"))


def test_lanes_that_leave_a_loop_early_wait_for_the_rest(kernels):
    assert findings_of(kernels, "ragged", block=(32,)) == []
