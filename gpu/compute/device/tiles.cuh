// Matrix products. Each form is given the same three functions:
//
//   left(row, k, count), right(col, k, count)   a run of an operand, along the way its memory runs
//   finish(row, col, count, totals)             what is done with a run of the result
//
// and `begin()`, which waits for the kernel's inputs. An operand that is `early` is a constant, so
// its first part travels while the kernel before this one still runs.

// The part of the result that a block makes.
template <class Index, int ROWS, int COLUMNS> struct Tile {
    const Index height, width, depth;
    const uint32 down = cdiv(height, ROWS), across = cdiv(width, COLUMNS);
    const Index batch = blockIdx.x / down / across;
    // Blocks that start together share their columns, so a wide right side is read from memory once.
    const Index top = Index(blockIdx.x % down) * ROWS;
    const Index left = Index(blockIdx.x / down % across) * COLUMNS;
    const Index bottom = min(top + ROWS, height);

    __device__ Tile(Index height, Index width, Index depth)
        : height(height), width(width), depth(depth) {}
};

// Without tensor cores, for any type. A block makes 64 x 64 from slabs in shared memory, and each
// thread keeps 4 x 4 of that in registers.
template <class T, bool LEFT_ALONG_K, bool RIGHT_ALONG_K> struct PlainProduct {
    static constexpr int SIDE = 64, SLAB = 16, PATCH = 4, LOADS = SIDE * SLAB / BLOCK;

    // Where a thread's nth load lies in a slab. Neighbouring threads load neighbouring elements.
    template <bool ALONG_K> static __device__ int2 spot(int nth) {
        const int element = nth * BLOCK + threadIdx.x;
        return ALONG_K ? make_int2(element / SLAB, element % SLAB)
                       : make_int2(element % SIDE, element / SIDE);
    }

    template <class Index, class Left, class Right, class Finish, class Begin>
    static __device__ void multiply(Tile<Index, SIDE, SIDE> tile, Left left, Right right,
                                    Finish finish, Begin begin) {
        // Padding spreads a column over the banks, and keeps a patch aligned for one wide load.
        __shared__ __align__(16) T slab_a[SLAB][SIDE + PATCH], slab_b[SLAB][SIDE + PATCH];
        const int y = threadIdx.x * PATCH / SIDE * PATCH, x = threadIdx.x * PATCH % SIDE;
        T totals[PATCH][PATCH] = {};
        begin();

        // Each round fetches the next slab into registers while it multiplies the current one.
        for (Index next = 0; next < tile.depth + SLAB; next += SLAB) {
            T next_a[LOADS] = {}, next_b[LOADS] = {};
#pragma unroll
            for (int nth = 0; nth < LOADS; ++nth) {
                const int2 p = spot<LEFT_ALONG_K>(nth), q = spot<RIGHT_ALONG_K>(nth);
                const Index row = tile.top + p.x, col = tile.left + q.x;
                if (row < tile.height && next + p.y < tile.depth)
                    next_a[nth] = T(left(row, next + p.y, 1)[0]);
                if (col < tile.width && next + q.y < tile.depth)
                    next_b[nth] = T(right(col, next + q.y, 1)[0]);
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
                const int2 p = spot<LEFT_ALONG_K>(nth), q = spot<RIGHT_ALONG_K>(nth);
                slab_a[p.y][p.x] = next_a[nth];
                slab_b[q.y][q.x] = next_b[nth];
            }
            __syncthreads();
        }

        // The results leave through shared memory, a quarter at a time: stores then coalesce, and
        // the code of `finish` is there once and not sixteen times.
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
                const Index row = tile.top + p.y * PATCH + i, col = tile.left + p.x;
                if (row < tile.height && col < tile.width) finish(row, col, 1, {slab_a[p.y][p.x]});
            }
            __syncthreads();
        }
    }
};

// For a few rows, where all the time goes into reading the right side. A block owns some columns,
// and each thread holds up to HELD runs of them in registers, so that all its loads are in flight
// at once. Every row then passes over what is held.
template <class T, int DEPTH, int RUN, int HELD, bool ALONG_K, bool EARLY> struct FewRowsProduct {
    template <class Index, int ROWS, int COLUMNS, class Left, class Right, class Finish, class Begin>
    static __device__ void multiply(Tile<Index, ROWS, COLUMNS> tile, Left left, Right right,
                                    Finish finish, Begin begin) {
        constexpr int WIDE = ALONG_K ? 1 : RUN, DEEP = RUN / WIDE;  // The sides of a run.
        constexpr int ACROSS = COLUMNS / WIDE, DOWN = BLOCK / ACROSS, STEP = DOWN * DEEP;
        // Threads with the same columns are NEAREST apart, in PARTS different warps.
        constexpr int NEAREST = ALONG_K ? 1 : ACROSS, PARTS = ALONG_K ? 1 : BLOCK / WARP;
        static_assert(ALONG_K ? DOWN <= WARP : ACROSS <= WARP);
        __shared__ T parts[ROWS][PARTS][COLUMNS];
        const int x = (ALONG_K ? threadIdx.x / DOWN : threadIdx.x % ACROSS) * WIDE;
        const int y = ALONG_K ? threadIdx.x % DOWN : threadIdx.x / ACROSS;
        const int part = ALONG_K ? 0 : threadIdx.x / WARP;
        // Threads past the last column repeat its run, which spares their loads a branch.
        const Index col = min(tile.left + x, (tile.width - 1) / WIDE * WIDE);

        auto each = [&](int first, auto visit) {
#pragma unroll
            for (int n = 0; n < HELD; ++n) {
                const int k = first + n * STEP + y * DEEP;
                if (DEPTH % (HELD * STEP) == 0 || k < DEPTH)
                    visit(n, k, run_length<DEEP>(k, DEPTH));
            }
        };
        decltype(right(0, 0, 0)) held[HELD];
        if (!EARLY) begin();
#pragma unroll 1
        for (int first = 0; first < DEPTH; first += HELD * STEP) {
            each(first, [&](int n, int k, int count) {
                held[n] = right(col, k, ALONG_K ? count : run_length<WIDE>(col, tile.width));
            });
            if (EARLY && first == 0) begin();
#pragma unroll 1
            for (int row = 0; row < tile.bottom - tile.top; ++row) {
                T totals[WIDE] = {};
                each(first, [&](int n, int k, int count) {
                    const auto factors = left(tile.top + row, k, count);
#pragma unroll
                    for (int slot = 0; slot < RUN; ++slot)
                        if (slot / WIDE < count)
                            add_product(totals[slot % WIDE], T(factors[slot / WIDE]), T(held[n][slot]));
                });
#pragma unroll
                for (int slot = 0; slot < WIDE; ++slot) {
#pragma unroll
                    for (int distance = NEAREST; distance < NEAREST * DOWN / PARTS; distance *= 2)
                        totals[slot] += shuffle_xor(totals[slot], distance);
                    T& sum = parts[row][part][x + slot];
                    if (y % (DOWN / PARTS) == 0) sum = first ? sum + totals[slot] : totals[slot];
                }
            }
        }
        __syncthreads();
        static_assert(ROWS * COLUMNS <= BLOCK);
        const int row = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
        if (tile.top + row >= tile.bottom || tile.left + column >= tile.width) return;
        T total = 0;
#pragma unroll
        for (int n = 0; n < PARTS; ++n) total += parts[row][n][column];
        finish(tile.top + row, tile.left + column, 1, {total});
    }
};
