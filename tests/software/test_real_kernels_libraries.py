"""Kernels built on CUB, cooperative groups, libcu++ and cuRAND."""

import numpy as np
import pytest

from tests.software.launching import module_of

module = module_of(r"""
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cub/cub.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda/std/complex>
#include <curand_kernel.h>

namespace cg = cooperative_groups;

// Each of these maps a block's 512 integers to 512 others, with 128 threads.
#define LOAD(items) int items[4]; cub::LoadDirectBlocked(threadIdx.x, x, items); __syncthreads()

__global__ void cub_sort(int* x) {
    LOAD(items);
    cub::BlockRadixSort<int, 128, 4>().Sort(items);
    cub::StoreDirectBlocked(threadIdx.x, x, items);
}
__global__ void cub_merge_sort(int* x) {
    typedef cub::BlockMergeSort<int, 128, 4> Sort;
    __shared__ Sort::TempStorage storage;
    LOAD(items);
    Sort(storage).Sort(items, [](int a, int b) { return a > b; });
    cub::StoreDirectBlocked(threadIdx.x, x, items);
}
__global__ void cub_scan(int* x) {
    int items[4];
    cub::BlockLoad<int, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>().Load(x, items);
    cub::BlockScan<int, 128>().InclusiveSum(items, items);
    cub::BlockStore<int, 128, 4, cub::BLOCK_STORE_TRANSPOSE>().Store(x, items);
}
__global__ void cub_reduce(int* x) {
    LOAD(items);
    double sum = cub::BlockReduce<double, 128>().Sum(items[0] + items[1] + items[2] + items[3]);
    typedef cub::BlockReduce<int, 128, cub::BLOCK_REDUCE_RAKING> Raking;
    int most = Raking().Reduce(items, cuda::maximum<>());
    if (threadIdx.x == 0) x[0] = sum, x[1] = most;
}
__global__ void cub_histogram(int* x) {
    __shared__ int counts[512];
    LOAD(items);
    for (int& item : items) item &= 511;
    cub::BlockHistogram<int, 128, 4, 512>().Histogram(items, counts);
    __syncthreads();
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = counts[i];
}
__global__ void cub_warp_scan(int* x) {
    typedef cub::WarpScan<int, 16> Scan;
    __shared__ Scan::TempStorage storage[8];
    for (int i = threadIdx.x; i < 512; i += 128)
        Scan(storage[threadIdx.x / 16]).InclusiveSum(x[i], x[i]);
}
__global__ void tile_reduce(int* x) {
    auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = cg::reduce(tile, x[i], cg::greater<int>());
}
__global__ void tile_scan(int* x) {
    auto tile = cg::tiled_partition<32>(cg::this_thread_block());
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = cg::inclusive_scan(tile, x[i]);
}
__global__ void two_warp_tiles(int* x) {
    __shared__ cg::block_tile_memory<128> memory;
    auto tile = cg::tiled_partition<64>(cg::this_thread_block(memory));
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = cg::reduce(tile, x[i], cg::plus<int>());
}
__global__ void labeled_groups(int* x) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    for (int i = threadIdx.x; i < 512; i += 128)
        x[i] = cg::reduce(cg::labeled_partition(warp, i % 4), x[i], cg::plus<int>());
}
__global__ void group_copy(int* x) {
    __shared__ int tile[512];
    auto block = cg::this_thread_block();
    cg::memcpy_async(block, tile, x, sizeof tile);
    cg::wait(block);
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = tile[511 - i];
}
__global__ void barrier_copy(int* x) {
    __shared__ int tile[512];
    #pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (threadIdx.x == 0) init(&barrier, 128);
    __syncthreads();
    for (int i = threadIdx.x; i < 512; i += 128)
        cuda::memcpy_async(tile + i, x + i, cuda::aligned_size_t<4>(4), barrier);
    barrier.arrive_and_wait();
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = tile[511 - i];
}
__global__ void pipeline_copy(int* x) {
    __shared__ int tile[512];
    auto pipeline = cuda::make_pipeline();
    pipeline.producer_acquire();
    for (int i = threadIdx.x; i < 512; i += 128) cuda::memcpy_async(tile + i, x + i, 4, pipeline);
    pipeline.producer_commit();
    pipeline.consumer_wait();
    __syncthreads();
    for (int i = threadIdx.x; i < 512; i += 128) x[i] = tile[511 - i];
}

__global__ void keep_positive(const int* x, int* kept, int* count) {
    int value = x[blockIdx.x * blockDim.x + threadIdx.x], first;
    if (value <= 0) return;
    auto group = cg::coalesced_threads();
    if (group.thread_rank() == 0) first = atomicAdd(count, group.size());
    kept[group.shfl(first, 0) + group.thread_rank()] = value;
}

__global__ void atomic_references(const int* x, double* sum, int* least, uint8_t* odd) {
    int value = x[blockIdx.x * blockDim.x + threadIdx.x];
    cuda::atomic_ref<double, cuda::thread_scope_device>(*sum).fetch_add(value);
    cuda::atomic_ref<int>(*least).fetch_min(value, cuda::memory_order_relaxed);
    cuda::atomic_ref<uint8_t, cuda::thread_scope_device>(odd[1]).fetch_add(value & 1);
}

__global__ void complex_numbers(cuda::std::complex<double>* z) {
    z[threadIdx.x] = exp(z[threadIdx.x]) / sqrt(z[threadIdx.x] + 1.0);
}

__global__ void philox(uint64_t seed, uint4* out) {
    curandStatePhilox4_32_10_t state;
    curand_init(seed, threadIdx.x, 0, &state);
    out[threadIdx.x] = curand4(&state);
}
__global__ void xorwow_skips(unsigned* stepped, unsigned* skipped) {
    curandState one, other;
    curand_init(7, threadIdx.x, 0, &one);
    curand_init(7, threadIdx.x, 1000, &other);
    for (int i = 0; i < 1000; i++) curand(&one);
    stepped[threadIdx.x] = curand(&one);
    skipped[threadIdx.x] = curand(&other);
}
__global__ void distributions(float* out) {
    curandStateMRG32k3a state;
    curand_init(7, threadIdx.x, 0, &state);
    for (int i = threadIdx.x; i < 8192; i += blockDim.x) {
        out[i] = curand_uniform(&state);
        out[8192 + i] = curand_normal_double(&state);
        out[16384 + i] = curand_poisson(&state, 4);
    }
}
""")


