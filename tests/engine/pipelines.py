"""Pipelines that the engine's tests and benchmarks share."""

WILD, ASSERT, ENDLESS = 1, 2, 3

# Its second step does what `sin` says. With 0 it is harmless, and y is x + 3.
SINNER = {
    "source": [
        "__global__ void add(const int* x, int* y, int k) { y[0] = x[0] + k; }",
        "__global__ void misbehave(int sin, const int* x, volatile int* y) {",
        "    if (sin == 1) y[1ll << 34] = 1;",
        "    assert(sin != 2);",
        "    while (sin == 3 && y[0] == 0) {}",
        "    y[0] = x[0] + 1;",
        "}",
    ],
    "inputs": {"x": "int32[1]", "sin": {"type": "int32", "default": 0}},
    "buffers": {"a": "int32[1]", "b": "int32[1]"},
    "outputs": {"y": "int32[1]"},
    "steps": [
        {"name": "before", "kernel": "add", "grid": 1, "block": 1, "args": ["x", "a", 1]},
        {"name": "guilty", "kernel": "misbehave", "grid": 1, "block": 1, "args": ["sin", "a", "b"]},
        {"name": "after", "kernel": "add", "grid": 1, "block": 1, "args": ["b", "y", 1]},
    ],
}

# It steps the count before it sins, so a failed replay has really changed the device's copy.
COUNTER = {
    "source": """
        __global__ void step(long long* count, long long* seen, int sin) {
            *seen = ++*count;
            __threadfence();
            if (sin) seen[1ll << 34] = 1;
        }""",
    "inputs": {"sin": {"type": "int32", "default": 0}},
    "state": {"count": "int64[1]"},
    "outputs": {"seen": "int64[1]"},
    "steps": [{"kernel": "step", "grid": 1, "block": 1, "args": ["count", "seen", "sin"]}],
}

# It takes `rounds` turns of a loop that no compiler can shorten, then gives x + 1.
SLOW = {
    "source": """
        __global__ void dawdle(const int* x, int* y, volatile int* scratch, long long rounds) {
            for (long long i = 0; i < rounds; i++) scratch[0] = scratch[0] * 3 + 1;
            y[0] = x[0] + 1;
        }""",
    "inputs": {"x": "int32[1]", "rounds": "int64"},
    "buffers": {"scratch": "int32[1]"},
    "outputs": {"y": "int32[1]"},
    "steps": [{"kernel": "dawdle", "grid": 1, "block": 1, "args": ["x", "y", "scratch", "rounds"]}],
}

# A scratch buffer of `size` bytes; y is its last one.
HOG = {
    "inputs": {"size": "int64"},
    "buffers": {"grid": "uint8[size]"},
    "outputs": {"y": "uint8[1]"},
    "steps": [{"fill": "grid", "value": 7}, {"copy": "grid[size - 1:size]", "to": "y"}],
}


def named(document, name, **changes):
    return {**document, "name": name, **changes}
