"""State buffers, commits and profiles, through a worker's commands, on any device."""

import itertools
import os
import pickle
import struct

import numpy as np
import pytest

from gpu.build import build
from gpu.driver.interface import Memset
from gpu.errors import Code, Failure
from gpu.pipeline.plan import PIECE, Home
from gpu.runtime import messages
from gpu.runtime.arena import Arena, whole_pages
from gpu.runtime.commands import CommandHandler
from gpu.runtime.context import Context
from gpu.runtime.copy_kernels import CopyKernels
from gpu.runtime.messages import StateMove
from gpu.runtime.state_slot import StateLayout, StateSlot

SIZE = 300_001
SCATTER = {
    "source": """
        __global__ void scatter(int at, int count, int stride, int* cache, int* steps) {
            for (int i = threadIdx.x; i < count; i += blockDim.x) cache[at + i * stride] += 1 + i;
            if (!threadIdx.x) ++*steps;
        }""",
    "inputs": dict.fromkeys(("at", "count", "stride"), "int32"),
    "state": {"table": "int32[50000]", "steps": "int32[1]", "cache": f"int32[{SIZE}]"},
    "steps": [
        {
            "kernel": "scatter",
            "grid": 1,
            "block": 64,
            "args": ["at", "count", "stride", "cache", "steps"],
        }
    ],
}
numbers = itertools.count(1)


class Worker:
    """One program, and the server's part of the protocol."""

    def __init__(self, context, program):
        self.context, self.program, self.layout = context, program, StateLayout(program)
        self.handler, self.end = CommandHandler(context), Arena.RESERVED
        self.slots = {}
        self.handler.execute(messages.LoadProgram(1, pickle.dumps(program)))

    def take(self, size):
        self.end += whole_pages(size)
        return self.end - whole_pages(size)

    def session(self):
        offset = self.take(self.layout.slot_size)
        slot = self.slots[offset] = StateSlot(self.layout, self.context.arena.memory, offset)
        slot.data[:], slot.stamp = 0, next(numbers)
        return offset

    def tensor(self, session, name):
        return self.layout.regions[name].view(self.slots[session].data)

    def open(self, state=0, eager=False, replaces=None, profile=False):
        values, number = dict.fromkeys(self.program.scalars, 0), next(numbers)
        layout = self.program.layout(values)
        staging = self.take(layout.size)
        self.handler.execute(
            messages.OpenLane(number, 1, values, layout, staging, eager, replaces, state, profile)
        )
        return number, staging

    def replay(self, lane, move, *scalars, launches=1):
        number, staging = lane
        struct.pack_into(self.program.scalar_format, self.context.arena.memory, staging, *scalars)
        lane = self.handler.lanes[number]
        if hasattr(lane, "run"):
            return lane.run(number, launches, move)
        lane.start(launches, move)
        while not lane.poll():
            pass
        return None

    def commit(self, lane, session, *scalars, **options):
        """The pieces that were sent."""
        slot, stamp = self.slots[session], next(numbers)
        self.replay(lane, StateMove(session, True, slot.stamp, stamp), *scalars, **options)
        slot.apply(stamp)
        return sorted(slot.changes()[0].tolist())

    def close(self):
        self.handler.execute(messages.UnpinSlots(tuple(self.slots)))
        for number in list(self.handler.lanes):
            self.handler.execute(messages.CloseLane(number))
        self.handler.execute(messages.UnloadProgram(1))
        self.context.backlog.clear()
        assert self.context.memory.used == 0


@pytest.fixture(scope="module")
def context(driver):
    descriptor = os.memfd_create("arena")
    os.ftruncate(descriptor, 64 << 20)
    copy_kernels = CopyKernels(driver, driver.info.small_copy)
    yield Context(driver, Arena(descriptor), copy_kernels, None, lambda: None)
    os.close(descriptor)


@pytest.fixture
def start(request, context, compiler):
    def start(marked=(), **changes):
        limits = {"blob_path": None, "max_nodes": 100, "max_depth": 4}
        program = build(
            SCATTER | changes, compile=compiler.compile, device=context.driver.info, **limits
        )
        program.state_marked = frozenset(marked)
        request.addfinalizer((worker := Worker(context, program)).close)
        return worker

    return start


def piece_of(worker, name, index=0):
    return (worker.layout.regions[name].offset + 4 * index) // PIECE


