// Reductions and scans. Elements combine in an order that only the shape decides, so the same
// inputs always give the same bits.

template <class T> struct Sum {
    T value = 0;
    __device__ void add(Sum other) { value += other.value; }
};
template <class T> struct Product {
    T value = 1;
    __device__ void add(Product other) { value *= other.value; }
};
template <class T> struct Max {
    T value = lowest<T>();
    __device__ void add(Max other) { value = maximum(value, other.value); }
};
template <class T> struct Min {
    T value = highest<T>();
    __device__ void add(Min other) { value = minimum(value, other.value); }
};

// The first NaN, else the first of the best. An index of -1 means none yet.
template <class T, bool Greatest> struct Ranked {
    T value = Greatest ? lowest<T>() : highest<T>();
    int64 index = -1;
    __device__ void add(Ranked other) {
        const bool was_nan = value != value, is_nan = other.value != other.value;
        const bool better = Greatest ? other.value > value : other.value < value;
        const bool tied = other.value == value || (is_nan && was_nan);
        const bool earlier = uint64(other.index) < uint64(index);
        if (better || is_nan > was_nan || (tied && earlier)) *this = other;
    }
};
template <class T> using ArgMax = Ranked<T, true>;
template <class T> using ArgMin = Ranked<T, false>;

// The total of the elements with the greatest key so far.
template <class Fold> struct Keyed : Fold {
    int64 key = -1;
    __device__ void add(Keyed other) {
        if (other.key > key) *this = other;
        else if (other.key == key) Fold::add(other);
    }
};

// One accumulator for each row of a run.
template <class Fold, int N> struct Folds {
    Fold items[N];
    __device__ Fold& operator[](int slot) { return items[slot]; }
    __device__ void add(const Folds& other) {
#pragma unroll
        for (int slot = 0; slot < N; ++slot) items[slot].add(other.items[slot]);
    }
};

// Where warps meet. Accumulators of different types share it.
template <int WORDS> __device__ uint64* exchange() {
    __shared__ uint64 words[WORDS];
    return words;
}

enum Order { CONTIGUOUS, STRIDED };

