// Products on tensor cores, for sm_80 and later: float16, bfloat16, and float as tf32.

// A run that an operand leaves in global memory, for `cp.async` to fetch.
template <class T, bool ALIGNED> struct Stored {
    const T* address;
    bool exists = true;  // If not, it is zeros.
};

__device__ inline void commit_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void await_fetches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Puts 16 bytes in shared memory, with zeros after the first `count` elements.
template <class T, int N> __device__ void fetch(T* to, Run<T, N> run, int count) {
#pragma unroll
    for (int slot = 1; slot < N; ++slot)
        if (slot >= count) run[slot] = {};
    store<true>(to, run, N);
}
template <class T, bool ALIGNED> __device__ void fetch(T* to, Stored<T, ALIGNED> from, int count) {
    constexpr int N = 16 / sizeof(T);
    if (!from.exists) {
        store<true>(to, Run<T, N>{}, N);
    } else if (count == N && is_aligned<uint4, ALIGNED>(from.address)) {
        const uint32 target = __cvta_generic_to_shared(to);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target),
                     "l"(__cvta_generic_to_global(from.address)) : "memory");
    } else {
        Run<T, N> run;
#pragma unroll
        for (int slot = 0; slot < N; ++slot) run[slot] = from.address[min(slot, count - 1)];
        fetch(to, run, count);
    }
}

// 16 rows or columns of an operand, by 32 bytes along k, as a warp holds them. Words 0 and 2 have
// the first eight rows, and words 0 and 1 the first half of k.
struct Fragment {
    uint32 words[4];
};

// A warp's 16 x 16 of a result. Of each eight columns a thread has two, in two rows.
struct Patch {
    float sums[2][4] = {};

    static __device__ int row(int nth) { return threadIdx.x % WARP / 4 + nth % 4 / 2 * 8; }
    static __device__ int column(int nth) { return nth / 4 * 8 + threadIdx.x % 4 * 2 + nth % 2; }
    __device__ float& operator[](int nth) { return sums[nth / 4][nth % 4]; }

#define MMA(FORM)                                                                              \
    for (int half = 0; half < 2; ++half)                                                       \
        asm("mma.sync.aligned." FORM " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
            : "+f"(sums[half][0]), "+f"(sums[half][1]), "+f"(sums[half][2]), "+f"(sums[half][3]) \
            : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]),              \
              "r"(b.words[half]), "r"(b.words[half + 2]))
    __device__ void add(Fragment a, Fragment b, float16) { MMA("m16n8k16.row.col.f32.f16.f16.f32"); }
    __device__ void add(Fragment a, Fragment b, bfloat16) { MMA("m16n8k16.row.col.f32.bf16.bf16.f32"); }
    __device__ void add(Fragment a, Fragment b, float) { MMA("m16n8k8.row.col.f32.tf32.tf32.f32"); }
#undef MMA

    template <int PITCH> __device__ void write(float (*to)[PITCH], int top, int left) {
#pragma unroll
        for (int nth = 0; nth < 8; nth += 2)
            store<true>(&to[top + row(nth)][left + column(nth)],
                        Run<float, 2>{(*this)[nth], (*this)[nth + 1]}, 2);
    }
};

// SIDE rows or columns of an operand, DEPTH along k, in shared memory. Its lines run the way that
// the operand's memory does, and their padding keeps a fragment's loads in different banks.
template <class T, int SIDE, int DEPTH, bool ALONG_K> struct Slab {
    static constexpr int RUN = 16 / sizeof(T), PADDING = ALONG_K ? RUN : 8;
    static constexpr int LINES = ALONG_K ? SIDE : DEPTH, LENGTH = ALONG_K ? DEPTH : SIDE;
    __align__(16) T lines[LINES][LENGTH + PADDING];

    // From `first` of `size` rows or columns, and from `start` of `depth`. The rest is zero.
    template <int THREADS, class Operand, class Index>
    __device__ void fill(Operand operand, Index first, Index size, Index start, Index depth) {
        constexpr int RUNS = LINES * LENGTH / RUN;
#pragma unroll
        for (int round = 0; round < cdiv(RUNS, THREADS); ++round) {
            const uint32 run = round * THREADS + threadIdx.x;
            if (RUNS % THREADS && run >= RUNS) break;
            const uint32 line = run / (LENGTH / RUN), along = run % (LENGTH / RUN) * RUN;
            const Index at = first + (ALONG_K ? line : along), k = start + (ALONG_K ? along : line);
            const int count = ALONG_K ? run_length<RUN>(k, depth) : run_length<RUN>(at, size);
            if (at < size && k < depth) fetch(&lines[line][along], operand(at, k, count), count);
            else store<true>(&lines[line][along], Run<T, RUN>{}, RUN);
        }
    }

    __device__ Fragment fragment(int first, int k) const {
        const int lane = threadIdx.x % WARP;
        Fragment f;
        if constexpr (sizeof(T) == 4) {
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                const int at = first + lane / 4 + n % 2 * 8, deep = k + lane % 4 + n / 2 * 4;
                asm("cvt.rna.tf32.f32 %0, %1;"
                    : "=r"(f.words[n]) : "f"(ALONG_K ? lines[at][deep] : lines[deep][at]));
            }
        } else {
#define LDMATRIX(ORDER, LINE)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" ORDER ".shared.b16 {%0,%1,%2,%3}, [%4];"     \
                 : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])     \
                 : "r"(uint32(__cvta_generic_to_shared(&LINE))) : "memory")
            const int at = first + lane / 8 % 2 * 8, deep = k + lane / 16 * 8;
            if constexpr (ALONG_K) LDMATRIX("", lines[at + lane % 8][deep]);
            else LDMATRIX(".trans", lines[deep + lane % 8][at]);
