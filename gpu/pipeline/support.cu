// The kernels that plans add by themselves.

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

namespace graphreel {

// All zeros outside a graph, where the host reads Progress::decision instead.
struct Condition {
    unsigned long long handle;
    unsigned long long in_graph;
};

struct Progress {
    unsigned decision;
    unsigned long long rounds;
};

__device__ bool is_set(const void* flag, unsigned width) {
    switch (width) {
        case 1: return *static_cast<const unsigned char*>(flag);
        case 2: return *static_cast<const unsigned short*>(flag);
        case 4: return *static_cast<const unsigned*>(flag);
        default: return *static_cast<const unsigned long long*>(flag);
    }
}

__device__ void decide(Condition condition, Progress* progress, bool decision) {
    progress->decision = decision;
    if (condition.in_graph) cudaGraphSetConditional(condition.handle, decision);
}

__global__ void test_if(Condition condition, Progress* progress, const void* flag, unsigned width) {
    decide(condition, progress, is_set(flag, width));
}

// Runs before the loop, with `first` set, and again after each round.
__global__ void test_while(Condition condition, Progress* progress, const void* flag,
                           unsigned width, unsigned long long limit, unsigned* status,
                           unsigned alarm, bool first) {
    unsigned long long rounds = progress->rounds = first ? 0 : progress->rounds + 1;
    // Any alarm ends every loop, or an outer one would run a failing inner one over and over.
    bool again = is_set(flag, width) && *static_cast<volatile unsigned*>(status) == 0;
    if (again && rounds >= limit) {
        atomicCAS(status, 0, alarm);
        again = false;
    }
    decide(condition, progress, again);
}

// A memset's element has at most four bytes.
__global__ void fill64(unsigned long long* target, unsigned long long value,
                       unsigned long long count) {
    unsigned long long i = blockIdx.x * static_cast<unsigned long long>(blockDim.x) + threadIdx.x;
    if (i < count) target[i] = value;
}

}  // namespace graphreel
