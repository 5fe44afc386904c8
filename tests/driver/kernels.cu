#include <cooperative_groups.h>

extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);

__device__ int counter = 7;

extern "C" {

__global__ void affine(int* x, int a, int b, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = a * x[i] + b;
}

// Its parameters make a launch record of another length than affine's.
__global__ void store_sum(int* x, long long a, long long b, long long c, long long d, long long e) {
    *x = a + b + c + d + e;
}

__global__ void append(int* log, int value) { log[1 + atomicAdd(log, 1)] = value; }

__global__ void set_if_below(unsigned long long condition, const int* x, int limit) {
    cudaGraphSetConditional(condition, *x < limit);
}

__global__ void wait_for(volatile int* gate) {
    while (!*gate) {}
}

__global__ void meet(int* arrived) {
    atomicAdd(arrived, 1);
    while (atomicAdd(arrived, 0) < gridDim.x) {}
}

__global__ void through_shared(int* x, int at) {
    extern __shared__ volatile int cells[];
    cells[at] = *x;
    *x = cells[at] + counter;
}

__global__ void count_blocks(int* x) {
    atomicAdd(x, 1);
    cooperative_groups::this_grid().sync();
    x[1 + blockIdx.x] = *(volatile int*)x;
}

__global__ void say(int value) { printf("value %d of a line that is forty bytes\n", value); }
}
