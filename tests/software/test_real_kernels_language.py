"""C++ as people write it: calls, recursion, virtual functions, structs and each kind of memory."""

import numpy as np

from tests.software.launching import module_of

module = module_of(r"""
#include <cuda_pipeline.h>

__device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__global__ void recurse(int* out) { out[threadIdx.x] = fibonacci(threadIdx.x); }

__device__ float twice(float x) { return 2 * x; }
__device__ float square(float x) { return x * x; }
__device__ float (*operations[])(float) = {twice, square};
__global__ void by_pointer(float* x) {
    x[threadIdx.x] = operations[threadIdx.x % 2](x[threadIdx.x]);
}

struct Shape { __device__ virtual int area() const = 0; int side; };
struct Square : Shape { __device__ int area() const override { return side * side; } };
struct Strip : Shape { __device__ int area() const override { return side; } };
__device__ __noinline__ int area_of(const Shape& shape) { return shape.area(); }
__global__ void virtual_calls(int* out) {
    Square square;
    Strip strip;
    square.side = strip.side = threadIdx.x;
    out[threadIdx.x] = threadIdx.x % 2 ? area_of(square) : area_of(strip);
}

struct Affine { char tag; double scale; short offsets[5]; };
__device__ __noinline__ Affine doubled(Affine map) { map.scale *= 2; return map; }
__global__ void by_value(Affine map, const __grid_constant__ Affine same, double* out) {
    int t = threadIdx.x;
    out[t] = doubled(map).scale * t + map.offsets[t % 5] + same.offsets[(t + 1) % 5] + map.tag;
}

__device__ __noinline__ float block_sum(float value) {
    __shared__ float partial[8];
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) sum += partial[warp];
    return sum;
}
__global__ void barriers_in_a_call(float* x) {
    float value = x[threadIdx.x], centred = value - block_sum(value) / blockDim.x;
    x[threadIdx.x] = centred * rsqrtf(block_sum(centred * centred) / blockDim.x);
}

__global__ void sort_rows(int* rows) {
    int row[16];
    for (int i = 0; i < 16; i++) {
        int value = rows[16 * threadIdx.x + i], j = i;
        for (; j > 0 && row[j - 1] > value; j--) row[j] = row[j - 1];
        row[j] = value;
        __syncthreads();
    }
    memcpy(rows + 16 * threadIdx.x, row, sizeof row);
}

__constant__ int primes[] = {2, 3, 5, 7};
__device__ int squares[] = {0, 1, 4, 9};
__device__ __noinline__ int element(const int* anywhere, int i) { return anywhere[i]; }
__global__ void generic_pointers(const int* global, int* out) {
    __shared__ int shared[4];
    int t = threadIdx.x, local[4] = {t, t + 1, t + 2, t + 3};
    if (t < 4) shared[t] = -t;
    __syncthreads();
    const int* places[] = {global, shared, local, primes, squares};
    out[t] = element(places[t / 4], t % 4);
}

__global__ void pointers_in_memory(int* a, int* b, int** table) {
    table[threadIdx.x] = (threadIdx.x % 2 ? a : b) + threadIdx.x;
    __syncthreads();
    *table[31 - threadIdx.x] = threadIdx.x + 1;
}

__global__ void reverse_large(float4* x, int n) {
    extern __shared__ float4 tile[];
    for (int i = threadIdx.x; i < n; i += blockDim.x)
        __pipeline_memcpy_async(tile + i, x + i, sizeof(float4));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = tile[n - 1 - i];
}

__global__ void last_block_adds_up(const int* x, volatile int* partial, unsigned* done, int* all) {
    __shared__ int sum;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    atomicAdd(&sum, __ldg(x + blockIdx.x * blockDim.x + threadIdx.x));
    __syncthreads();
    if (threadIdx.x) return;
    partial[blockIdx.x] = sum;
    __threadfence();
    if (atomicInc(done, gridDim.x) == gridDim.x - 1)
        for (int block = 0; block < gridDim.x; block++) *all += partial[block];
}

__global__ void wide_integers(const uint64_t* a, const uint64_t* b, uint64_t* out) {
    int t = threadIdx.x;
    out[t] = (unsigned __int128)a[t] * a[t] % b[t];
}

__global__ void interpret(const char* program, int* out) {
    int value = threadIdx.x;
    for (const char* op = program + threadIdx.x % 3; *op; op++) switch (*op) {
        case 'a': value += 7; break;
        case 'b': value *= 3; break;
        case 'c': value ^= 0x55; break;
        case 'd': value >>= 1; break;
        case 'e': value = -value; break;
        case 'f': if (value % 2) goto done; break;
        default: value--;
    }
done:
    out[threadIdx.x] = value;
}

__global__ void print(double x) {
    printf("%d %5.2f %s %c %llx %lu%%|%-4u|%e\n", -3, x, "text", 'q', 1ULL << 40, sizeof x, 7u, x);
}
""")