#undef LDMATRIX
        }
        return f;
    }
};

// Hands on a tile's totals, of which shared memory holds PARTS summands, in runs of RUN. The work
// on them is then ordinary elementwise code, with wide loads and stores.
template <int THREADS, int RUN, int PARTS, class Index, int ROWS, int COLUMNS, int PITCH, class Finish>
__device__ void finish_tile(Tile<Index, ROWS, COLUMNS> tile, const float (*parts)[PITCH],
                            Finish finish) {
#pragma unroll 1
    for (uint32 run = threadIdx.x; run < ROWS * COLUMNS / RUN; run += THREADS) {
        const uint32 y = run / (COLUMNS / RUN), x = run % (COLUMNS / RUN) * RUN;
        const Index row = tile.top + y, col = tile.left + x;
        if (row >= tile.height || col >= tile.width) continue;
        const int count = run_length<RUN>(col, tile.width);
        Run<float, RUN> totals = load<RUN, true>(&parts[y][x], count);
#pragma unroll
        for (int part = 1; part < PARTS; ++part) {
            const Run<float, RUN> more = load<RUN, true>(&parts[part * ROWS + y][x], count);
#pragma unroll
            for (int slot = 0; slot < RUN; ++slot) totals[slot] += more[slot];
        }
        finish(row, col, count, totals);
    }
}

template <bool ALONG, bool IS_EARLY> struct Operand {
    static constexpr bool ALONG_K = ALONG, EARLY = IS_EARLY;
};

// STAGES slabs of each operand, DEPTH deep, are in flight at once. Warps divide a tile DOWN by
// ACROSS ways and each slab SPLIT ways along k; those add up in a fixed order at the end.
template <class T, int DEPTH, int STAGES, int DOWN, int ACROSS, int SPLIT, int RUN, class A, class B>
struct TensorCoreProduct {
    template <class Index, int ROWS, int COLUMNS, class Left, class Right, class Finish, class Begin>
    static __device__ void multiply(Tile<Index, ROWS, COLUMNS> tile, Left left, Right right,
                                    Finish finish, Begin begin) {
        constexpr int THREADS = WARP * DOWN * ACROSS * SPLIT, STEP = 32 / sizeof(T);
        constexpr int TALL = ROWS / DOWN / 16, WIDE = COLUMNS / ACROSS / 16, AHEAD = STAGES - 1;
        struct Stage {
            Slab<T, ROWS, DEPTH, A::ALONG_K> a;
            Slab<T, COLUMNS, DEPTH, B::ALONG_K> b;
        };
        Stage* stages = reinterpret_cast<Stage*>(dynamic_shared);
        const int slabs = cdiv(tile.depth, DEPTH);
        auto fetch_slab = [&](int slab, bool of_a, bool of_b) {
            if (slab >= slabs) return;
            Stage& stage = stages[uint32(slab) % STAGES];
            const Index k = Index(slab) * DEPTH;
            if (of_a) stage.a.template fill<THREADS>(left, tile.top, tile.height, k, tile.depth);
            if (of_b) stage.b.template fill<THREADS>(right, tile.left, tile.width, k, tile.depth);
        };
#pragma unroll 1
        for (int slab = 0; slab < AHEAD; ++slab) fetch_slab(slab, A::EARLY, B::EARLY);
        begin();

        const int warp = threadIdx.x / WARP, part = warp / (DOWN * ACROSS);
        const int y = warp / ACROSS % DOWN * TALL * 16, x = warp % ACROSS * WIDE * 16;
        Patch patches[TALL][WIDE];
        // The first rounds only fetch, which keeps the operands' code in one place.
#pragma unroll 1
        for (int slab = -AHEAD; slab < slabs; ++slab) {
            if (slab >= 0) {
                await_fetches<AHEAD - 1>();
                __syncthreads();
            }
            fetch_slab(slab + AHEAD, slab >= 0 || !A::EARLY, slab >= 0 || !B::EARLY);
            commit_fetches();
            if (slab < 0) continue;
            const Stage& stage = stages[uint32(slab) % STAGES];
#pragma unroll
            for (int step = 0; step < DEPTH / SPLIT; step += STEP) {
                const int k = part * (DEPTH / SPLIT) + step;
                Fragment a[TALL];
#pragma unroll
                for (int i = 0; i < TALL; ++i) a[i] = stage.a.fragment(y + 16 * i, k);
#pragma unroll
                for (int j = 0; j < WIDE; ++j) {
                    const Fragment b = stage.b.fragment(x + 16 * j, k);
#pragma unroll
                    for (int i = 0; i < TALL; ++i) patches[i][j].add(a[i], b, T{});
                }
            }
        }

        __syncthreads();
        auto* parts = reinterpret_cast<float(*)[COLUMNS + 8]>(dynamic_shared);
#pragma unroll
        for (int i = 0; i < TALL; ++i)
#pragma unroll
            for (int j = 0; j < WIDE; ++j)
                patches[i][j].write(parts, part * ROWS + y + 16 * i, x + 16 * j);
        __syncthreads();
        finish_tile<THREADS, RUN, SPLIT>(tile, parts, finish);
    }
};
