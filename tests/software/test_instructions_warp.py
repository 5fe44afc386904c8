"""Warp operations under full, partial and divergent masks, and barriers."""

import functools
import operator

import numpy as np
import pytest

from tests.software.launching import module_of

FULL = 0xFFFFFFFF
MASKS = {
    "full": [FULL] * 64,
    "halves": [0xFFFF << (thread & 16) for thread in range(64)],
    "alternate": [0x55555555 << thread % 2 for thread in range(64)],
    "sparse": [0x8000_1F03 if 0x8000_1F03 >> thread % 32 & 1 else 0 for thread in range(64)],
    "short warp": [FULL] * 32 + [0xFF] * 8,
}
VALUES = {
    "mixed": np.random.default_rng(0).choice([0, 1, 7, -3, 2**31 - 1, -(2**31)], 64).tolist(),
    "equal": [5] * 64,
    "zeros": [0] * 64,
}


def bits(lanes):
    return sum(1 << lane for lane in lanes)


def from_lane(source):
    """Reading a lane outside the mask is undefined."""
    return lambda lane, group: group.get(source(lane))


def reduced(function, convert=int):
    return lambda _, group: functools.reduce(function, map(convert, group.values()))


def unsigned(value):
    return value % 2**32


# An expression of `mask`, `v` and `lane`, and its value for a lane given its group's values.
OPERATIONS = {
    "__shfl_sync(mask, v, 9)": from_lane(lambda lane: 9),
    "__shfl_sync(mask, v, lane + 34)": from_lane(lambda lane: (lane + 2) % 32),
    "__shfl_sync(mask, v, 9, 8)": from_lane(lambda lane: lane & 24 | 1),
    "__shfl_up_sync(mask, v, 2)": from_lane(lambda lane: lane - 2 * (lane >= 2)),
    "__shfl_up_sync(mask, v, 4, 8)": from_lane(lambda lane: lane - 4 * (lane % 8 >= 4)),
    "__shfl_down_sync(mask, v, 2)": from_lane(lambda lane: lane + 2 * (lane < 30)),
    "__shfl_down_sync(mask, v, 2, 4)": from_lane(lambda lane: lane + 2 * (lane % 4 < 2)),
    "__shfl_xor_sync(mask, v, 2)": from_lane(lambda lane: lane ^ 2),
    "__shfl_xor_sync(mask, v, 8, 8)": from_lane(lambda lane: lane & ~8),
    "(int)__shfl_xor_sync(mask, (double)v, 2)": from_lane(lambda lane: lane ^ 2),
    "in_range(mask, v)": lambda lane, group: lane < 30,
    "__ballot_sync(mask, v)": lambda _, group: bits(k for k in group if group[k]),
    "__all_sync(mask, v)": lambda _, group: all(group.values()),
    "__any_sync(mask, v)": lambda _, group: any(group.values()),
    "__uni_sync(mask, v)": lambda _, group: len(set(map(bool, group.values()))) == 1,
    "__match_any_sync(mask, v)": lambda lane, g: bits(k for k in g if g[k] == g[lane]),
    "__match_any_sync(mask, (long long)v << 32)": (
        lambda lane, g: bits(k for k in g if g[k] == g[lane])
    ),
    "__match_all_sync(mask, v, &same)": lambda _, g: bits(g) * (len(set(g.values())) == 1),
    "(__match_all_sync(mask, v, &same), same)": lambda _, g: len(set(g.values())) == 1,
    "__reduce_add_sync(mask, v)": reduced(operator.add),
    "__reduce_min_sync(mask, v)": reduced(min),
    "__reduce_max_sync(mask, v)": reduced(max),
    "__reduce_min_sync(mask, (unsigned)v)": reduced(min, unsigned),
    "__reduce_max_sync(mask, (unsigned)v)": reduced(max, unsigned),
    "__reduce_and_sync(mask, (unsigned)v)": reduced(operator.and_),
    "__reduce_or_sync(mask, (unsigned)v)": reduced(operator.or_),
    "__reduce_xor_sync(mask, (unsigned)v)": reduced(operator.xor),
}

