"""One small library of kernels, so that many test pipelines share one compile."""

SOURCE = """
#define EACH(i, n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)

__global__ void affine(const int* x, int* y, int a, int b, int n) {
    EACH(i, n) y[i] = unsigned(a) * x[i] + b;
}
__global__ void add(const int* x, const int* y, int* z, int n) {
    EACH(i, n) z[i] = unsigned(x[i]) + y[i];
}
__global__ void accumulate(const int* x, int* total, int n) { EACH(i, n) atomicAdd(total, x[i]); }
__global__ void low_bits(const int* x, int* flag, int mask) { EACH(i, 1) *flag = *x & mask; }
"""

_ALL = [
    {"kernel": "affine", "threads": 1, "args": [None, None, 0, 0, 0]},
    {"kernel": "add", "threads": 1, "args": [None, None, None, 0]},
    {"kernel": "accumulate", "threads": 1, "args": [None, None, 0]},
    {"kernel": "low_bits", "threads": 1, "args": [None, None, 0]},
]


def pipeline(*steps, **sections):
    """Names every kernel in a last step that never runs, so that the module is always the same."""
    return {"source": SOURCE, **sections, "steps": [*steps, {"repeat": 0, "steps": _ALL}]}


def launch(kernel, *args, threads=None, **more):
    """By default its last argument is the number of threads."""
    threads = args[-1] if threads is None else threads
    return {"kernel": kernel, "threads": threads, "args": list(args), **more}


def increment(tensor, by=1):
    return launch("affine", tensor, tensor, 1, by, 1)


EVERYTHING = pipeline(
    {"copy": "x[1:n]", "to": "y[:-1]", "name": "shift"},
    {"fill": "wide[k:]", "value": "a"},
    {"fill": "flag", "value": 2},
    {
        "repeat": "min(n, 2)",
        "as": "i",
        "steps": [launch("affine", "table[i]", "y[i]", "k", "i * 2", 1, block=[32], shared=16)],
    },
    {
        "while": "flag",
        "max": 5,
        "steps": [
            increment("flag", -1),
            {"if": "flag", "steps": [increment("count")], "else": [{"copy": "y", "to": "x"}]},
        ],
    },
    name="everything",
    inputs={
        "x": {"type": "int32[n]", "default": [1, 2, 3]},
        "a": {"type": "float64", "default": 0.5},
        "k": {"type": "int32", "default": 1, "min": 0, "max": 4},
    },
    outputs={"y": "int32[n]", "wide": {"type": "float64[n + 1]"}},
    buffers={"flag": "int32"},
    constants={"table": {"type": "int32[2, 1]", "data": [[5], [6]]}},
    state={"count": {"type": "int32", "fill": 7, "checkpoint": True}},
    warm=[{"n": 3}],
)
"""Most of the language in one document."""