// A block holds several rows from `first` on, with a power of two of lanes for each. Neighbouring
// threads, and the RUN elements that each takes at once, follow memory: along a row if that is
// contiguous, else across rows. gridDim.y blocks share a long row.
template <class Index, Order ORDER, int THREADS, int RUN> struct Row {
    static constexpr int ALONG = ORDER == STRIDED ? 1 : RUN, ACROSS = RUN / ALONG;
    static constexpr int FOLD_WORDS = 4;
    const Index first, rows, columns;
    const int lanes, abreast = THREADS / lanes;
    const int lane = ORDER == STRIDED ? threadIdx.x / abreast : threadIdx.x % lanes;
    const int place = ORDER == STRIDED ? threadIdx.x % abreast : threadIdx.x / lanes;
    const Index index = first + place * ACROSS;
    // Threads past the last row have no elements, but take part in shuffles and barriers.
    const bool exists = index < rows;

    __device__ Row(Index first, Index rows, Index columns, int lanes)
        : first(first), rows(rows), columns(columns), lanes(lanes) {}

    __device__ bool leads() const { return exists && lane == 0; }

    // The length of the run at `col`.
    __device__ int count(Index col = 0) const {
        return ORDER == STRIDED ? run_length<RUN>(index, rows) : run_length<RUN>(col, columns);
    }

    template <class Visit> __device__ void each(Visit visit) const {
        const int start = (blockIdx.y * lanes + lane) * ALONG, step = gridDim.y * lanes * ALONG;
        const Index rounds = exists ? (columns - start + step - 1) / step : 0;
#pragma unroll(RUN == 1 ? 4 : 2)  // A counted loop lets several loads be in flight at once.
        for (Index round = 0; round < rounds; ++round)
            visit(start + round * step, count(start + round * step));
    }

    // Unrolled, so that `round` can pick registers in which the row is held.
    template <int ROUNDS, class Visit> __device__ void each(Visit visit) const {
        if (!exists) return;
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const Index col = (round * lanes + lane) * RUN;
            const bool full = (round + 1) * lanes * RUN <= columns;
            if (full || col < columns) visit(col, full ? RUN : count(col), round);
        }
    }

    // Gives every lane the total of all, and adds those of the earlier lanes to `before`.
    template <class Fold> __device__ void combine(Fold& total, Fold& before) const {
        const int thread = threadIdx.x;
        const int nearest = ORDER == STRIDED ? abreast : 1, span = nearest * lanes;
        for (int distance = nearest; distance < min(span, WARP); distance *= 2) {
            const Fold other = shuffle_xor(total, distance);
            if (thread & distance) before.add(other);
            total.add(other);
        }
        const int step = max(nearest, WARP);
        if (span <= step) return;
        // The threads of a warp that have the same row have the same total by now.
        constexpr int ALIKE = ORDER == STRIDED ? 1 : WARP, WORDS = sizeof(Fold) > 16 ? 4 : 2;
        Fold* totals = reinterpret_cast<Fold*>(exchange<THREADS / ALIKE * WORDS>());
        if (thread % ALIKE == 0) totals[thread / ALIKE] = total;
        __syncthreads();
        const int start = thread & ~(span - step);
        total = totals[start / ALIKE];
#pragma unroll 1
        for (int other = start + step; other < start + span; other += step) {
            if (other == thread) before.add(total);
            total.add(totals[other / ALIKE]);
        }
        __syncthreads();
    }

    template <class Fold> __device__ void combine(Fold& total) const {
        Fold unused;
        combine(total, unused);
    }

    // `combine` for a row that may be split, with the second stage in the same launch: each block
    // publishes its totals, and the last to do so adds them up. Only that block gets true.
    template <class... Fold>
    __device__ bool combine_split(void* partials, uint32* tickets, Fold&... folds) const {
#pragma unroll 1
        for (bool alone = gridDim.y == 1;; alone = true) {
            (combine(folds), ...);
            if (alone) return true;
            int slot = 0;
            if (leads()) ((parts<Fold>(partials, slot++)[blockIdx.y] = folds), ...);
            if (!finishes_last(tickets)) return false;
            slot = 0;
            ((folds = lane_total(parts<Fold>(partials, slot++), gridDim.y)), ...);
        }
    }

    // Each block scans one chunk of its rows. If there are several, a first launch with
    // `only_totals` adds up each chunk.
    template <class Fold, class Load, class Store>
    __device__ void scan(void* partials, bool only_totals, Load load, Store store) const {
        constexpr int ALONE = 4;  // Neighbours that a lane scans by itself.
        const Index chunk = cdiv(columns, gridDim.y), begin = chunk * blockIdx.y;
        const Index end = exists ? min(begin + chunk, columns) : 0;
        Fold carry;
        if (only_totals)
            for (Index col = begin + lane; col < end; col += lanes) carry.add(load(col));
        else
            carry = lane_total(parts<Fold>(partials, 0), blockIdx.y);
        if (gridDim.y > 1) combine(carry);
        if (only_totals) {
            if (leads()) parts<Fold>(partials, 0)[blockIdx.y] = carry;
            return;
        }
        for (Index tile = begin; tile < begin + chunk; tile += lanes * ALONE) {
            const Index start = tile + lane * ALONE;
            Fold total, before = carry, run[ALONE];
#pragma unroll
            for (int k = 0; k < ALONE; ++k) {
                if (start + k < end) total.add(load(start + k));
                run[k] = total;
            }
            combine(total, before);
            carry.add(total);
#pragma unroll
            for (int k = 0; k < ALONE; ++k) {
                run[k].add(before);
                if (start + k < end) store(start + k, {run[k].value});
            }
        }
    }

  private:
    // This row's totals, one for each block. Every accumulator of a kernel has a slot of its own.
    template <class Fold> __device__ Fold* parts(void* partials, int slot) const {
        static_assert(sizeof(Fold) <= FOLD_WORDS * sizeof(uint64));
        const uint32 totals = gridDim.x * abreast * gridDim.y;
        uint64* words = static_cast<uint64*>(partials) + slot * totals * FOLD_WORDS;
        return reinterpret_cast<Fold*>(words) + (blockIdx.x * abreast + place) * gridDim.y;
    }

    template <class Fold> __device__ Fold lane_total(const Fold* parts, int count) const {
        Fold total;
#pragma unroll 1
        for (int part = lane; exists && part < count; part += lanes) total.add(parts[part]);
        return total;
    }
};