def test_a_commit_sends_what_changed_and_no_more(start):
    worker, rng = start(), np.random.default_rng(0)
    lanes = [worker.open(0), worker.open(0, eager=True), worker.open(1)]
    models = {worker.session(): np.zeros(SIZE, np.int32) for _ in range(3)}
    assert worker.layout.slot_size < worker.layout.size + 4.1 * SIZE
    shapes = [(SIZE - 1, 1, 1), (0, SIZE, 1), (0, 0, 1)]
    shapes += [(rng.integers(1000), rng.integers(300), rng.integers(1, 900)) for _ in range(30)]
    for at, count, stride in shapes:
        session, launches = rng.choice(list(models)).item(), rng.integers(1, 3)
        places = at + stride * np.arange(count)
        models[session][places] += launches * (1 + np.arange(count))
        sent = worker.commit(lanes[rng.integers(3)], session, at, count, stride, launches=launches)
        assert sent == sorted({piece_of(worker, "steps"), *piece_of(worker, "cache", places)})
        np.testing.assert_array_equal(worker.tensor(session, "cache"), models[session])


def test_a_marked_tensor_is_not_compared_or_doubled(start):
    worker = start(marked=["cache"])
    lane, session = worker.open(), worker.session()
    assert worker.context.memory.used < 1.05 * worker.layout.size
    always = [piece_of(worker, "steps")]
    assert worker.commit(lane, session, 0, 0, 1) == always
    marks = worker.handler.lanes[lane[0]].state.addresses[Home.MARKS, "cache"]
    worker.context.copy(Memset(marks + (SIZE - 1) * 4 // PIECE, 1, 1, 1))
    assert worker.commit(lane, session, SIZE - 1, 1, 1) == [
        *always,
        piece_of(worker, "cache", SIZE - 1),
    ]
    assert worker.tensor(session, "cache")[-1] == 1
    assert worker.commit(lane, session, 0, 0, 1) == always


def test_a_forgotten_replay_leaves_no_trace(start):
    worker = start()
    lane, session = worker.open(), worker.session()
    worker.replay(lane, StateMove(session, False, worker.slots[session].stamp, 0), 5, 1, 1)
    worker.commit(lane, session, 5, 1, 1)
    assert (worker.tensor(session, "cache").sum(), worker.tensor(session, "steps")[0]) == (1, 1)


def test_state_without_checkpoints_is_saved_when_asked_or_evicted(start):
    worker = start(checkpoint=False)
    lane, session, execute = worker.open(), worker.session(), worker.handler.execute
    slot, (first, second, third) = worker.slots[session], itertools.islice(numbers, 3)
    worker.replay(lane, StateMove(session, False, slot.stamp, first), 0, 1, 1)
    lane = worker.open(replaces=lane[0])
    assert worker.tensor(session, "steps")[0] == 0
    execute(messages.SaveState(1, 0, session, first))
    assert (slot.stamp, worker.tensor(session, "steps")[0]) == (first, 1)

    worker.replay(lane, StateMove(session, False, first, second), 0, 1, 1)
    with pytest.raises(Failure) as caught:
        worker.replay(worker.open(1), StateMove(session, False, second, third), 0, 1, 1)
    assert caught.value.code is Code.StateLost
    execute(messages.CloseLane(lane[0]))
    execute(messages.SaveState(1, 0, session, second))
    assert (slot.stamp, worker.tensor(session, "cache")[0]) == (second, 2)
    with pytest.raises(Failure):
        execute(messages.SaveState(1, 0, session, third))


def test_a_slot_that_was_given_back_is_never_written(start):
    worker = start(checkpoint=False)
    lane, session = worker.open(), worker.session()
    worker.replay(
        lane, StateMove(session, False, worker.slots[session].stamp, next(numbers)), 0, 1, 1
    )
    worker.handler.execute(messages.UnpinSlots((session,)))
    worker.handler.execute(messages.CloseLane(lane[0]))
    assert not worker.slots[session].data.any()


NAP = """
    __global__ void nap(long long ns, int* left) {
        long long began, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - began < ns);
        --*left;
    }"""


def test_a_profile_charges_each_node_and_commits_nothing(start):
    """A nap lasts at least as long as it is told to, whatever else the machine does."""

    def nap(name, ns):
        return {"kernel": "nap", "name": name, "grid": 1, "block": 1, "args": [ns, "left"]}

    steps = [
        {"repeat": 2, "as": "i", "name": "twice", "steps": [nap("short", "(1 + i) * ns")]},
        {"while": "left", "max": 9, "steps": [nap("looped", "3 * ns")]},
        {"if": "left", "steps": [nap("never", "ns")]},
    ]
    worker = start(source=NAP, inputs={"ns": "int64"}, state={"left": "int32[1]"}, steps=steps)
    lane, session = worker.open(eager=True, profile=True), worker.session()
    worker.tensor(session, "left")[0] = 5
    move = StateMove(session, False, worker.slots[session].stamp, 0)
    naps = [
        each for each in worker.replay(lane, move, 2_000_000).profile if each["kernel"] == "nap"
    ]
    assert [(each["step"], each.get("round"), each["calls"]) for each in naps] == [
        ("short", [0], 1),
        ("short", [1], 1),
        ("looped", None, 3),
    ]
    assert all(each["us"] > least for each, least in zip(naps, (1500, 3500, 17_000), strict=True))
    assert worker.tensor(session, "left")[0] == 5
