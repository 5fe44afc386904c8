"""What goes on beside a long replay, and when the system refuses a worker something."""

import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpu.runtime.quiescer import Quiescer, remaining
from tests.engine.pipelines import COUNTER, ENDLESS, SINNER, SLOW, named
from tests.engine.probes import parent, queued
from tests.harness import AXPY, eventually, limited, problem

MS = 1_000_000


@contextmanager
def endless_replay(server, name):
    """Whatever returns within the block did not wait for it."""
    with ThreadPoolExecutor(2) as threads:
        running = threads.submit(server.post, name, {"x": [0], "sin": ENDLESS})
        try:
            eventually(lambda: queued(server))
            yield threads
            assert not running.done()
        finally:
            server.process.send_signal(signal.SIGKILL)


def test_only_loading_code_waits_for_a_long_replay(serve):
    server = serve("--replay-timeout", 600, "--max-graphs", 6)
    sinner, axpy, counter, doomed = (
        server.submit(named(document, f"p{number}"))
        for number, document in enumerate([SINNER, AXPY, COUNTER, SLOW])
    )
    with endless_replay(server, sinner) as threads:
        server.http.delete(f"/v1/pipelines/{doomed}").raise_for_status()
        for n in range(1, 12):  # New shapes, and past the sixth graph evictions too.
            assert server.replay(axpy, {"x": [1] * n})["outputs"] == {"y": [3] * n}
            assert server.replay(counter, session="a")["outputs"] == {"seen": [1]}
            server.http.delete(f"/v1/pipelines/{counter}/state?session=a").raise_for_status()
        assert server.device()["evictions"]

        loading = threads.submit(server.submit, named(AXPY, "late"))
        for _ in range(200):
            assert server.replay(axpy, {"x": [1] * 11})["outputs"] == {"y": [3] * 11}
        assert not loading.done()


def test_long_replays_that_always_overlap_do_not_put_a_submit_off(serve):
    server, over = serve(), threading.Event()
    slow = server.submit(SLOW)

    def keep_busy(rounds):
        while not over.is_set():
            server.replay(slow, {"x": [1], "rounds": rounds})

    with ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(keep_busy, 400_000 * share) for share in (2, 3, 5)]
        try:
            eventually(lambda: server.get(f"/v1/pipelines/{slow}")["stats"]["replays"] > 6)
            assert server.replay(server.submit(AXPY), {"x": [1]})["outputs"] == {"y": [3]}
        finally:
            over.set()
    assert [client.result() for client in clients] == [None] * 3


@pytest.mark.host
@pytest.mark.parametrize("patient", [False, True])
def test_a_replay_is_held_only_if_it_would_outlast_the_rest(patient):
    quiescer = Quiescer()

    def command():
        quiescer.take_turn()
        with quiescer.command():
            quiescer.wait(patient=patient)

    (thread := threading.Thread(target=command)).start()
    eventually(lambda: quiescer.holds(1 * MS, 0, 0))
    try:
        assert not quiescer.holds(1 * MS, 0, remaining(3000 * MS, 2990 * MS))
        assert not quiescer.holds(1 * MS, 0, remaining(1 * MS, 4 * MS)), "that one is late"
        assert not quiescer.holds(1 * MS, 4 * MS, 0), "it has been held for long enough"
        assert not quiescer.holds(500 * MS, 0, 1000 * MS)
        assert quiescer.holds(3000 * MS, 0, 1000 * MS) != patient
    finally:
        quiescer.offer()
        thread.join()
    assert not quiescer.wanted


def address_space(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()


@pytest.mark.software
def test_a_worker_that_runs_out_of_addresses_or_descriptors_says_so(serve):
    server = serve()
    slow, pid = server.submit(SLOW), server.device()["worker"]["pid"]
    blob = server.upload(bytes(4))
    with_blob = {**AXPY, "constants": {"c": {"type": "int32[1]", "blob": blob}}}

    with limited(pid, resource.RLIMIT_AS, address_space(pid) + (200 << 20)):
        failure = problem(server.post(slow, {"x": [1], "rounds": 1}), "DeviceInit")
        assert "ulimit -v" in failure["hint"]
    with limited(pid, resource.RLIMIT_NOFILE, 3):
        failure = server.http.post("/v1/pipelines", json=with_blob).json()
        assert "Too many open files" in failure["detail"], failure

    fork_server = parent(pid)
    for which, limit in (
        (resource.RLIMIT_AS, address_space(fork_server)),
        (resource.RLIMIT_NOFILE, 4),
    ):
        with limited(fork_server, which, limit):
            problem(server.post(slow, {"x": [1], "rounds": 1}, mode="eager"), "DeviceInit")
    assert server.replay(slow, {"x": [1], "rounds": 1}, mode="eager")["outputs"] == {"y": [2]}
    assert server.replay(slow, {"x": [1], "rounds": 1})["outputs"] == {"y": [2]}
    assert (server.device()["worker"]["pid"], "Traceback" in server.log.read_text()) == (pid, False)