SOURCE = r"""
__device__ int in_range(unsigned mask, int v) {
    int found;
    asm volatile("{ .reg .pred p; shfl.sync.down.b32 %0|p, %1, 2, 31, %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(found) : "r"(v), "r"(mask));
    return found;
}

__global__ void meet_from_two_branches(int* out) {
    int lane = threadIdx.x;
    if (lane % 3) {
        out[32 + lane] = 1;
        out[lane] = __shfl_xor_sync(~0u, lane * 10, 1);
    } else {
        out[lane] = -__shfl_xor_sync(~0u, lane * 100, 1);
    }
}

__global__ void leave_one_by_one(unsigned* out) {
    int lane = threadIdx.x;
    unsigned mask = ~0u, sum = 0;
    for (int round = 0; mask = __ballot_sync(mask, round < lane), round < lane; round++)
        sum += __popc(mask);
    out[lane] = sum;
}

__global__ void after_exits(unsigned* out) {
    if (threadIdx.x % 4 == 1) return;
    out[threadIdx.x] = __ballot_sync(~0u, 1);
}

__global__ void active_lanes(unsigned* out) {
    if (threadIdx.x % 4 == 0) out[threadIdx.x] = __activemask();
}

__global__ void pass_through_shared(int* out) {
    __shared__ int tile[32];
    int lane = threadIdx.x, value = lane;
    for (int round = 0; round < 3; round++) {
        tile[lane] = value;
        __syncwarp();
        value = tile[(lane + 1) % 32];
        __syncwarp();
    }
    out[lane] = value;
}

__global__ void counting_barriers(int* out) {
    int t = threadIdx.x;
    int* mine = out + 5 * t;
    mine[0] = __syncthreads_count(t % 3 == 0);
    mine[1] = __syncthreads_and(t < 70);
    mine[2] = __syncthreads_and(t != 69);
    mine[3] = __syncthreads_or(t == 69);
    mine[4] = __syncthreads_or(t == 70);
}

__global__ void barrier_after_exits(int* out) {
    __shared__ int tile[40];
    int t = threadIdx.x;
    if (t >= 40) return;
    tile[t] = t;
    __syncthreads();
    out[t] = tile[39 - t];
}

// Warp 0 produces and warp 1 consumes, over two named barriers. Warp 2 takes no part.
__global__ void named_barriers(int* out) {
    __shared__ int slot[32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    for (int round = 0; round < 4; round++) {
        if (warp == 0) {
            slot[lane] = 32 * round + lane;
            asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else if (warp == 1) {
            asm volatile("bar.sync 1, 64;" ::: "memory");
            out[32 * round + lane] = slot[31 - lane];
            asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
    }
}

__global__ void take_a_lock(int* lock, volatile int* total) {
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    *total += 1;
    __threadfence();
    atomicExch(lock, 0);
}

__global__ void wait_for_the_next_thread(int* out) {
    __shared__ volatile int turn;
    if (threadIdx.x == 0) turn = blockDim.x - 1;
    __syncthreads();
    while (turn != threadIdx.x) {}
    out[threadIdx.x] = atomicAdd(out + blockDim.x, 1);
    __threadfence_block();
    turn = threadIdx.x - 1;
}

#define READ(name) [] { unsigned r; asm("mov.u32 %0, %%" name ";" : "=r"(r)); return r; }()
__global__ void special_registers(unsigned* out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    unsigned values[] = {
        READ("laneid"), READ("lanemask_eq"), READ("lanemask_lt"), READ("lanemask_le"),
        READ("lanemask_gt"), READ("lanemask_ge"), READ("dynamic_smem_size"),
        gridDim.z * blockDim.z * warpSize, __shfl_sync(~0u, thread, 0)};
    memcpy(out + (block * 96 + thread) * 9, values, sizeof values);
}
""" + "".join(
    f"""
    __global__ void operation{number}(const unsigned* masks, const int* values, unsigned* out) {{
        int lane = threadIdx.x % 32, v = values[threadIdx.x], same;
        if (unsigned mask = masks[threadIdx.x]) out[threadIdx.x] = {expression};
    }}"""
    for number, expression in enumerate(OPERATIONS)
)

