// Decisions inside one block. One thread reads the flag, and the barrier that hands out its answer
// also keeps the steps that follow from changing the flag too soon.

template <class Flag> __device__ bool is_set(const Flag* flag) {
    return __syncthreads_or(threadIdx.x == 0 && *flag != 0);
}

// Any alarm ends every loop. If the body cannot raise one, a look before the first round is enough.
template <bool RAISES, class Flag>
__device__ bool goes_on(const Flag* flag, uint64 rounds, uint64 limit, Alarm alarm) {
    bool again = threadIdx.x == 0 && *flag != 0;
    if (again && (RAISES || rounds == 0)) again = *static_cast<volatile uint32*>(alarm.status) == 0;
    if (again && rounds >= limit) again = alarm.raise();
    return __syncthreads_or(again);
}

template <class T> __device__ void copy(T* to, const T* from, int size) {
    for (int i = threadIdx.x; i < size; i += blockDim.x) to[i] = from[i];
}

// The operations of a size expression that the host would otherwise work out.
__device__ inline int64 ceiling_quotient(int64 a, int64 b) { return -quotient(-a, b); }
__device__ inline int64 clog2(int64 a) { return a <= 1 ? 0 : 64 - __clzll(a - 1); }
