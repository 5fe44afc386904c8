// What searching, pooling, padding, interpolation and random numbers need for one element.

// How many of `count` sorted elements come before `wanted`; with RIGHT, those equal to it too.
template <bool RIGHT, class Stored, class T>
__device__ int64 search(const Stored* sorted, int64 count, T wanted) {
    auto before = [](T a, T b) { return a < b || (b != b && a == a); };  // NaN is last.
    int64 low = 0;
    for (int64 high = count; low < high;) {
        const int64 middle = (low + high) / 2;
        const T found = T(sorted[middle]);
        if (RIGHT ? !before(wanted, found) : before(found, wanted)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// How many of `count` positions, `step` apart from `start` on, are from 0 to before `size`.
__device__ inline int64 count_inside(int64 start, int64 count, int64 step, int64 size) {
    auto before = [&](int64 end) { return min(max(-quotient(start - end, step), 0LL), count); };
    return before(size) - before(0);
}

// Folds a position back and forth. `repeats` is 1 where the element at a fold comes twice.
__device__ inline int64 reflected(int64 position, int64 period, int repeats) {
    const int64 rest = modulo(position, period);
    return period ? min(rest, period - repeats - rest) : 0;
}

// Keys' kernel, for a distance of at most 2.
template <class T> __device__ T cubic_weight(T distance, double coefficient) {
    const T x = fabs(distance), a = coefficient;
    return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : ((x - 5) * x + 8) * x * a - 4 * a;
}

// SplitMix64, whose nth number can be had directly. It also turns the seed into its first state.
__device__ inline uint64 split_mix(uint64 state, uint64 nth) {
    uint64 word = state + (nth + 1) * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
}

// From 0 to before 1.
template <class T> __device__ T random_uniform(uint64 seed, uint64 nth, int stream = 0) {
    constexpr int DIGITS = sizeof(T) == 4 ? 24 : 53;
    return T(split_mix(split_mix(seed, stream), nth) >> (64 - DIGITS)) / T(1ULL << DIGITS);
}

// By Box and Muller's method.
template <class T> __device__ T random_normal(uint64 seed, uint64 nth) {
    const T radius = sqrt(-2 * log(1 - random_uniform<T>(seed, nth, 1)));
    if constexpr (sizeof(T) == 4) return radius * cospif(2 * random_uniform<T>(seed, nth, 2));
    else return radius * cospi(2 * random_uniform<T>(seed, nth, 2));
}
