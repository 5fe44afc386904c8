"""Several devices in one server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.pipelines import COUNTER, HOG, SINNER, SLOW, WILD, named
from tests.harness import AXPY, eventually, problem

pytestmark = pytest.mark.software

TWO = ("--device", "software", "--device", "software")


def each(server, member):
    return [device[member] for device in server.get("/v1/devices")["devices"]]


def test_replays_and_sessions_spread_and_a_session_stays(serve):
    server = serve(*TWO)
    assert each(server, "index") == [0, 1]
    counter = server.submit(COUNTER)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: server.replay(counter), range(40)))
        assert sorted(each(server, "graphs")) == [0, 1]
        assert [server.replay(counter, session=s)["state_version"] for s in "aa"] == [1, 2]
        assert each(server, "graphs") == [1, 1]
        before = each(server, "graphs")

        slow = server.submit(SLOW)
        replies = pool.map(lambda x: server.replay(slow, {"x": [x], "rounds": 10**6}), range(32))
        assert [reply["outputs"]["y"] for reply in replies] == [[x + 1] for x in range(32)]
    assert all(now > then for now, then in zip(each(server, "graphs"), before, strict=True))


def test_a_pipeline_can_be_pinned_and_its_fault_stays_there(serve):
    server = serve(*TWO)
    sinner = server.submit(named(SINNER, "pinned", device=each(server, "uuid")[1]))
    assert each(server, "graphs") == [0, 1]
    first = each(server, "worker")[0]
    problem(server.post(sinner, {"x": [1], "sin": WILD}), "GraphLaunch")
    eventually(lambda: each(server, "worker")[1]["restarts"] == 1)
    assert each(server, "worker")[0] == first

    failure = problem(
        server.http.post("/v1/pipelines", json={**AXPY, "device": 2}), "DeviceNotFound"
    )
    assert (failure["index"], failure["count"]) == (2, 2)
    problem(server.http.post("/v1/pipelines", json={**AXPY, "device": "gpu0?"}), "InvalidId")


def test_a_device_with_no_worker_is_passed_over(serve):
    server = serve(*TWO, "--allow-faults")
    name = server.submit(AXPY)
    server.replay(name, {"x": [1]})
    fault = {"stage": "device", "cuda": "CUDA_ERROR_DEVICE_UNAVAILABLE", "times": 1000}
    server.http.post("/v1/faults", json=fault).raise_for_status()
    os.kill(each(server, "worker")[each(server, "graphs").index(1)]["pid"], signal.SIGKILL)
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}
    assert server.http.get("/readyz").status_code == 200


def test_one_devices_idle_staging_makes_room_for_anothers(serve):
    server = serve(*TWO, "--pinned-limit", "4KiB")
    names = [server.submit({**AXPY, "device": index}) for index in (0, 1)]
    for name in names * 2:
        assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}


def test_a_replay_goes_to_the_device_that_has_room(serve):
    server = serve(*TWO, "--memory-limit", "4MiB")
    hog = server.submit(HOG)
    ballast = {"count": "int64[393216]"}
    server.replay(server.submit({**COUNTER, "state": ballast, "checkpoint": False, "device": 0}))
    assert server.replay(hog, {"size": 3 << 20})["outputs"] == {"y": [7]}
    problem(server.post(hog, {"size": 5 << 20}), "OutOfMemory")
