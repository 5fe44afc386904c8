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
    Index index = -1;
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

template <class Fold> __device__ Fold shuffle_xor(Fold fold, int distance) {
    uint32 words[(sizeof(Fold) + 3) / 4] = {};
    memcpy(words, &fold, sizeof(Fold));
    for (uint32& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&fold, words, sizeof(Fold));
    return fold;
}

enum Order { CONTIGUOUS, STRIDED };

// A block of 256 threads holds several rows, with a power of two of lanes for each. Along x are
// the lanes if a row is contiguous in memory, else the rows. gridDim.y blocks share a long row.
template <Order order> struct Row {
    static constexpr int BLOCK = 256, WARP = 32;
    const Index rows, columns;
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int lane = order == STRIDED ? threadIdx.y : threadIdx.x;
    const int lanes = order == STRIDED ? blockDim.y : blockDim.x;
    const Index index = order == STRIDED ? Index(blockIdx.x) * blockDim.x + threadIdx.x
                                         : Index(blockIdx.x) * blockDim.y + threadIdx.y;
    // Threads past the last row have no elements, but take part in shuffles and barriers.
    const bool exists = index < rows;

    __device__ Row(Index rows, Index columns) : rows(rows), columns(columns) {}

    __device__ bool leads() const { return exists && lane == 0; }

    template <class Visit> __device__ void each(Visit visit) const {
        const int first = blockIdx.y * lanes + lane, step = gridDim.y * lanes;
        const Index rounds = exists ? uint64(columns - first + step - 1) / step : 0;
#pragma unroll 4  // A counted loop lets four loads be in flight at once.
        for (Index round = 0; round < rounds; ++round) visit(first + round * step);
    }

    // Gives every lane the total of all, and adds those of the earlier lanes to `before`.
    template <class Fold> __device__ void combine(Fold& total, Fold& before) const {
        const int nearest = order == STRIDED ? blockDim.x : 1, span = nearest * lanes;
        for (int distance = nearest; distance < min(span, WARP); distance *= 2) {
            const Fold other = shuffle_xor(total, distance);
            if (thread & distance) before.add(other);
            total.add(other);
        }
        const int step = max(nearest, WARP);
        if (span <= step) return;
        __shared__ uint64 words[(BLOCK * sizeof(Fold)) / sizeof(uint64)];
        Fold* totals = reinterpret_cast<Fold*>(words);
        totals[thread] = total;
        __syncthreads();
        const int first = thread & ~(span - step);
        total = totals[first];
#pragma unroll 1
        for (int other = first + step; other < first + span; other += step) {
            if (other == thread) before.add(total);
            total.add(totals[other]);
        }
        __syncthreads();
    }

    template <class Fold> __device__ void combine(Fold& total) const {
        Fold unused;
        combine(total, unused);
    }

    // `combine` for a row that may be split, with the second stage in the same launch: each block
    // publishes its totals, and the last to do so adds them up. Only that block gets true.
    template <class... Folds>
    __device__ bool combine_split(void* partials, uint32* tickets, Folds&... folds) const {
#pragma unroll 1
        for (uint32 others = gridDim.y - 1;; others = 0) {
            (combine(folds), ...);
            if (others == 0) return true;
            int slot = 0;
            if (leads()) ((parts<Folds>(partials, slot++)[blockIdx.y] = folds), ...);
            __threadfence();
            __syncthreads();
            // The count wraps to zero, ready for the next launch.
            const bool last = thread == 0 && atomicInc(&tickets[blockIdx.x], others) == others;
            __threadfence();
            if (!__syncthreads_or(last)) return false;
            slot = 0;
            ((folds = lane_total(parts<Folds>(partials, slot++), gridDim.y)), ...);
        }
    }

    // Each block scans one chunk of its rows. If there are several, a first launch with
    // `only_totals` adds up each chunk.
    template <class Fold, class Load, class Store>
    __device__ void scan(void* partials, bool only_totals, Load load, Store store) const {
        constexpr int RUN = 4;  // Neighbours that a lane scans alone.
        const Index chunk = (columns + gridDim.y - 1) / gridDim.y, begin = chunk * blockIdx.y;
        const Index end = exists ? min(begin + chunk, columns) : 0;
        Fold carry;
        if (only_totals)
            for (Index col = begin + lane; col < end; col += lanes) carry.add({load(col)});
        else
            carry = lane_total(parts<Fold>(partials, 0), blockIdx.y);
        if (gridDim.y > 1) combine(carry);
        if (only_totals) {
            if (leads()) parts<Fold>(partials, 0)[blockIdx.y] = carry;
            return;
        }
        for (Index tile = begin; tile < begin + chunk; tile += lanes * RUN) {
            const Index first = tile + lane * RUN;
            Fold total, before = carry, run[RUN];
#pragma unroll
            for (int k = 0; k < RUN; ++k) {
                if (first + k < end) total.add({load(first + k)});
                run[k] = total;
            }
            combine(total, before);
            carry.add(total);
#pragma unroll
            for (int k = 0; k < RUN; ++k) {
                run[k].add(before);
                if (first + k < end) store(first + k, run[k].value);
            }
        }
    }

  private:
    // This row's totals, one for each block. Every accumulator of a kernel has a slot of its own.
    template <class Fold> __device__ Fold* parts(void* partials, int slot) const {
        uint64* words = static_cast<uint64*>(partials) + 2 * slot * rows * gridDim.y;
        return reinterpret_cast<Fold*>(words) + index * gridDim.y;
    }

    template <class Fold> __device__ Fold lane_total(const Fold* parts, int count) const {
        Fold total;
#pragma unroll 1
        for (int part = lane; exists && part < count; part += lanes) total.add(parts[part]);
        return total;
    }
};