def in_groups(size, function):
    return lambda x: np.broadcast_to(function(x.reshape(-1, size)), (512 // size, size)).ravel()


BLOCK_ALGORITHMS = {
    "cub_sort": np.sort,
    "cub_merge_sort": lambda x: np.sort(x)[::-1],
    "cub_scan": np.cumsum,
    "cub_reduce": lambda x: [x.sum(), x.max(), *x[2:]],
    "cub_histogram": lambda x: np.bincount(x & 511, minlength=512),
    "cub_warp_scan": in_groups(16, lambda rows: rows.cumsum(axis=1)),
    "tile_reduce": in_groups(8, lambda rows: rows.max(axis=1, keepdims=True)),
    "tile_scan": in_groups(32, lambda rows: rows.cumsum(axis=1)),
    "two_warp_tiles": in_groups(64, lambda rows: rows.sum(axis=1, keepdims=True)),
    "labeled_groups": in_groups(32, lambda rows: np.tile(rows.reshape(-1, 8, 4).sum(axis=1), 8)),
    "group_copy": np.flip,
    "barrier_copy": np.flip,
    "pipeline_copy": np.flip,
}


@pytest.fixture
def x():
    return np.random.default_rng(0).integers(-100_000, 100_000, 512, np.int32)


@pytest.mark.parametrize("kernel", BLOCK_ALGORITHMS)
def test_block_algorithm(module, kernel, x):
    expected = BLOCK_ALGORITHMS[kernel](x.copy())
    module.run(kernel, x, block=128)
    np.testing.assert_array_equal(x, expected)


def test_coalesced_groups(module, x):
    kept, count = np.zeros_like(x), np.zeros(1, np.int32)
    module.run("keep_positive", x, kept, count, grid=4, block=128)
    np.testing.assert_array_equal(np.sort(kept[: count[0]]), np.sort(x[x > 0]))


def test_atomic_references(module, x):
    total, least, odd = np.zeros(1), np.zeros(1, np.int32), np.zeros(4, np.uint8)
    module.run("atomic_references", x, total, least, odd, grid=8, block=64)
    assert (total, least, odd.tolist()) == (x.sum(), x.min(), [0, (x & 1).sum() % 256, 0, 0])


def test_complex_numbers(module):
    z = np.random.default_rng(0).normal(size=64).view(np.complex128)
    expected = np.exp(z) / np.sqrt(z + 1)
    module.run("complex_numbers", z)
    np.testing.assert_allclose(z, expected, 1e-13)


def philox(counter, key):
    """Philox4x32-10, as Salmon et al. define it."""
    for _ in range(10):
        first_high, first = divmod(0xD2511F53 * counter[0], 2**32)
        second_high, second = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [
            second_high ^ counter[1] ^ key[0],
            second,
            first_high ^ counter[3] ^ key[1],
            first,
        ]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_philox_gives_the_published_sequence(module):
    out = np.zeros((32, 4), np.uint32)
    module.run("philox", np.uint64(5 << 32 | 9), out)
    assert out.tolist() == [philox([0, 0, lane, 0], [9, 5]) for lane in range(32)]


def test_xorwow_skips_ahead(module):
    stepped, skipped = np.zeros((2, 32), np.uint32)
    module.run("xorwow_skips", stepped, skipped)
    np.testing.assert_array_equal(stepped, skipped)
    assert len(set(stepped)) == 32


def test_distributions_have_their_moments(module):
    out = np.zeros((3, 8192), np.float32)
    module.run("distributions", out)
    np.testing.assert_allclose(out.mean(axis=1), [0.5, 0, 4], atol=0.08)
    np.testing.assert_allclose(out.var(axis=1), [1 / 12, 1, 4], rtol=0.08)
