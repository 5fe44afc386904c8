"""The scheduler's small parts, against their definitions."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.scheduler import busy_poll
from app.scheduler.host_memory import HostMemory
from gpu.errors import Code, Failure
from gpu.pipeline.plan import Node
from gpu.runtime.streams import place

pytestmark = pytest.mark.host


@st.composite
def blocks(draw):
    def after(index):
        return draw(st.sets(st.integers(0, index - 1), max_size=3)) if index else ()

    return tuple(Node(None, (*after(index),), None) for index in range(draw(st.integers(0, 30))))


@given(blocks(), st.sampled_from([1, 2, 4, 32]))
def test_streams_keep_every_order_and_add_none_while_there_are_enough(block, streams):
    tails = {}
    for index, (node, (stream, waits)) in enumerate(zip(block, place(block, streams), strict=True)):
        assert stream < streams
        direct = {*waits, tails.get(stream)} - {None}
        if streams >= len(block):
            assert direct <= set(node.after)
        for earlier in set(node.after) - direct:
            assert place(block, streams)[earlier].stream == stream
        tails[stream] = index


@given(st.lists(st.integers(-5, 40_000), max_size=60))
def test_host_memory_hands_out_zeroed_regions_that_never_overlap(requests):
    host, held = HostMemory(256 << 10, patience=0), {}
    for turn, size in enumerate(requests, 1):
        if size < 0 and held:
            start = list(held)[size % len(held)]
            length, mark = held.pop(start)
            assert host.bytes_at(start, length) == bytes([mark]) * length
            host.free(start)
        elif size >= 0:
            try:
                start = host.allocate("staging", size)
            except Failure as failure:
                assert failure.code is Code.OutOfMemory
                assert failure.members["requested"] > failure.members["available"]
                continue
            assert host.bytes_at(start, size) == bytes(size)
            host.bytes_at(start, size)[:] = bytes([turn]) * size
            held[start] = size, turn
    for start in held:
        host.free(start)
    host.allocate("staging", 256 << 10)
    host.close()


@pytest.mark.parametrize(("cores", "awake"), [(2, False), (4, True)])
def test_a_busy_poll_needs_spare_cores_and_ends_by_itself(monkeypatch, cores, awake):
    now, ready = [1], []
    monkeypatch.setattr(busy_poll, "perf_counter_ns", lambda: now[0])
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr("asyncio.get_running_loop", lambda: SimpleNamespace(call_soon=ready.append))
    poll = busy_poll.BusyPoll.if_affordable()
    for _ in range(2):
        if poll:
            poll.keep()
            poll.keep()
        assert len(ready) == awake
        turns = 0
        while ready and turns < 100:
            now[0] += 100_000
            ready.pop()()
            turns += 1
        assert (turns, ready) == (3 if awake else 0, [])