LANES = np.arange(32)


def test_recursion(module):
    out = np.zeros(12, np.int32)
    module.run("recurse", out, block=12)
    assert out.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89]


def test_function_pointers(module):
    x = LANES.astype(np.float32)
    module.run("by_pointer", x)
    np.testing.assert_array_equal(x, np.where(LANES % 2, LANES**2, 2 * LANES))


def test_virtual_functions(module):
    out = np.zeros(32, np.int32)
    module.run("virtual_calls", out)
    np.testing.assert_array_equal(out, np.where(LANES % 2, LANES**2, LANES))


def test_structs_by_value(module):
    layout = np.dtype([("tag", "i1"), ("scale", "f8"), ("offsets", "i2", 5)], align=True)
    offsets = np.array([10, -20, 30, -40, 50])
    affine, out = np.array([(3, 0.25, offsets)], layout)[0], np.zeros(32)
    module.run("by_value", affine, affine, out)
    np.testing.assert_array_equal(
        out, LANES / 2 + offsets[LANES % 5] + offsets[(LANES + 1) % 5] + 3
    )


def test_barriers_inside_a_called_function(module):
    x = np.random.default_rng(0).normal(3, 2, 256).astype(np.float32)
    expected = (x - x.mean()) / x.std()
    module.run("barriers_in_a_call", x, block=256)
    np.testing.assert_allclose(x, expected, atol=1e-5)


def test_local_arrays_survive_barriers(module):
    rows = np.random.default_rng(0).integers(-99, 99, (64, 16), np.int32)
    expected = np.sort(rows)
    module.run("sort_rows", rows, block=64)
    np.testing.assert_array_equal(rows, expected)


def test_a_generic_pointer_reaches_every_space(module):
    out = np.zeros((5, 4), np.int32)
    module.run("generic_pointers", np.array([9, 8, 7, 6], np.int32), out, block=20)
    expected = [[9, 8, 7, 6], [0, -1, -2, -3], [8, 10, 12, 14], [2, 3, 5, 7], [0, 1, 4, 9]]
    assert out.tolist() == expected


def test_pointers_pass_through_memory(module):
    a, b = np.zeros((2, 32), np.int32)
    module.run("pointers_in_memory", a, b, np.zeros(32, np.uint64))
    np.testing.assert_array_equal(a, (32 - LANES) * (LANES % 2))
    np.testing.assert_array_equal(a + b, 32 - LANES)


def test_asynchronous_copies_into_large_shared_memory(module):
    x = np.arange(16_000, dtype=np.float32).reshape(-1, 4)
    expected = x[::-1].copy()
    module.run("reverse_large", x, np.int32(len(x)), block=128, shared=x.nbytes)
    np.testing.assert_array_equal(x, expected)


def test_the_last_block_sees_the_others(module):
    x = np.random.default_rng(0).integers(-99, 99, 200 * 64, np.int32)
    partial, done, total = (np.zeros(size, np.int32) for size in (200, 1, 1))
    module.run("last_block_adds_up", x, partial, done, total, grid=200, block=64)
    assert total == x.sum()


def test_128_bit_integers(module):
    a, b, out = np.random.default_rng(0).integers(1, 2**64, (3, 32), np.uint64)
    module.run("wide_integers", a, b, out)
    assert out.tolist() == [pow(x, 2, m) for x, m in zip(a.tolist(), b.tolist(), strict=True)]


def test_a_switch_in_a_divergent_loop(module):
    program = "abcxdefbadf"
    steps = {"a": (7).__add__, "b": (3).__mul__, "c": (0x55).__xor__, "d": (1).__rrshift__}
    steps |= {"e": int.__neg__, "f": int, "x": (1).__rsub__}

    def interpret(value):
        for op in program[value % 3 :]:
            if op == "f" and value % 2:
                break
            value = steps[op](value)
        return value

    out = np.zeros(32, np.int32)
    module.run("interpret", np.array([*program.encode(), 0], np.int8), out)
    assert out.tolist() == list(map(interpret, range(32)))


def test_printf(module):
    module.driver.take_stdout()
    module.run("print", np.float64(2.5), block=2)
    assert module.driver.take_stdout() == "-3  2.50 text q 10000000000 8%|7   |2.500000e+00\n" * 2
