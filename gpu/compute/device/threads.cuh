// How threads move memory, and how they wait for each other.

constexpr int WARP = 32, BLOCK = 256;
extern __shared__ __align__(16) uint8 dynamic_shared[];

// Behind a programmatic edge a kernel starts while the one before it still runs, and up to here
// may only read constants. That is also why no pointer is __restrict__: the compiler would be
// free to move its loads above the wait.
__device__ __forceinline__ void await_inputs(bool start_next) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (start_next) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch(const void* constant) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(constant)));
}

// Whether this is the last block of those along y to get here. It then sees what the others wrote.
__device__ inline bool finishes_last(uint32* tickets) {
    __threadfence();
    __syncthreads();
    const uint32 others = gridDim.y - 1;  // The count wraps to zero, ready for the next launch.
    const bool last = threadIdx.x == 0 && atomicInc(&tickets[blockIdx.x], others) == others;
    __threadfence();
    return __syncthreads_or(last);
}

template <class T> __device__ T shuffle_xor(T value, int distance) {
    uint32 words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof(T));
    for (uint32& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&value, words, sizeof(T));
    return value;
}

// The N elements that a thread works on at once. Where fewer are left, the other slots repeat the
// last one: work on them needs no branch, and raises no alarm of its own.
template <class T, int N> struct Run {
    T items[N];
    __device__ T& operator[](int slot) { return items[slot]; }
    __device__ T operator[](int slot) const { return items[slot]; }
};

template <int N, class Index> __device__ int run_length(Index start, Index size) {
    return size % N == 0 || size - start >= N ? N : size - start;  // A declared size settles it.
}

// The widest access that moves a run of so many bytes. The compiler may take a vector type apart.
template <int BYTES> struct Access { using Word = __int128; };
template <> struct Access<8> { using Word = uint64; };
template <> struct Access<4> { using Word = uint32; };
template <> struct Access<2> { using Word = uint16; };

// ALIGNED says that the sizes already prove it.
template <class Word, bool ALIGNED> __device__ bool is_aligned(const void* address) {
    return ALIGNED || uint64(address) % sizeof(Word) == 0;
}

template <int N, bool ALIGNED, class T> __device__ Run<T, N> load(const T* from, int count) {
    using Word = typename Access<N * sizeof(T)>::Word;
    Run<T, N> run;
    if (count == N && is_aligned<Word, ALIGNED>(from)) {
        Word words[sizeof run / sizeof(Word)];
#pragma unroll
        for (int n = 0; n < sizeof run / sizeof(Word); ++n)
            words[n] = reinterpret_cast<const Word*>(from)[n];
        memcpy(&run, words, sizeof run);
    } else {
#pragma unroll
        for (int slot = 0; slot < N; ++slot) run[slot] = from[min(slot, count - 1)];
    }
    return run;
}

template <bool ALIGNED, class T, int N> __device__ void store(T* to, Run<T, N> run, int count) {
    using Word = typename Access<N * sizeof(T)>::Word;
    if (count == N && is_aligned<Word, ALIGNED>(to)) {
        Word words[sizeof run / sizeof(Word)];
        memcpy(words, &run, sizeof run);
#pragma unroll
        for (int n = 0; n < sizeof run / sizeof(Word); ++n)
            reinterpret_cast<Word*>(to)[n] = words[n];
    } else {
#pragma unroll
        for (int slot = 0; slot < N; ++slot)
            if (slot < count) to[slot] = run[slot];
    }
}

template <class T, class Index, int N>
__device__ void scatter(T* to, Run<Index, N> places, Run<T, N> run, int count) {
#pragma unroll
    for (int slot = 0; slot < N; ++slot)
        if (slot < count) to[places[slot]] = run[slot];
}

// How many of N elements, `spacing` apart from `start` on, lie before `size`.
template <int N, class Index> __device__ int spaced_length(Index start, Index spacing, Index size) {
    int count = 1;
#pragma unroll
    for (int slot = 1; slot < N; ++slot) count += start + slot * spacing < size;
    return count;
}