module = module_of(SOURCE, arch=80)


def output(module, kernel, size, dtype=np.int32, **launch):
    out = np.zeros(size, dtype)
    module.run(kernel, out, **launch)
    return out.tolist()


@pytest.mark.parametrize(("number", "expression"), list(enumerate(OPERATIONS)))
def test_operation(module, number, expression):
    for mask_name, masks in MASKS.items():
        for values in VALUES.values():
            out = np.zeros(64, np.uint32)
            arrays = np.array(masks, np.uint32), np.array(values, np.int32), out
            module.run(f"operation{number}", *arrays, block=len(masks))
            for thread, mask in enumerate(masks):
                group = {k: values[thread & 32 | k] for k in range(32) if mask >> k & 1}
                expected = OPERATIONS[expression](thread % 32, group) if mask else 0
                assert expected is None or out[thread] == unsigned(expected), (mask_name, thread)


def test_lanes_meet_from_two_branches(module):
    offered = [lane * (10 if lane % 3 else 100) for lane in range(32)]
    expected = [offered[lane ^ 1] * (1 if lane % 3 else -1) for lane in range(32)]
    assert output(module, "meet_from_two_branches", 64)[:32] == expected


def test_lanes_leave_a_loop_one_by_one(module):
    expected = [sum(31 - step for step in range(lane)) for lane in range(32)]
    assert output(module, "leave_one_by_one", 32) == expected


def test_a_vote_does_not_wait_for_lanes_that_exited(module):
    assert output(module, "after_exits", 32, np.uint32) == [0xDDDDDDDD, 0, *[0xDDDDDDDD] * 2] * 8


def test_the_active_mask_has_this_lane_and_none_from_the_other_branch(module):
    masks = output(module, "active_lanes", 32, np.uint32)
    assert all(masks[lane] >> lane & 1 and not masks[lane] & 0xEEEEEEEE for lane in range(0, 32, 4))


def test_a_warp_barrier_orders_shared_memory(module):
    assert output(module, "pass_through_shared", 32) == [(lane + 3) % 32 for lane in range(32)]


def test_barriers_reduce(module):
    assert output(module, "counting_barriers", 350, block=70) == [24, 1, 0, 1, 0] * 70


def test_a_barrier_does_not_wait_for_threads_that_exited(module):
    assert output(module, "barrier_after_exits", 40, block=128) == list(range(39, -1, -1))


def test_named_barriers(module):
    assert output(module, "named_barriers", 128, block=96) == [i ^ 31 for i in range(128)]


def test_a_spin_lock_makes_progress(module):
    total = np.zeros(1, np.int32)
    module.run("take_a_lock", np.zeros(1, np.int32), total, grid=4, block=64)
    assert total == 256


def test_threads_may_spin_on_later_ones(module):
    assert output(module, "wait_for_the_next_thread", 65, block=64) == [*range(63, -1, -1), 64]


def test_special_registers(module):
    launch = {"grid": (2, 3, 2), "block": (8, 3, 4), "shared": 48}
    expected = []
    for thread in range(96):
        bit = 1 << thread % 32
        masks = [bit, bit - 1, 2 * bit - 1, FULL ^ 2 * bit - 1, FULL ^ bit - 1]
        expected += [thread % 32, *masks, 48, 2 * 4 * 32, thread & ~31]
    assert output(module, "special_registers", 12 * 96 * 9, np.uint32, **launch) == expected * 12
