"""The rules of stream capture, on any device."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

from gpu.driver.interface import DriverError, Memcpy, Memset
from gpu.driver.status import Status
from tests.driver.rig import refused


@contextmanager
def doomed_capture(rig, stream=None, ends_with=Status.STREAM_CAPTURE_INVALIDATED):
    """A capture that the block must spoil. Its stream works again afterwards."""
    driver, stream, x = rig.driver, stream or rig.stream, rig.ints(1)
    driver.begin_capture(stream, driver.create_graph())
    driver.enqueue(stream, rig.affine(x, 0, 0))
    try:
        yield x
    finally:
        with refused(ends_with):
            driver.end_capture(stream)
    rig.run(rig.affine(x, 2, 0))
    assert rig.read(x) == [2]


def fork(rig, source):
    branch, event = rig.new_stream(), rig.new_event()
    rig.driver.record_event(event, source)
    rig.driver.wait_event(branch, event)
    return branch


def test_captured_work_runs_only_at_replay_and_rereads_host_memory(rig, driver):
    (host, _), x, graph = rig.pinned(), rig.ints(0), rig.new_graph()
    driver.begin_capture(rig.stream, graph)
    driver.enqueue(rig.stream, Memcpy(x, host.ctypes.data, 4))
    driver.enqueue(rig.stream, rig.affine(x, 2, 1))
    driver.enqueue(rig.stream, Memcpy(host.ctypes.data + 4, x, 4))
    driver.end_capture(rig.stream)
    assert rig.read(x) == [0]
    executable = rig.instantiate(graph)
    driver.upload(executable, rig.stream)
    for value in (3, 10):
        host[0] = value
        rig.replay(executable)
        assert host[1] == 2 * value + 1


def test_a_fork_and_a_join_make_a_diamond(rig, driver):
    x, y, graph, event = rig.ints(0), rig.ints(1), rig.new_graph(), rig.new_event()

    def capture(stream, work):
        driver.enqueue(stream, work)
        (node,) = driver.capture_tail(stream)
        return node

    driver.begin_capture(rig.stream, graph)
    assert driver.capture_tail(rig.stream) == []
    top = capture(rig.stream, Memset(x, 5, 4, 1))
    branch = fork(rig, rig.stream)
    left, right = capture(rig.stream, rig.affine(x, 2, 0)), capture(branch, rig.affine(y, 3, 0))
    driver.record_event(event, branch)
    driver.wait_event(rig.stream, event)
    assert sorted(driver.capture_tail(rig.stream)) == sorted([left, right])
    bottom = capture(rig.stream, Memcpy(y, x, 4))
    driver.end_capture(rig.stream)

    assert driver.nodes(graph) == {top: "memset", left: "kernel", right: "kernel", bottom: "memcpy"}
    assert set(driver.edges(graph)) == {(top, left), (top, right), (left, bottom), (right, bottom)}
    assert driver.is_idle(branch)
    rig.replay(rig.instantiate(graph))
    assert rig.read(y) == [10]


def test_the_tail_can_be_set_to_a_node_that_was_added_directly(rig, driver):
    x, graph = rig.ints(1), rig.new_graph()
    driver.begin_capture(rig.stream, graph)
    driver.enqueue(rig.stream, rig.affine(x, 1, 1))
    added = driver.add_node(graph, driver.capture_tail(rig.stream), rig.affine(x, 5, 0))
    driver.set_capture_tail(rig.stream, [added])
    driver.enqueue(rig.stream, rig.affine(x, 1, 3))
    driver.end_capture(rig.stream)
    assert len(driver.edges(graph)) == 2
    rig.replay(rig.instantiate(graph))
    assert rig.read(x) == [13]


def test_an_empty_capture_gives_a_graph_that_runs(rig, driver):
    graph = rig.new_graph()
    driver.begin_capture(rig.stream, graph)
    driver.end_capture(rig.stream)
    assert (driver.nodes(graph), driver.edges(graph)) == ({}, {})
    rig.replay(rig.instantiate(graph))


@pytest.mark.parametrize("call", ["is_idle", "synchronize"])
def test_asking_after_a_capturing_stream_spoils_the_capture(rig, driver, call):
    with doomed_capture(rig) as x:
        with refused(Status.STREAM_CAPTURE_UNSUPPORTED):
            getattr(driver, call)(rig.stream)
        with refused(Status.STREAM_CAPTURE_INVALIDATED):
            driver.enqueue(rig.stream, rig.affine(x, 0, 0))
        with refused(Status.STREAM_CAPTURE_INVALIDATED):
            driver.capture_tail(rig.stream)


@pytest.mark.parametrize(
    "call", ["alloc", "free", "pin", "unpin", "unload", "sync another", "launch", "upload"]
)
def test_so_does_what_a_replay_would_not_repeat(rig, driver, module, call):
    (host, _), other = rig.pinned(), rig.new_stream()
    rig.empty(4, freeing := ExitStack())
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    executable = rig.instantiate(rig.new_graph())
    calls = {
        "alloc": lambda: rig.empty(4),
        "free": freeing.close,
        "pin": lambda: driver.pin(page.ctypes.data, page.size),
        "unpin": lambda: driver.unpin(host.ctypes.data),
        "unload": lambda: driver.unload_module(module),
        "sync another": lambda: driver.synchronize(other),
        "launch": lambda: driver.launch(executable, rig.stream),
        "upload": lambda: driver.upload(executable, rig.stream),
    }
    with doomed_capture(rig), refused(Status.STREAM_CAPTURE_UNSUPPORTED):
        calls[call]()


def test_so_does_a_launch_past_the_limits(rig, driver):
    with doomed_capture(rig) as x, refused(Status.INVALID_VALUE):
        driver.enqueue(rig.stream, rig.kernel("affine", x, 0, 0, 1, block=1025))


def test_a_module_may_load_during_a_capture(rig, driver, binary):
    x, graph = rig.ints(2), rig.new_graph()
    driver.begin_capture(rig.stream, graph)
    module = rig.own(driver.load_module(binary.cubin, binary.ptx), driver.unload_module)
    kernel = rig.affine(x, 3, 1)._replace(function=driver.function(module, "affine"))
    driver.enqueue(rig.stream, kernel)
    driver.end_capture(rig.stream)
    rig.replay(rig.instantiate(graph))
    assert rig.read(x) == [7]


def test_another_thread_may_replay_and_allocate_meanwhile(rig, driver):
    x, graph, other = rig.ints(1), rig.new_graph(), rig.new_stream()
    executable = rig.instantiate(rig.chain(rig.affine(x, 2, 0))[0])

    def meanwhile():
        driver.attach_thread()
        rig.empty(4)
        driver.launch(executable, other)
        driver.synchronize(other)
        return driver.is_idle(other)

    driver.begin_capture(rig.stream, graph)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(meanwhile).result()
    driver.end_capture(rig.stream)
    assert rig.read(x) == [2]


def test_two_captures_cannot_merge(rig, driver):
    other, event, graph = rig.new_stream(), rig.new_event(), driver.create_graph()
    with doomed_capture(rig) as x:
        driver.begin_capture(other, graph)
        driver.enqueue(other, rig.affine(x, 0, 0))
        driver.record_event(event, other)
        with refused(Status.STREAM_CAPTURE_MERGE):
            driver.wait_event(rig.stream, event)
        with suppress(DriverError):  # Whether the other one survives is not documented.
            driver.end_capture(other)


def test_a_capture_ends_only_on_its_origin(rig, driver):
    with doomed_capture(rig), refused(Status.STREAM_CAPTURE_UNMATCHED):
        driver.end_capture(fork(rig, rig.stream))


def test_a_branch_must_be_joined(rig, driver):
    with doomed_capture(rig, ends_with=Status.STREAM_CAPTURE_UNJOINED) as x:
        branch = fork(rig, rig.stream)
        driver.enqueue(branch, rig.affine(x, 0, 0))
    assert driver.is_idle(branch)


def test_a_capture_cannot_wait_for_work_outside_it(rig, driver):
    other, event = rig.new_stream(), rig.new_event()
    driver.enqueue(other, rig.affine(rig.ints(0), 1, 1))
    driver.record_event(event, other)
    with doomed_capture(rig), refused(Status.STREAM_CAPTURE_ISOLATION):
        driver.wait_event(rig.stream, event)


def test_a_capture_ends_only_on_its_thread(rig, driver):
    with ThreadPoolExecutor(1, initializer=driver.attach_thread) as thread:
        thread.submit(driver.begin_capture, rig.stream, driver.create_graph()).result()
        with refused(Status.STREAM_CAPTURE_WRONG_THREAD):
            driver.end_capture(rig.stream)


def test_a_stream_must_be_in_the_right_state(rig, driver):
    graph, second = rig.new_graph(), rig.new_graph()
    for call in (driver.end_capture, driver.capture_tail, lambda s: driver.set_capture_tail(s, [])):
        with refused(Status.ILLEGAL_STATE):
            call(rig.stream)
    driver.begin_capture(rig.stream, graph)
    with refused(Status.ILLEGAL_STATE):
        driver.begin_capture(rig.stream, second)
    driver.end_capture(rig.stream)


@pytest.mark.software
def test_a_failed_capture_frees_its_graph(rig, driver):
    x, graph = rig.ints(0), driver.create_graph()
    before = driver.free_memory()
    driver.create_condition(graph)
    driver.begin_capture(rig.stream, graph)
    driver.enqueue(fork(rig, rig.stream), rig.affine(x, 0, 0))
    for call in (driver.instantiate, driver.destroy_graph):
        with refused(Status.INVALID_VALUE):
            call(graph)
    with refused(Status.STREAM_CAPTURE_UNJOINED):
        driver.end_capture(rig.stream)
    with refused(Status.INVALID_VALUE):
        driver.destroy_graph(graph)
    assert driver.free_memory() == before


@pytest.mark.software
def test_an_event_dies_with_its_capture(rig, driver):
    event = rig.new_event()
    driver.begin_capture(rig.stream, rig.new_graph())
    driver.record_event(event, rig.stream)
    driver.end_capture(rig.stream)
    with refused(Status.INVALID_VALUE):
        driver.wait_event(rig.stream, event)


@pytest.mark.software
def test_destroying_a_branch_spoils_the_capture(rig, driver):
    branch, event = driver.create_stream(), rig.new_event()
    with doomed_capture(rig):
        driver.record_event(event, rig.stream)
        driver.wait_event(branch, event)
        driver.destroy_stream(branch)
