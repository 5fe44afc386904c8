"""One pipeline's backlog of endless kernels does not hold up anything else for long."""

import os
import signal
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import orjson
import pytest

from app.scheduler import programs
from app.scheduler.jobs import ProgramSpec
from gpu.errors import Code, Failure
from tests.engine.pipelines import ENDLESS, HOG, SINNER, named
from tests.engine.probes import queued
from tests.harness import AXPY, eventually, problem

FOR_EVER = {"inputs": {"x": [1], "sin": ENDLESS}}
STATEFUL = named(SINNER, "stateful", state={"b": "int32[1]"}, buffers={"a": "int32[1]"})


@contextmanager
def backlog(server, name, body, count):
    """Clients that have sent a replay, and hang up at the end."""
    with ExitStack() as stack:
        clients = [HTTPConnection("127.0.0.1", server.port, timeout=90) for _ in range(count)]
        for client in clients:
            stack.enter_context(closing(client))
            client.request("POST", f"/v1/pipelines/{name}/replay", orjson.dumps(body))
        yield clients


def test_the_end_of_the_queue_is_kept_for_other_pipelines(serve):
    server = serve("--max-queue", 32)
    sinner, healthy = server.submit(STATEFUL), server.submit(AXPY)
    with backlog(server, sinner, FOR_EVER, 40):
        eventually(lambda: queued(server) >= 30)
        problem(server.post(sinner, {"x": [1]}), "Overloaded")
        assert server.replay(healthy, {"x": [1]})["outputs"] == {"y": [3]}
        server.stop(signal.SIGKILL)


def test_pipelines_take_turns_in_a_solo_worker_and_abandoned_replays_are_dropped(serve):
    server = serve("--replay-timeout", 1)
    sinner, healthy = server.submit(SINNER), server.submit(AXPY)
    with backlog(server, sinner, {**FOR_EVER, "mode": "eager"}, 20):
        eventually(lambda: queued(server) >= 10)
        assert server.replay(healthy, {"x": [1]}, mode="eager")["outputs"] == {"y": [3]}
        assert queued(server)
    eventually(lambda: not queued(server))
    assert len(server.get("/v1/failures")["failures"]) < 15


def test_a_read_and_a_delete_do_not_wait_for_the_backlog(serve):
    server = serve("--replay-timeout", 0.5)
    name = server.submit(STATEFUL)
    with backlog(server, name, FOR_EVER, 20) as clients:
        eventually(lambda: queued(server) >= 10)
        assert server.get(f"/v1/pipelines/{name}/state")["state_version"] == 0
        assert server.http.delete(f"/v1/pipelines/{name}").status_code == 204
        assert {client.getresponse().status for client in clients} == {504, 404}


def test_shutdown_saves_state_without_waiting_for_the_backlog(serve):
    server = serve("--drain-timeout", 0.2, "--replay-timeout", 600)
    name = server.submit(STATEFUL)
    server.http.put(f"/v1/pipelines/{name}/state", json={"state": {"b": [0]}}).raise_for_status()
    with backlog(server, name, FOR_EVER, 3):
        eventually(lambda: queued(server) == 3)
        assert server.stop() == 0
    server.start()
    assert server.replay(name, {"x": [1]}, if_version=1)["outputs"] == {"y": [4]}


def test_a_capture_that_times_out_costs_one_worker_however_many_wait(serve):
    server = serve("--compile-timeout", 3)
    name = server.submit(HOG)
    os.kill(server.device()["worker"]["pid"], signal.SIGSTOP)
    with backlog(server, name, {"inputs": {"size": 1}}, 4) as clients:
        assert [client.getresponse().status for client in clients] == [504] * 4
    assert server.replay(name, {"size": 1})["outputs"] == {"y": [7]}
    assert server.device()["worker"]["restarts"] == 1


@pytest.mark.host
@pytest.mark.parametrize(("apart", "isolated"), [(31, True), (61, False)])
def test_timeouts_in_a_row_isolate_though_they_take_over_a_minute(monkeypatch, apart, isolated):
    program = programs.ProgramRecord(1, ProgramSpec({}, (), (), ""))
    for turn in range(3):
        monkeypatch.setattr(programs.time, "monotonic", lambda now=turn * apart: now)
        program.strike(Failure(Code.Timeout, "", limit=30))
    assert program.status.isolated == isolated
