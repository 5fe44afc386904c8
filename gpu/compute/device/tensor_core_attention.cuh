// Attention on tensor cores. Each warp keeps 16 queries, their scores for a slab of keys, and their
// totals in registers, while the next slab is fetched. DEPTH and the tile's width are rounded up
// to whole fragments.
template <class T, int DEPTH, int RUN, bool ZEROES_NANS> struct TensorCoreAttention {
    static constexpr int KEYS = 64;

    template <class Index, int ROWS, int WIDTH, class Queries, class Keys, class Score, class Values,
              class Finish>
    static __device__ void attend(Tile<Index, ROWS, WIDTH> tile, Index length, Queries queries,
                                  Keys keys, Score score, Values values, Finish finish) {
        constexpr int THREADS = ROWS / 16 * WARP;
        struct Memory {
            Slab<T, ROWS, DEPTH, true> queries;
            Slab<T, KEYS, DEPTH, true> keys[2];
            Slab<T, WIDTH, KEYS, false> values[2];
        };
        Memory& memory = *reinterpret_cast<Memory*>(dynamic_shared);
        const int y = threadIdx.x / WARP * 16;
        const Index zero = 0;
        memory.queries.template fill<THREADS>(queries, tile.top, tile.height, zero, tile.depth);

        RunningSoftmax<float> softmax[2];  // A thread has a share of two rows.
        Patch totals[WIDTH / 16];
        auto half = [](int nth) { return nth % 4 / 2; };
        // The first round only fetches.
#pragma unroll 1
        for (Index first = -KEYS, now = 1; first < length; first += KEYS, now ^= 1) {
            if (const Index next = first + KEYS; next < length) {
                memory.keys[now ^ 1].template fill<THREADS>(keys, next, length, zero, tile.depth);
                memory.values[now ^ 1].template fill<THREADS>(values, zero, tile.width, next, length);
            }
            commit_fetches();
            if (first < 0) continue;
            await_fetches<1>();
            __syncthreads();

            Patch scores[KEYS / 16];
#pragma unroll
            for (int k = 0; k < DEPTH; k += 16) {
                const Fragment query = memory.queries.fragment(y, k);
#pragma unroll
                for (int j = 0; j < KEYS / 16; ++j)
                    scores[j].add(query, memory.keys[now].fragment(16 * j, k), T{});
            }
            float tops[2] = {-infinity<float>(), -infinity<float>()}, shrink[2];
#pragma unroll
            for (int n = 0; n < KEYS / 2; ++n) {
                const Index row = min(tile.top + y + Patch::row(n), tile.height - 1);
                const Index key = first + n / 8 * 16 + Patch::column(n % 8);
                float& scored = scores[n / 8][n % 8];
                scored = float(score(row, min(key, length - 1), {scored})[0]);
                if (key >= length) scored = -infinity<float>();
                tops[half(n)] = fmaxf(tops[half(n)], scored);
            }
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                for (int distance = 1; distance < 4; distance *= 2)
                    tops[h] = fmaxf(tops[h], shuffle_xor(tops[h], distance));
                shrink[h] = softmax[h].admit(tops[h]);
            }
#pragma unroll
            for (int n = 0; n < WIDTH / 2; ++n) totals[n / 8][n % 8] *= shrink[half(n)];
#pragma unroll
            for (int j = 0; j < KEYS / 16; ++j) {
                Run<T, 8> weights;  // A patch's order is also that of a fragment.
#pragma unroll
                for (int n = 0; n < 8; ++n) {
                    const float weight = softmax[half(n)].weight(scores[j][n]);
                    softmax[half(n)].sum += weight;
                    weights[n] = T::nearest(weight);
                }
                Fragment left;
                memcpy(&left, &weights, sizeof left);
#pragma unroll
                for (int x = 0; x < WIDTH / 16; ++x)
                    totals[x].add(left, memory.values[now].fragment(16 * x, 16 * j), T{});
            }
            __syncthreads();
        }

        await_fetches<0>();  // With no keys, the queries are still on their way.
        __syncthreads();
        auto* parts = reinterpret_cast<float(*)[WIDTH + 8]>(dynamic_shared);
        float scale[2];
        bool blank[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            float sum = softmax[h].sum;
            for (int distance = 1; distance < 4; distance *= 2) sum += shuffle_xor(sum, distance);
            scale[h] = 1 / sum, blank[h] = is_blank<ZEROES_NANS>(sum, length);
        }
#pragma unroll
        for (int x = 0; x < WIDTH / 16; ++x) {
#pragma unroll
            for (int n = 0; n < 8; ++n)
                totals[x][n] = blank[half(n)] ? 0 : totals[x][n] * scale[half(n)];
            totals[x].write(parts, y, 16 * x);
        }
        __syncthreads();
        finish_tile<THREADS, RUN, 1>(tile, parts, finish);
    }
};
