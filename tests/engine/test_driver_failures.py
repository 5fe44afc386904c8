"""Each driver call that can fail gives its own code, leaks nothing, and leaves the server well."""

import pytest

from tests.engine.pipelines import COUNTER, HOG, SINNER, WILD, named
from tests.harness import AXPY, Server, problem

INVALID = "CUDA_ERROR_INVALID_VALUE"
WITH_CONSTANT = {
    "constants": {"table": {"type": "int32[2]", "data": [1, 2]}},
    "outputs": {"y": "int32[2]"},
    "steps": [{"copy": "table", "to": "y"}],
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("own"), "--allow-faults", "--memory-limit", "64MiB") as own:
        yield own


def holdings(server):
    device = server.device()
    return device["memory"]["used"], device["pinned"], device["graphs"]


def assert_listed(server, failure):
    listed = server.get("/v1/failures", code=failure["code"], limit=1)["failures"][0]
    assert listed.pop("time")
    assert listed == failure


@pytest.mark.parametrize(
    ("stage", "code", "call", "document"),
    [
        ("create", "GraphCreate", "cuGraphCreate", SINNER),
        ("capture", "GraphCapture", None, SINNER),
        ("instantiate", "GraphInstantiate", "cuGraphInstantiateWithParams", SINNER),
        ("allocate", "MemoryAllocation", "cuMemCreate", SINNER),
        ("stream", "StreamCreate", "cuStreamCreate", SINNER),
        ("load", "ModuleLoad", "cuModuleLoadDataEx", SINNER),
        ("upload", "HostToDevice", None, WITH_CONSTANT),
    ],
)
def test_a_failed_submit_leaves_nothing_behind(own, stage, code, call, document):
    document, before = named(document, f"at-{stage}"), holdings(own)
    own.inject(stage)
    failure = problem(own.http.post("/v1/pipelines", json=document), code)
    assert (failure["status"], failure["stage"]) == (500, stage)
    assert (failure["cuda"]["code"], failure["cuda"]["name"]) == (1, INVALID)
    assert call in (None, failure["cuda"]["call"])
    assert failure["pipeline"] == document["name"]
    assert_listed(own, failure)
    assert holdings(own) == before
    problem(own.http.get(f"/v1/pipelines/{document['name']}"), "NotFound")

    inputs = {"x": [1]} if "inputs" in document else {}
    assert own.replay(own.submit(document), inputs)["outputs"]["y"] in ([4], [1, 2])


@pytest.mark.parametrize(
    ("stage", "code", "n"),
    [
        ("create", "GraphCreate", 1),
        ("capture", "GraphCapture", 2),
        ("instantiate", "GraphInstantiate", 3),
    ],
)
def test_a_failed_capture_for_a_request_leaves_nothing_behind(own, stage, code, n):
    name = own.submit(AXPY)
    before = holdings(own)
    own.inject(stage)
    assert_listed(own, problem(own.post(name, {"x": [1] * n}), code))
    assert holdings(own) == before
    reply = own.replay(name, {"x": [1] * n})
    assert (reply["outputs"], reply["captured"]) == ({"y": [3] * n}, True)


@pytest.mark.parametrize(
    ("stage", "code", "mode"),
    [
        ("launch", "GraphLaunch", "graph"),
        ("launch", "KernelLaunch", "eager"),
        ("sync", "StreamSync", "graph"),
        ("download", "DeviceToHost", "eager"),
    ],
)
def test_a_failed_replay_keeps_its_worker_and_its_state(own, stage, code, mode):
    name = own.submit(named(COUNTER, f"{stage}-{mode}"))
    own.replay(name, mode=mode)
    before = holdings(own), own.device()["worker"]
    own.inject(stage)
    failure = problem(own.post(name, mode=mode), code)
    assert (failure["status"], failure["cuda"]["name"]) == (500, INVALID)
    assert_listed(own, failure)
    assert (holdings(own), own.device()["worker"]) == before
    assert own.replay(name, mode=mode)["outputs"] == {"seen": [2]}


def test_a_kernel_out_of_bounds_means_a_new_worker(own):
    name = own.submit(SINNER)
    worker = own.device()["worker"]
    failure = problem(own.post(name, {"x": [1], "sin": WILD}), "GraphLaunch")
    assert failure["cuda"]["code"] == 700
    assert_listed(own, failure)
    assert own.replay(name, {"x": [1]})["outputs"] == {"y": [4]}
    assert own.device()["worker"]["pid"] != worker["pid"]
    assert own.device()["worker"]["restarts"] == worker["restarts"] + 1


def test_a_sticky_error_while_building_is_that_stages_failure(own):
    own.inject("instantiate", "CUDA_ERROR_ILLEGAL_ADDRESS")
    document = named(SINNER, "sticky-build")
    problem(own.http.post("/v1/pipelines", json=document), "GraphInstantiate")
    assert own.replay(own.submit(document), {"x": [1]})["outputs"] == {"y": [4]}


def test_past_the_memory_limit(own):
    name = own.submit(HOG)
    own.replay(name, {"size": 1 << 20})
    before = holdings(own)
    failure = problem(own.post(name, {"size": 65 << 20}), "OutOfMemory")
    assert (failure["status"], failure["stage"], failure["field"]) == (507, "allocate", "grid")
    assert failure["requested"] == 65 << 20
    assert 0 <= (64 << 20) - before[0] - failure["available"] <= 1
    assert failure["cuda"]["name"] == "CUDA_ERROR_OUT_OF_MEMORY"
    assert_listed(own, failure)
    assert holdings(own) == before, "what can never fit must not evict"
    assert own.replay(name, {"size": 63 << 20})["outputs"] == {"y": [7]}


@pytest.mark.parametrize("stage", ["allocate", "create", "capture", "instantiate", "load"])
def test_the_drivers_out_of_memory_is_tried_again_after_evicting(own, stage):
    own.replay(own.submit(AXPY), {"x": [1]})
    evictions = own.device()["evictions"]
    own.inject(stage, "CUDA_ERROR_OUT_OF_MEMORY", times=2)
    document = named(SINNER, f"starved-{stage}")
    assert problem(own.http.post("/v1/pipelines", json=document), "OutOfMemory")["stage"] == stage
    assert own.device()["evictions"] > evictions

    own.inject(stage, "CUDA_ERROR_OUT_OF_MEMORY")
    assert own.replay(own.submit(document), {"x": [1]})["outputs"] == {"y": [4]}


def test_a_launch_that_the_driver_refuses_does_not_blame_the_kernel(own):
    own.inject("launch", "CUDA_ERROR_NOT_PERMITTED")
    failure = problem(own.post(own.submit(AXPY), {"x": [1]}), "GraphLaunch")
    assert "driver" in failure["hint"], "nothing is wrong with the kernel"
