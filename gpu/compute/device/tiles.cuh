// The matrix product. A block of 256 threads makes a 64 x 64 tile of the result from slabs in
// shared memory, and each thread keeps 4 x 4 of it in registers.

template <class T> __device__ void add_product(T& total, T a, T b) {
    if constexpr (is_real<T>) total = fma(a, b, total);
    else total += a * b;
}

struct Tile {
    static constexpr int BLOCK = 256, SIDE = 64, SLAB = 16, PATCH = 4;
    static constexpr int LOADS = SIDE * SLAB / BLOCK;
    const Index height, width, depth;
    const uint32 down = (height + SIDE - 1) / SIDE, across = (width + SIDE - 1) / SIDE;
    const Index batch = blockIdx.x / across / down;
    const Index top = Index(blockIdx.x / across % down) * SIDE;
    const Index left = Index(blockIdx.x % across) * SIDE;

    __device__ Tile(Index height, Index width, Index depth)
        : height(height), width(width), depth(depth) {}

    // Where a thread's nth load lies in a slab. Neighbouring threads load neighbouring elements.
    template <bool AlongK> static __device__ int2 spot(int nth) {
        const int element = nth * BLOCK + threadIdx.x;
        return AlongK ? make_int2(element / SLAB, element % SLAB)
                      : make_int2(element % SIDE, element / SIDE);
    }

    template <class T, bool TransposedA, bool TransposedB, class A, class B, class Store>
    __device__ void multiply(A a, B b, Store store) const {
        // Padding spreads a column over the banks, and keeps a patch aligned for one wide load.
        __shared__ __align__(16) T slab_a[SLAB][SIDE + PATCH], slab_b[SLAB][SIDE + PATCH];
        const int y = threadIdx.x * PATCH / SIDE * PATCH, x = threadIdx.x * PATCH % SIDE;
        T totals[PATCH][PATCH] = {};

        // Each round fetches the next slab into registers while it multiplies the current one.
        for (Index next = 0; next < depth + SLAB; next += SLAB) {
            T next_a[LOADS], next_b[LOADS];
#pragma unroll
            for (int nth = 0; nth < LOADS; ++nth) {
                const int2 p = spot<!TransposedA>(nth), q = spot<TransposedB>(nth);
                const Index row = top + p.x, col = left + q.x;
                next_a[nth] = row < height && next + p.y < depth ? a(row, next + p.y) : 0;
                next_b[nth] = col < width && next + q.y < depth ? b(next + q.y, col) : 0;
            }
            if (next > 0) {
#pragma unroll 4
                for (int k = 0; k < SLAB; ++k)
#pragma unroll
                    for (int i = 0; i < PATCH; ++i)
#pragma unroll
                        for (int j = 0; j < PATCH; ++j)
                            add_product(totals[i][j], slab_a[k][y + i], slab_b[k][x + j]);
            }
            __syncthreads();
#pragma unroll
            for (int nth = 0; nth < LOADS; ++nth) {
                const int2 p = spot<!TransposedA>(nth), q = spot<TransposedB>(nth);
                slab_a[p.y][p.x] = next_a[nth];
                slab_b[q.y][q.x] = next_b[nth];
            }
            __syncthreads();
        }

        // The results leave through shared memory, a quarter at a time: stores then coalesce, and
        // the code of `store` is there once and not sixteen times.
#pragma unroll 1
        for (int i = 0; i < PATCH; ++i) {
#pragma unroll
            for (int j = 0; j < PATCH; ++j) {
                slab_a[y / PATCH][x + j] = totals[0][j];
#pragma unroll
                for (int up = 1; up < PATCH; ++up) totals[up - 1][j] = totals[up][j];
            }
            __syncthreads();
#pragma unroll 1
            for (int nth = 0; nth < LOADS; ++nth) {
                const int2 p = spot<false>(nth);
                const Index row = top + p.y * PATCH + i, col = left + p.x;
                if (row < height && col < width) store(row, col, slab_a[p.y][p.x]);
            }
            __syncthreads();
        }
    }
};
