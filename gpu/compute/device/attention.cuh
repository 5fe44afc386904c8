// softmax(score(queries @ keys)) @ values, without storing the scores. The functions are a
// product's, with `score(row, key, product)` for the scale and the mask.

// A softmax that takes its scores a few at a time: the greatest so far, and the sum of the weights.
template <class Real> struct RunningSoftmax {
    Real top = -infinity<Real>(), sum = 0;

    // A row that is all masked so far has weights of 0, not NaN.
    __device__ Real weight(Real score) const {
        return exp(score - (top == -infinity<Real>() ? 0 : top));
    }
    // Makes room for `score`, and returns what all that was weighted so far must shrink by.
    __device__ Real admit(Real score) {
        const Real before = top;
        top = fmax(top, score);
        const Real shrink = weight(before);
        sum *= shrink;
        return shrink;
    }
};

// Whether a query's result is zeros, given the sum of its weights.
template <bool ZEROES_NANS, class Real> __device__ bool is_blank(Real sum, int64 keys) {
    return ZEROES_NANS ? !(sum > 0) : keys == 0;
}

// Without tensor cores. A team of LANES threads takes one query and one key at a time. A block has
// `abreast` queries, and its other teams take other keys, as do the gridDim.y blocks that share it.
template <class Index, class Real, int DEPTH, int WIDTH, int LANES, int RUN, bool ZEROES_NANS>
struct PlainAttention {
    static constexpr int TEAMS = BLOCK / LANES, STEP = LANES * RUN;
    static constexpr int DEEP = cdiv(DEPTH, STEP), WIDE = cdiv(WIDTH, STEP);
    const Index height, length;
    const int abreast;
    const uint32 down = cdiv(height, abreast);
    const Index batch = blockIdx.x / down, top = Index(blockIdx.x % down) * abreast;

    struct Part {
        RunningSoftmax<Real> softmax;
        Real totals[WIDTH | 1];  // An odd size puts the teams in different banks.
    };

    __device__ PlainAttention(Index height, Index length, int abreast)
        : height(height), length(length), abreast(abreast) {}

    template <class Queries, class Keys, class Score, class Values, class Finish>
    __device__ void attend(void* partials, uint32* tickets, Queries queries, Keys keys, Score score,
                           Values values, Finish finish) const {
        const int team = threadIdx.x / LANES, sharers = TEAMS / abreast;
        const int splits = partials ? gridDim.y : 1, split = partials ? blockIdx.y : 0;
        const Index row = min(top + team % abreast, height - 1);
        Real query[DEEP][RUN] = {}, totals[WIDE][RUN] = {};
        each<DEPTH>(queries, row, [&](int n, int slot, Real q) { query[n][slot] = q; });

        RunningSoftmax<Real> softmax;
#pragma unroll 2
        for (Index first = split * sharers; first < length; first += splits * sharers) {
            const Index wanted = first + team / abreast, key = min(wanted, length - 1);
            Real product = 0, value[WIDE][RUN] = {};
            each<DEPTH>(keys, key, [&](int n, int slot, Real k) {
                add_product(product, query[n][slot], k);
            });
            each<WIDTH>([&](Index at, Index col, int count) { return values(col, at, count); }, key,
                        [&](int n, int slot, Real v) { value[n][slot] = wanted < length ? v : 0; });
#pragma unroll
            for (int distance = 1; distance < LANES; distance *= 2)
                product += shuffle_xor(product, distance);
            Real scored = Real(score(row, key, {product})[0]);
            if (wanted >= length) scored = -infinity<Real>();
            const Real shrink = softmax.admit(scored), weight = softmax.weight(scored);
            softmax.sum += weight;
#pragma unroll
            for (int n = 0; n < WIDE; ++n)
#pragma unroll
                for (int slot = 0; slot < RUN; ++slot)
                    totals[n][slot] = fma(weight, value[n][slot], totals[n][slot] * shrink);
        }

        __shared__ Real memory[TEAMS * sizeof(Part) / sizeof(Real)];
        Part* parts = reinterpret_cast<Part*>(memory);
        if (threadIdx.x % LANES == 0) parts[team].softmax = softmax;
#pragma unroll
        for (int n = 0; n < WIDE * RUN; ++n) {
            const int col = n / RUN * STEP + threadIdx.x % LANES * RUN + n % RUN;
            if (col < WIDTH) parts[team].totals[col] = totals[n / RUN][n % RUN];
        }
        __syncthreads();
        int count = sharers;
        if (splits > 1) {
            Part* shared = static_cast<Part*>(partials) + blockIdx.x * splits * abreast;
            merge(parts, count, [&](int y, int col, RunningSoftmax<Real> all, Real total) {
                Part& mine = shared[split * abreast + y];
                mine.totals[col] = total;
                if (col == 0) mine.softmax = all;
            });
            if (!finishes_last(tickets)) return;
            parts = shared, count = splits;
        }
        merge(parts, count, [&](int y, int col, RunningSoftmax<Real> all, Real total) {
            finish(top + y, col, 1, {is_blank<ZEROES_NANS>(all.sum, length) ? 0 : total / all.sum});
        });
    }

  private:
    // Visits this thread's share of a query, a key or a value.
    template <int SIZE, class Read, class Visit>
    __device__ void each(Read read, Index at, Visit visit) const {
#pragma unroll
        for (int n = 0; n < cdiv(SIZE, STEP); ++n) {
            const int start = n * STEP + threadIdx.x % LANES * RUN;
            if (SIZE % STEP && start >= SIZE) break;
            const int count = run_length<RUN>(start, SIZE);
            const auto run = read(at, start, count);
#pragma unroll
            for (int slot = 0; slot < RUN; ++slot)
                if (slot < count) visit(n, slot, Real(run[slot]));
        }
    }

    // Adds up, in order, the `count` parts that each query has.
    template <class Visit> __device__ void merge(const Part* parts, int count, Visit visit) const {
#pragma unroll 1
        for (int i = threadIdx.x; i < abreast * WIDTH && top + i / WIDTH < height; i += BLOCK) {
            const Part* own = parts + i / WIDTH;
            RunningSoftmax<Real> all;
            Real total = 0;
#pragma unroll 4
            for (int n = 0; n < count; ++n) all.top = fmax(all.top, own[n * abreast].softmax.top);
#pragma unroll 4
            for (int n = 0; n < count; ++n) {
                const Part& part = own[n * abreast];
                const Real weight = all.weight(part.softmax.top);
                add_product(all.sum, part.softmax.sum, weight);
                add_product(total, part.totals[i % WIDTH], weight);
            }
            visit(i / WIDTH, i % WIDTH, all, total);
        }
    }
};
