"""Where the software device is stricter than a GPU, and how it schedules work."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from gpu.driver.interface import PAGE, Memcpy, Memset
from gpu.driver.status import Status
from gpu.software import executor
from gpu.software.command_buffer import CORES
from tests.driver.rig import refused
from tests.harness import eventually

pytestmark = pytest.mark.software


def test_new_memory_is_not_cleared(rig, driver):
    assert all(rig.read(rig.empty(64), 16))


def test_a_launch_returns_before_its_work_is_done(rig, driver):
    seen, mapped = rig.pinned()
    driver.launch(rig.instantiate(rig.chain(rig.affine(mapped, 0, 9))[0]), rig.stream)
    assert seen[0] == 0
    assert driver.is_idle(rig.stream)
    assert seen[0] == 9


def test_work_that_keeps_proving_slow_moves_off_the_polling_thread(rig, driver, monkeypatch):
    monkeypatch.setattr(executor, "_SLOW_SECONDS", -1)
    (seen, mapped), large = rig.pinned(), rig.empty(1 << 22)
    graph, _ = rig.chain(Memset(large, 0, 1, 1 << 22), rig.affine(mapped, 1, 1))
    executable = rig.instantiate(graph)
    for _ in range(3):
        rig.replay(executable)
    driver.launch(executable, rig.stream)
    eventually(lambda: seen[0] == 4)
    driver.synchronize(rig.stream)


def test_work_that_a_gpu_may_get_wrong_is_refused(rig, driver):
    x, pageable = rig.ints([0] * 4), np.zeros(4, np.int32)
    host, _ = rig.pinned()
    graph = rig.new_graph()
    for work in (
        Memcpy(x, x + 4, 8),
        Memcpy(x, host.ctypes.data, 17),
        Memcpy(x, host.ctypes.data + host.nbytes - 4, 8),
        Memcpy(x, host.ctypes.data, 0),
        Memcpy(x, pageable.ctypes.data, 4),
        Memset(x - 4, 0, 4, 1),
        Memset(x + 2, 0, 4, 1),
        Memset(x, 256, 1, 1),
        rig.affine(x, 1, 1)._replace(args=()),
    ):
        with refused(Status.INVALID_VALUE):
            driver.add_node(graph, [], work)


def test_a_patch_keeps_the_kinds_of_memory_and_a_memsets_size(rig, driver):
    x, y, (host, _) = rig.ints(0, 0), rig.ints(0), rig.pinned()
    graph, nodes = rig.chain(Memcpy(x, y, 4), Memset(x, 0, 4, 1))
    executable = rig.instantiate(graph)
    changes = Memcpy(x, host.ctypes.data, 4), Memset(x, 0, 4, 2)
    for node, work in zip(nodes, changes, strict=True):
        with refused(Status.INVALID_VALUE):
            driver.patch(executable, node, work)


def test_stale_handles_are_refused(driver):
    for create, destroy, status in (
        (driver.create_stream, driver.destroy_stream, Status.INVALID_HANDLE),
        (driver.create_event, driver.destroy_event, Status.INVALID_HANDLE),
        (driver.create_graph, driver.destroy_graph, Status.INVALID_VALUE),
        (lambda: driver.reserve(PAGE), lambda at: driver.unreserve(at, PAGE), Status.INVALID_VALUE),
    ):
        destroy(handle := create())
        with refused(status):
            destroy(handle)


def test_conditionals_follow_their_rules(rig, driver):
    graph, other = rig.new_graph(), rig.new_graph()
    condition = driver.create_condition(graph)
    for owner, bodies in (other, 1), (graph, 2):
        with refused(Status.INVALID_VALUE):
            driver.add_conditional(owner, [], condition, loop=True, bodies=bodies)
    node, (body,) = driver.add_conditional(graph, [], condition, loop=True, bodies=1)
    for misuse in (
        lambda: driver.add_conditional(graph, [], condition, loop=True, bodies=1),
        lambda: driver.add_node(body, [node], Memset(rig.ints(0), 0, 4, 1)),
        lambda: driver.destroy_graph(body),
        lambda: driver.instantiate(body),
    ):
        with refused(Status.INVALID_VALUE):
            misuse()


def test_a_graph_cannot_use_what_was_released(rig, driver, binary):
    x, y = rig.empty(4, freeing := ExitStack()), rig.ints(0)
    module = driver.load_module(binary.cubin, binary.ptx)
    kernel = rig.affine(y, 1, 1)._replace(function=driver.function(module, "affine"))
    graph, (fill, launch) = rig.chain(Memset(x, 0, 4, 1), kernel)
    executable = rig.instantiate(graph)
    for release, node, repair in (
        (freeing.close, fill, Memset(y, 4, 4, 1)),
        (lambda: driver.unload_module(module), launch, rig.affine(y, 1, 1)),
    ):
        release()
        for call in (lambda: rig.replay(executable), lambda: driver.instantiate(graph)):
            with refused(Status.INVALID_VALUE):
                call()
        driver.patch(executable, node, repair)
        rig.replay(executable)
    assert rig.read(y) == [5]


def test_a_kernel_that_uses_freed_memory_faults(own_rig):
    rig = own_rig()
    with ExitStack() as freeing:
        executable = rig.instantiate(rig.chain(rig.affine(rig.empty(4, freeing), 1, 1))[0])
    with refused(Status.ILLEGAL_ADDRESS):
        rig.replay(executable)


def test_a_fault_stops_what_follows_and_wakes_those_who_wait(own_rig):
    rig = own_rig()
    driver, x, (seen, mapped), stuck = rig.driver, rig.ints(0), rig.pinned(), rig.new_stream()
    overrun = rig.kernel("affine", x, 1, 1, 2, block=2)
    executable = rig.instantiate(rig.chain(overrun, rig.affine(mapped, 0, 9))[0])
    with ThreadPoolExecutor(1, initializer=driver.attach_thread) as thread, rig.blocked(stuck):
        waiting = thread.submit(driver.synchronize, stuck)
        driver.launch(executable, rig.stream)
        with refused(Status.ILLEGAL_ADDRESS) as caught:
            driver.synchronize(rig.stream)
        with refused(Status.ILLEGAL_ADDRESS):
            waiting.result()
    assert caught.value.call == "cuStreamSynchronize"
    assert caught.value.report["allocation"] == x
    assert seen[0] == 0


def test_shuffling_gives_every_order_that_the_edges_allow_and_no_other(own_rig):
    rig = own_rig(shuffle=True)
    log = rig.ints([0] * 5)
    graph, start = rig.chain(Memset(log, 0, 4, 1))
    for branch in (1, 2), (3,), (4,):
        rig.chain(*(rig.kernel("append", log, n) for n in branch), graph=graph, after=start)
    executable, seen = rig.instantiate(graph), set()
    for _ in range(300):
        rig.replay(executable)
        seen.add(tuple(rig.read(log + 4, 4)))
    assert seen == {p for p in itertools.permutations((1, 2, 3, 4)) if p.index(1) < p.index(2)}


@pytest.mark.skipif(CORES < 2, reason="needs a second core")
def test_blocks_run_side_by_side(rig):
    arrived = rig.ints(0)
    rig.run(rig.kernel("meet", arrived, grid=CORES))
    assert rig.read(arrived) == [CORES]


def test_threads_are_reused(rig, driver):
    gate, mapped = rig.pinned()
    gate[0] = 1
    before = threading.active_count()
    for _ in range(200):
        stream = driver.create_stream()
        driver.enqueue(stream, rig.kernel("wait_for", mapped))
        driver.synchronize(stream)
        driver.destroy_stream(stream)
    assert threading.active_count() <= before + 1


def test_a_graph_of_a_hundred_thousand_nodes_runs(rig):
    x = rig.ints(0)
    rig.replay(rig.instantiate(rig.chain(*[rig.affine(x, 1, 1)] * 100_000)[0]))
    assert rig.read(x) == [100_000]


def test_streams_keep_their_order_while_another_thread_frees(rig, driver):
    """Short and long work, at random, since the two take different paths."""
    rng, (gate, mapped) = random.Random(1), rig.pinned()
    gate[0] = 1
    lanes = [(rig.new_stream(), rig.ints(0)) for _ in range(4)]
    expected = np.zeros(len(lanes), np.int64)

    def churn():
        driver.attach_thread()
        for _ in range(1000):
            with ExitStack() as freeing:
                rig.empty(64, freeing)

    with ThreadPoolExecutor(1) as thread:
        churning = thread.submit(churn)
        for step in range(3000):
            stream, x = lanes[lane := rng.randrange(len(lanes))]
            if rng.random() < 0.1:
                driver.enqueue(stream, rig.kernel("wait_for", mapped))
            driver.enqueue(stream, rig.affine(x, -1, step))
            expected[lane] = step - expected[lane]
            if rng.random() < 0.3:
                driver.is_idle(stream)
        churning.result()
    for stream, _ in lanes:
        driver.synchronize(stream)
    assert [rig.read(x)[0] for _, x in lanes] == expected.tolist()
