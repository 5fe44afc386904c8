"""An error of the hardware or its driver is nobody's fault."""

import pytest

from tests.engine.pipelines import COUNTER, named
from tests.harness import AXPY, eventually, problem

ERRORS = [
    "CUDA_ERROR_ECC_UNCORRECTABLE",
    "CUDA_ERROR_NVLINK_UNCORRECTABLE",
    "CUDA_ERROR_CONTAINED",
    "CUDA_ERROR_MPS_CLIENT_TERMINATED",
    "CUDA_ERROR_UNKNOWN",
]


def test_the_replay_runs_again_and_the_operator_hears_of_it(serve):
    server = serve("--allow-faults")
    name = server.submit(COUNTER)
    for turn, error in enumerate(ERRORS, 1):
        server.inject("sync" if turn % 2 else "launch", error)
        assert server.replay(name)["outputs"] == {"seen": [turn]}
        assert (server.device()["faults"], server.device()["worker"]["restarts"]) == (turn, turn)
    assert not server.get(f"/v1/pipelines/{name}")["isolated"]
    failures = server.get("/v1/failures")["failures"][::-1]
    assert [(f["code"], f["pipeline"], f["cuda"]["name"]) for f in failures] == [
        ("CudaDriver", None, error) for error in ERRORS
    ]
    assert "graphreel_device_faults_total{" in server.http.get("/metrics").text


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_device_that_keeps_failing_is_blamed_and_not_the_pipeline(serve, mode):
    server = serve("--allow-faults")
    name = server.submit(AXPY)
    for _ in range(3 if mode == "eager" else 1):
        server.inject("launch", ERRORS[0], times=5)
        failure = problem(server.post(name, {"x": [1]}, mode=mode), "CudaDriver")
        assert (failure["status"], failure["retryable"]) == (500, True)
    assert not server.get(f"/v1/pipelines/{name}")["isolated"]


@pytest.mark.software
def test_another_device_takes_over(serve):
    server = serve("--allow-faults", "--device", "software", "--device", "software")
    name = server.submit(AXPY)
    server.inject("sync", ERRORS[0])
    assert server.replay(name, {"x": [1]})["outputs"] == {"y": [3]}
    eventually(lambda: all(each["worker"]["pid"] for each in server.get("/v1/devices")["devices"]))
    assert server.replay(name, {"x": [1, 2]})["outputs"] == {"y": [3, 5]}
    devices = server.get("/v1/devices")["devices"]
    assert sorted((each["faults"], each["graphs"]) for each in devices) == [(0, 2), (1, 0)]


def test_a_submit_is_done_again_too(server):
    server.inject("instantiate", ERRORS[0])
    name = server.submit(named(COUNTER, "built-twice"))
    assert server.replay(name)["outputs"] == {"seen": [1]}
